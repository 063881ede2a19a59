"""Makes text fit for a public bug report. Errors and logs of other libraries may quote anything."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from triton_ssd.config.settings import Settings

_HIDDEN = "[hidden]"
_SECRET_NAME = re.compile(r"token(?!s|izer)|secret|passw|credential|auth(?!or(?!iz))|key(?![a-z])", re.IGNORECASE)
_SHORTEST_SECRET = 6  # Hiding a value such as "1" would garble the report.
# A hub token, a bearer token, and a URL's login and query, which may hold a signature.
_SECRET_SHAPES = re.compile(r"\bhf_[A-Za-z0-9]{20,}|(?<=Bearer )\S+|(?<=://)[^/\s]+(?=@)|(?<=[?&])[\w.-]+=[^\s'\"]+")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Redactor:
    def __init__(self, settings: Settings) -> None:
        options = [json.loads(each or "{}") for each in (settings.target_engine_options, settings.draft_engine_options)]
        secrets = {form for secret in _secrets([dict(os.environ), *options]) for form in _spellings(secret)}
        self._secrets = sorted(secrets, key=len, reverse=True)  # One may contain another.

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, _HIDDEN)
        text = re.sub(rf"(?<![\w/]){re.escape(str(Path.home()))}(?=/)", "~", _SECRET_SHAPES.sub(_HIDDEN, text))
        return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def _secrets(value: object, under_secret_name: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _secrets(item, under_secret_name or bool(_SECRET_NAME.search(name)))
    elif isinstance(value, list):
        for item in value:
            yield from _secrets(item, under_secret_name)
    elif under_secret_name and isinstance(value, str) and len(value.strip()) >= _SHORTEST_SECRET:
        yield value.strip()


def _spellings(secret: str) -> set[str]:
    return {secret, json.dumps(secret)[1:-1], repr(secret)[1:-1]}
