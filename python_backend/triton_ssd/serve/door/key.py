"""Whether a request shows the API key. Every port takes it in any of its forms."""

import secrets
from collections.abc import Mapping

from triton_ssd_client.keys import GRPC_KEY_HEADER, KEY_HEADER, key_digest


class Key:
    def __init__(self, api_key: str | None) -> None:
        self._digest = api_key and _digest(api_key)

    def is_in(self, headers: Mapping[str, str]) -> bool:
        """Digests are compared, so that the time tells nothing of the key's length either."""
        if not self._digest:
            return True
        scheme, _, token = headers.get("authorization", "").partition(" ")
        shown = [headers.get(name, "").encode() for name in (KEY_HEADER, GRPC_KEY_HEADER)]
        shown += [_digest(token.strip())] * (scheme.lower() == "bearer")
        shown += [_digest(headers["x-api-key"])] if "x-api-key" in headers else []  # as Anthropic's clients send it
        return any(secrets.compare_digest(digest, self._digest) for digest in shown)


def _digest(key: str) -> bytes:
    return key_digest(key).encode()
