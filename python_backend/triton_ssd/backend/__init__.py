"""The Triton models: thin adapters between Triton's Python API and the rest.

An exported `model.py` imports its class from `preprocessing`, `orchestrator`, `postprocessing`, `draft` or `target`.
Users have stored those files, so these five classes must stay where they are.
"""
