"""The `triton-ssd` command. `main` lists the module of each subcommand."""
