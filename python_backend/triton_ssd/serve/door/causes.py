"""Why a request failed, in a word for the log.

An error's message may quote the client's text, so no part of it is ever logged. It only selects one of these words.
"""

import re
from collections.abc import Container

from triton_ssd.api.tensors import ALL_INPUTS

CLIENT_LEFT = 499  # nginx's status for it

# By status: each cause, with a pattern for its messages. The first that matches counts, and the last always matches.
CAUSES = {
    400: {"too_long": r"\[too long\]|context length is exceeded", "bad_http": "not valid HTTP", "invalid": ""},
    401: {"wrong_key": ""},
    403: {"origin": "^origin", "wrong_key": "expecting header", "forbidden": ""},
    404: {"unknown_model": "unknown model|^the model ", "unknown_route": ""},
    405: {"wrong_method": ""},
    408: {"sent_too_slowly": ""},
    413: {"too_large": ""},
    415: {"unknown_encoding": ""},
    431: {"headers_too_large": ""},
    CLIENT_LEFT: {"client_left": ""},
    500: {"deadline": "--request-timeout", "target_failed": "the target (is down|failed|lost)", "error": ""},
    501: {"unknown_route": ""},
    503: {
        "queue_full": "the queue is full",
        "target_failed": "the target is down",
        "stopping": "is (stopping|restarting|draining|leaving)",
        "server_failed": "(has|is) failed|Triton broke|Stub process",
        "loading": "is (loading|not ready)",
        "read_too_slowly": "has not read",
        "overloaded": "limit",
        "unavailable": "",
    },
}
_FIELD = re.compile(r"(?:in ensemble '[^']*', )?(\w+)[.:]")  # A refusal starts with the field's name.
_READ_CHARS = 2000


def cause_of(status: int, message: str) -> str:
    causes = CAUSES.get(status, {"error": ""})
    return next(cause for cause, pattern in causes.items() if re.search(pattern, message[:_READ_CHARS]))


def field_of(message: str, fields: Container[str]) -> str:
    """Empty unless it is an input or one of `fields`, since the name of an unknown field is the client's text too."""
    match = _FIELD.match(message)
    return match[1] if match and (match[1] in ALL_INPUTS or match[1] in fields) else ""
