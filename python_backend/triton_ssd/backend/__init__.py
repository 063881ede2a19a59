"""The Triton models: thin adapters between Triton's Python API and the rest."""
