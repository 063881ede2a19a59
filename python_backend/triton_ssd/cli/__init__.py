"""The `triton-ssd` command."""
