"""Prints findings as they come, in a form that can be pasted into a public bug report."""

from collections import Counter
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from triton_ssd.config.settings import Settings
from triton_ssd.doctor.findings import Finding, Status
from triton_ssd.doctor.redaction import Redactor

_STYLES = {Status.OK: "green", Status.WARNING: "yellow", Status.FAILED: "bold red", Status.SKIPPED: "dim"}
_INDENT = "\n" + " " * 8
_MOST_CHARACTERS = 4000  # of one detail


class Report:
    def __init__(self, settings: Settings, console: Console) -> None:
        self._console = console
        self._counts: Counter[Status] = Counter()
        self._redact = Redactor(settings)

    @property
    def failed(self) -> bool:
        return bool(self._counts[Status.FAILED])

    def section(self, title: str, findings: Iterable[Finding]) -> bool:
        """Says whether nothing in it failed."""
        self._console.print(Text(self._redact(title), "bold"))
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
        detail = self._redact(finding.detail)[:_MOST_CHARACTERS]  # Cut first, a secret might not be found.
        text = ": ".join(filter(None, (finding.subject, detail)))
        text += f"\nRemedy: {finding.remedy}" if finding.remedy else ""
        status = (f"  {finding.status:<6}", _STYLES[finding.status])
        self._console.print(Text.assemble(status, self._redact(text).replace("\n", _INDENT)))
