"""The Triton models: thin adapters between Triton's Python API and the rest.

An exported `model.py` imports its class from `preprocessing`, `orchestrator`, `postprocessing`, `draft` or `target`.
Users have stored those files, so these five classes must stay where they are.

base            what all five share, with `callee` for the last two
messages        requests, responses and errors, and the base class of the first three
files           a model's files, under names that a stub can open
private_folder  the secret, the stop flag and the choices that the models of one server share
replay          the models of `bench --simulate`
"""
