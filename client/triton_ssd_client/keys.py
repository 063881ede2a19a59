"""How an API key is shown on Triton's own ports.

Triton takes what it expects on its command line, which every user of the machine can read. So it gets a digest.
"""

import hashlib

KEY_HEADER = "triton-ssd-key"


def key_digest(api_key: str) -> str:
    return hashlib.sha256(api_key.encode()).hexdigest()


def key_headers(api_key: str | None, grpc: bool = False) -> dict[str, str]:
    name = f"triton-grpc-protocol-{KEY_HEADER}" if grpc else KEY_HEADER
    return {name: key_digest(api_key)} if api_key else {}
