"""Keeps web pages out. A browser lets any page send a POST to any address, loopback included, but names its origin."""

from collections.abc import Collection
from http import HTTPStatus

from starlette.datastructures import Headers

from triton_ssd.serve.door.limits import Refusal

_WEB_SCHEMES = ("http", "https", "ipfs", "ipns")
_TAURI_ON_WINDOWS = ("http://tauri.localhost", "https://tauri.localhost")


def check_origin(headers: Headers, allowed: Collection[str]) -> None:
    """`Host` has no say: a page can point its own name at this machine, and a proxy may send any name."""
    for origin in headers.getlist("origin"):
        if not ("*" in allowed or origin in allowed or _is_installed_program(origin)):
            message = f"origin: {origin!r:.100} is not among the server's --allowed-origins"
            raise Refusal(HTTPStatus.FORBIDDEN, message)


def _is_installed_program(origin: str) -> bool:
    """Desktop programs have schemes of their own, such as app://. Any page can have the origin `null`."""
    scheme, separator, _ = origin.lower().partition("://")
    return origin in _TAURI_ON_WINDOWS or (bool(separator) and scheme not in _WEB_SCHEMES)
