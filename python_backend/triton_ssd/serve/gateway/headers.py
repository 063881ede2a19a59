"""What every response on this port carries, refusals too: the request's id, and CORS for the listed origins."""

import re
import secrets
from collections.abc import Collection

from starlette.requests import Request

ID_HEADERS = ("x-request-id", "request-id")  # OpenAI's name, and Anthropic's

_USABLE_ID = re.compile(r"[!-~]{1,128}")
_HEADER_NAMES = re.compile(r"[\w, -]{0,4096}", re.ASCII)


def response_headers(origins: Collection[str], request: Request) -> dict[str, str]:
    given = filter(_USABLE_ID.fullmatch, (request.headers.get(name, "") for name in ID_HEADERS))
    return dict.fromkeys(ID_HEADERS, next(given, f"req_{secrets.token_hex(12)}")) | _cors(origins, request)


def _cors(origins: Collection[str], request: Request) -> dict[str, str]:
    """Starlette's middleware would miss the front door's own refusals, such as that of a wrong key."""
    allowed = next((each for each in origins if each in ("*", request.headers.get("origin"))), None)
    if not allowed:
        return {"vary": "origin"} if origins else {}
    headers = {"access-control-allow-origin": allowed, "access-control-expose-headers": ", ".join(ID_HEADERS)}
    asked = request.headers.get("access-control-request-headers", "")
    if request.method == "OPTIONS" and _HEADER_NAMES.fullmatch(asked):
        headers |= {"access-control-allow-methods": "GET, POST", "access-control-allow-headers": asked}
    return headers | {"vary": "origin"}
