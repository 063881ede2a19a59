"""Triton's log file. The models mark their own lines in it, so that `serve` can pick out progress and errors."""

import logging
import re
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_log_path

_KEPT_LOGS = 20
_MARKED = re.compile(r"\[triton-ssd (?P<level>[A-Z]+) (?P<model>\S+)\] (?P<text>.*)")
_TRITON_ERROR = re.compile(r"^(?:E\d{4} [^\]]*\] |error: |(?=.*(?:error while loading|unrecognized option)))(.*)")
_HARMLESS = re.compile(r"CUDA|NVML|DCGM|GPU|pinned", re.IGNORECASE)  # on any machine without a GPU


class MarkingFormatter(logging.Formatter):
    def __init__(self, model: str) -> None:
        super().__init__()
        self._model = model

    def format(self, record: logging.LogRecord) -> str:
        mark = f"[triton-ssd {record.levelname} {self._model}]"
        return "\n".join(f"{mark} {line}" for line in super().format(record).splitlines())


class LogLine(NamedTuple):
    text: str
    level: int = logging.NOTSET  # for lines that are not marked
    model: str = ""


class ServerLog:
    def __init__(self) -> None:
        self.path = _new_log_file()
        self._offset = 0

    def new_lines(self) -> list[LogLine]:
        with self.path.open("rb") as file:
            file.seek(self._offset)
            whole_lines = b"".join(file.read().rpartition(b"\n")[:2])
        self._offset += len(whole_lines)
        return [_parse(line) for line in whole_lines.decode(errors="replace").splitlines()]

    def triton_errors(self) -> str:
        """The first few things that Triton itself complained of, or else its last line."""
        lines = self.path.read_text(errors="replace").splitlines()
        errors = [match[1] for line in lines if (match := _TRITON_ERROR.match(line)) and not _HARMLESS.search(line)]
        return "\n".join(error[:300] for error in errors[:3] or lines[-1:])


def _parse(line: str) -> LogLine:
    if match := _MARKED.search(line):
        return LogLine(match["text"], logging.getLevelNamesMapping().get(match["level"], logging.INFO), match["model"])
    return LogLine(line)


def _new_log_file() -> Path:
    prefix = time.strftime("triton-%Y%m%d-%H%M%S-")
    try:
        folder = user_log_path("triton-ssd", ensure_exists=True)
        for old in sorted(folder.glob("triton-*.log"), key=lambda log: log.stat().st_mtime)[:-_KEPT_LOGS]:
            old.unlink()
        file = tempfile.NamedTemporaryFile(prefix=prefix, suffix=".log", dir=folder, delete=False)  # noqa: SIM115
    except OSError:  # no home to write to
        file = tempfile.NamedTemporaryFile(prefix=prefix, suffix=".log", delete=False)  # noqa: SIM115
    file.close()
    return Path(file.name)
