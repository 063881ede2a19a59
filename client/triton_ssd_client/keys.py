"""How an API key is shown on Triton's ports."""

import hashlib

KEY_HEADER = "triton-ssd-key"
GRPC_KEY_HEADER = f"triton-grpc-protocol-{KEY_HEADER}"


def key_digest(api_key: str) -> str:
    return hashlib.sha256(api_key.encode()).hexdigest()


def key_headers(api_key: str | None, grpc: bool = False) -> dict[str, str]:
    return {GRPC_KEY_HEADER if grpc else KEY_HEADER: key_digest(api_key)} if api_key else {}
