"""What a step of the examination found."""

import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from triton_ssd.errors import StartupError

REPORT_IT = "Report it as a bug, with this whole output."
_FRAMES = 3


class Status(StrEnum):
    OK = "ok"
    WARNING = "warn"
    FAILED = "FAIL"
    SKIPPED = "skip"


@dataclass(frozen=True)
class Finding:
    status: Status
    subject: str
    detail: str = ""
    remedy: str = ""


def failure(subject: str, error: Exception, remedy: str = REPORT_IT) -> Finding:
    """A StartupError brings its own remedy. Any other error is shown with the place where it arose."""
    if isinstance(error, StartupError):
        return Finding(Status.FAILED, subject, error.cause, error.remedy or remedy)
    frames = traceback.extract_tb(error.__traceback__)[-_FRAMES:]
    places = [f"at {frame.filename}:{frame.lineno} in {frame.name}" for frame in reversed(frames)]
    message = f"{type(error).__name__}: {str(error).strip()}"
    return Finding(Status.FAILED, subject, "\n".join([message, *places]), remedy)


def guarded(subject: str, findings: Iterable[Finding]) -> Iterator[Finding]:
    """A step that raises has found a failure, and the examination goes on."""
    try:
        yield from findings
    except Exception as error:
        yield failure(subject, error)
