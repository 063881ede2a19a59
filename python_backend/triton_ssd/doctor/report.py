"""Prints findings as they come, in a form that can be pasted into a public bug report."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.console import Console
from rich.text import Text

from triton_ssd.deploy.settings import Settings
from triton_ssd.doctor.findings import Finding, Status

_STYLES = {Status.OK: "green", Status.WARNING: "yellow", Status.FAILED: "bold red", Status.SKIPPED: "dim"}
_INDENT = "\n" + " " * 8
_MOST_CHARACTERS = 4000  # of one detail
_HIDDEN = "[hidden]"
_SECRET_NAME = re.compile(r"token(?!s|izer)|secret|passw|credential|auth(?!or(?!iz))|key(?![a-z])", re.IGNORECASE)
_SHORTEST_SECRET = 6  # Hiding a value such as "1" would garble the report.
# A hub token, a bearer token, and a URL's login and query, which may hold a signature.
_SECRET_SHAPES = re.compile(r"\bhf_[A-Za-z0-9]{20,}|(?<=Bearer )\S+|(?<=://)[^/\s]+(?=@)|(?<=[?&])[\w.-]+=[^\s'\"]+")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Report:
    def __init__(self, settings: Settings, console: Console) -> None:
        self._console = console
        self._counts: Counter[Status] = Counter()
        options = [json.loads(each or "{}") for each in (settings.target_engine_options, settings.draft_engine_options)]
        secrets = {form for secret in _secrets([dict(os.environ), *options]) for form in _spellings(secret)}
        self._secrets = sorted(secrets, key=len, reverse=True)  # One may contain another.

    @property
    def failed(self) -> bool:
        return bool(self._counts[Status.FAILED])

    def section(self, title: str, findings: Iterable[Finding]) -> bool:
        """Says whether nothing in it failed."""
        self._console.print(Text(self._public(title), "bold"))
        before = self._counts[Status.FAILED]
        for finding in findings:
            self._add(finding)
        self._console.print()
        return self._counts[Status.FAILED] == before

    def conclude(self) -> None:
        labels = {Status.OK: "ok", Status.WARNING: "to look at", Status.FAILED: "failed", Status.SKIPPED: "skipped"}
        counts = ", ".join(f"{self._counts[status]} {label}" for status, label in labels.items())
        verdict = "Something is wrong" if self.failed else "Nothing failed"
        self._console.print(Text(f"{verdict}: {counts}.", _STYLES[Status.FAILED if self.failed else Status.OK]))

    def _add(self, finding: Finding) -> None:
        self._counts[finding.status] += 1
        detail = self._public(finding.detail)[:_MOST_CHARACTERS]  # in this order: half a secret would not be found
        text = ": ".join(filter(None, (finding.subject, detail)))
        text += f"\nRemedy: {finding.remedy}" if finding.remedy else ""
        status = (f"  {finding.status:<6}", _STYLES[finding.status])
        self._console.print(Text.assemble(status, self._public(text).replace("\n", _INDENT)))

    def _public(self, text: str) -> str:
        """Errors and logs of other libraries pass through here, and may quote anything."""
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
