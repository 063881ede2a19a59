"""Progress and figures go to stderr, so that stdout holds only the answer."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.status import Status
from rich.text import Text

from triton_ssd.config.settings import Settings
from triton_ssd.processes.log_lines import DOOR, NOTICE, LogLine

if TYPE_CHECKING:
    from triton_ssd.serve.service import Service
    from triton_ssd.serve.triton.server import Amend, Server

# Names and errors may hold square brackets or colons, which are text and not markup.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class Progress:
    """On a terminal, one line that changes, with a part for each model. Elsewhere, a line for each step."""

    def __init__(self) -> None:
        self._parts: dict[str, str] = {}
        self._status: Status | None = None

    def show(self, text: str, part: str = "") -> None:
        if not console.is_terminal:
            console.print(text)
            return
        self._parts[part] = text
        self._status = self._status or console.status("")
        self._status.update(Text("\n".join(self._parts.values())))
        self._status.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._status:
            self._status.stop()


def resolved(settings: Settings, *, elsewhere: bool = False) -> Settings:
    """Chooses the engine and the draft, for a command that needs them before a server starts, here or `elsewhere`."""
    from triton_ssd.config.drafts import with_draft, with_draft_elsewhere
    from triton_ssd.config.engine import with_engine, with_engine_elsewhere

    if elsewhere:
        return with_draft_elsewhere(with_engine_elsewhere(settings, _report))
    return with_draft(with_engine(settings, _report), _report)


def _report(text: str, level: int) -> None:
    console.print(text, style=_style(level))


def _style(level: int) -> str | None:
    return "yellow" if level >= logging.WARNING else None


@contextmanager
def open_service(settings: Settings, triton_flags: Sequence[str] = ()) -> Iterator["Service"]:
    from triton_ssd.serve.service import Service

    service = Service(settings, triton_flags)
    if (most := service.limits.connections) < settings.max_queue + settings.max_sequences:
        console.print(f"The hard limit on open files (ulimit -Hn) leaves room for {most} connections.", style="yellow")
    with service.door:
        yield service


@contextmanager
def started_server(
    settings: Settings, verbose: bool, triton_flags: Sequence[str] = (), amend: "Amend | None" = None
) -> Iterator["Server"]:
    with open_service(settings, triton_flags) as service, started_triton(service, verbose, amend) as server:
        yield server


@contextmanager
def started_triton(service: "Service", verbose: bool, amend: "Amend | None" = None) -> Iterator["Server"]:
    progress = Progress()
    loading = True

    def report(line: LogLine) -> None:
        text = f"{line.model}: {line.text}" if line.model and line.level != NOTICE else line.text
        if line.level == logging.INFO and line.model and not verbose:
            if loading and line.model != DOOR:  # The others, such as a line for each request, are for the log file.
                progress.show(text, part=line.model)
        elif line.level > logging.DEBUG or verbose:
            console.print(text, style=_style(line.level))

    with ExitStack() as stack:
        with progress:
            server = stack.enter_context(service.running(report, amend))
        loading = False
        target, *draft = server.plans
        console.print(f"Target: {target}\nDraft:  {draft[0] if draft else 'ngram'}", style="dim")
        yield server
