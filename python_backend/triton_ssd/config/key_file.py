"""Reads the file of API keys. No message shows a line of it, since the line may hold a key."""

import re
from collections.abc import Sequence
from pathlib import Path

from triton_ssd.errors import StartupError

MAX_FILE_BYTES = 2**20
# The characters are a bearer token's (RFC 6750), so that quotes, a name or a second column cannot pass for part of a
# key. The other rules keep a heading, a rule of dashes, an empty `NAME=` or a key that is commented out in another
# way from becoming a key that others could guess.
_KEY = re.compile(r"(?=.{16,1024}$)(?=.*[0-9])(?!//|--)[A-Za-z0-9._~+/-]+=*")
_COMMENT = re.compile(r"(?:^|\s)#.*")
_FORMAT = (
    "Save it in UTF-8, with one key on a line: 16 to 1,024 letters, digits or -._~+/ and perhaps a closing =. "
    "A key has at least one digit, and does not start with // or --. Put a # before names, headings and old keys."
)


def read_key_file(name: str) -> list[str]:
    keys = []
    for number, line in enumerate(_read(name).splitlines(), 1):
        if key := _COMMENT.sub("", line).strip():
            if not _KEY.fullmatch(key):
                raise StartupError(f"Line {number} of {name} is not an API key.", _FORMAT)
            keys.append(key)
    return keys


def keys_at_start(name: str, beside: Sequence[str] | None) -> list[str]:
    """The file's keys. It may have none only if others are given `beside` it, or nobody could use the server."""
    keys = read_key_file(name)
    if not keys and not beside:
        raise StartupError(f"{name} has no API key.", "Put a key on a line of it.")
    return keys


def _read(name: str) -> str:
    path = Path(name).expanduser()
    try:
        if path.exists() and not path.is_file():
            raise StartupError(f"{name} is not a regular file.", "The server reads the keys again as it runs.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise StartupError(f"{name} is over the limit of {MAX_FILE_BYTES} bytes for a file of API keys.")
        return path.read_text(encoding="utf-8-sig", errors="replace")  # A comment may be in any encoding.
    except OSError as error:
        raise StartupError(f"Cannot read the API keys in {name}: {error.strerror}.", "Check --api-key-file.") from error
