"""`triton-ssd serve`. Start with `service.py`, which puts the three parts together.

door      owns the public ports, and checks the key, the limits and the types
gateway   the HTTP APIs for chat and completions, which translate into the one request schema
triton    starts Triton on private sockets, watches it, and stops it
"""
