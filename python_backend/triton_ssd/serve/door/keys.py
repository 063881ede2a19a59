"""The API keys, each of which is a tenant. Every port takes a key in any of its forms."""

import asyncio
import hmac
import secrets
from collections.abc import Callable, Mapping, Sequence

from triton_ssd.config.key_file import keys_at_start, read_key_file
from triton_ssd.config.settings import Settings
from triton_ssd.errors import StartupError
from triton_ssd_client.keys import GRPC_KEY_HEADER, KEY_HEADER, key_digest

_READ_SECONDS = 0.5


class Keys:
    """A tenant is a keyed hash of its key. Nobody can guess another's, and the time of a look-up warns nothing."""

    def __init__(self, settings: Settings) -> None:
        self._given, self._file = settings.api_key or (), settings.api_key_file
        self._secret = secrets.token_bytes(32)
        self._from_file = keys_at_start(self._file, self._given) if self._file else []
        self._tenants = self._tenants_with(self._from_file)

    def tenant(self, headers: Mapping[str, str]) -> str | None:
        """None if the headers show no valid key. The tenant is empty on a server that can have only one tenant."""
        if not (self._given or self._file):
            return ""
        for tenant in map(self._tenant_of, _shown_digests(headers)):
            if tenant in self._tenants:
                return tenant if self._file or len(self._tenants) > 1 else ""
        return None

    async def follow_file(self, warn: Callable[[str], None]) -> None:
        """Take up each change once two readings agree on it, since an editor may empty a file before it writes it."""
        settled: list[str] | str = self._from_file
        previous = settled
        while self._file:
            await asyncio.sleep(_READ_SECONDS)
            reading = await asyncio.to_thread(_keys_or_error, self._file)
            if reading == previous and reading != settled:
                settled = reading
                if isinstance(reading, str):
                    warn(f"The API keys stay as they were. {reading}")
                else:
                    self._tenants = await asyncio.to_thread(self._tenants_with, reading)
                    warn(f"{self._file} has changed. The number of API keys is now {len(self._tenants)}.")
            previous = reading

    def _tenants_with(self, from_file: Sequence[str]) -> set[str]:
        return {self._tenant_of(key_digest(key)) for key in (*self._given, *from_file)}

    def _tenant_of(self, digest: str) -> str:
        return hmac.digest(self._secret, digest.encode(), "sha256")[:16].hex()


def _shown_digests(headers: Mapping[str, str]) -> list[str]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    keys = [token.strip()] if scheme.lower() == "bearer" else []
    if "x-api-key" in headers:  # as Anthropic's clients send it
        keys.append(headers["x-api-key"])
    return [*map(key_digest, keys), *(headers[name] for name in (KEY_HEADER, GRPC_KEY_HEADER) if name in headers)]


def _keys_or_error(file: str) -> list[str] | str:
    try:
        return read_key_file(file)
    except StartupError as error:
        return f"{error.cause} {error.remedy}"
