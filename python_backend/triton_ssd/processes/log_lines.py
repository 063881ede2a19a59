"""The models and the front door mark their own lines in Triton's log, so that `serve` can find progress and errors."""

import logging
import re
from typing import NamedTuple

DOOR = "door"  # in the place of a model's name, in the mark of a line
NOTICE = logging.INFO + 5  # for a line that stays on the terminal, where one at INFO only shows progress
# A mark may follow what another process has printed. It never counts in Triton's own lines, which quote clients' ids.
_MARKED = re.compile(r"(?![IWE]\d{4} ).*?\[triton-ssd (?P<level>[A-Z]+) (?P<model>\S+)\] (?P<text>.*)")

logging.addLevelName(NOTICE, "NOTICE")


class LogLine(NamedTuple):
    text: str
    level: int = logging.NOTSET  # for lines that are not marked
    model: str = ""


class MarkingFormatter(logging.Formatter):
    def __init__(self, model: str) -> None:
        super().__init__()
        self._model = model

    def format(self, record: logging.LogRecord) -> str:
        return marked(record.levelno, self._model, super().format(record))


def marked(level: int, model: str, text: str) -> str:
    return "\n".join(f"[triton-ssd {logging.getLevelName(level)} {model}] {line}" for line in text.splitlines())


def parse_line(line: str) -> LogLine:
    if match := _MARKED.match(line):
        return LogLine(match["text"], logging.getLevelNamesMapping().get(match["level"], logging.INFO), match["model"])
    return LogLine(line)
