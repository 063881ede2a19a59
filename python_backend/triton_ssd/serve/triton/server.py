"""Starts Triton for some settings, where only this user can reach it, and leaves nothing behind."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from triton_ssd.checkpoints.hub import is_folder_name
from triton_ssd.config.preparation import prepare_models
from triton_ssd.config.repository import MODEL_NAMES, write_repository
from triton_ssd.config.settings import Settings
from triton_ssd.config.settings_schema import KEY_VARIABLE
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.errors import StartupError
from triton_ssd.processes.exits import Exits
from triton_ssd.processes.guard import Guard
from triton_ssd.processes.log_lines import LogLine
from triton_ssd.processes.shared_status import STATUS_VARIABLE, SharedStatus
from triton_ssd.serve.ports import Sockets, local_url, private_sockets
from triton_ssd.serve.triton.logs import Report, ServerLog
from triton_ssd.serve.triton.process import SHARED_MEMORY, TritonProcess
from triton_ssd.serve.triton.runtime import find_runtime

Amend = Callable[[Path], None]  # changes a model repository before it is loaded

_POLL_SECONDS = 0.1
EXIT_SECONDS = 5
ANSWER_SECONDS = 3600  # how long our own commands wait for one answer
_FLAGS = (
    "--disable-auto-complete-config",  # which would import every model once more
    f"--model-load-thread-count={len(MODEL_NAMES)}",  # so that the target never waits its turn
    f"--exit-timeout-secs={EXIT_SECONDS}",
)


@dataclass
class Server:
    settings: Settings
    plans: list[EnginePlan]  # the target's, and the draft's if there is one
    process: TritonProcess
    sockets: Sockets
    shared_status: SharedStatus
    log: ServerLog
    report: Report
    exits: Exits = field(default_factory=Exits)
    version: str = ""  # Triton's, once it is ready

    def url(self, protocol: str = "grpc") -> str:
        """The public address, which is the front door's."""
        return local_url(self.settings, protocol)

    def wait_until_ready(self) -> None:
        with self.sockets.http_client(EXIT_SECONDS) as http:
            while not _is_ready(http):
                time.sleep(_POLL_SECONDS)
                self.exits.watch()
                # The log is read after this, since what a model logged before it died explains more than its death.
                exited, dead_stub = self.process.exit_code is not None, self.process.has_dead_stub()
                if errors := self.pass_on_log(below=logging.CRITICAL):
                    own = [line.text for line in errors if line.model == errors[0].model]
                    raise StartupError("\n".join(own), self.log_hint)
                if exited or dead_stub:
                    raise self.death("while starting")
            self.version = http.get("/v2").json().get("version", "")  # The user's flags may restrict this route.
        self.pass_on_log()

    @property
    def log_hint(self) -> str:
        return f"Triton's log: {self.log.path}"

    def pass_on_log(self, below: int = logging.CRITICAL + 1) -> list[LogLine]:
        """Report new lines below that level, and return the others."""
        lines = self.log.new_lines()
        for line in lines:
            if line.level < below:
                self.report(line)
        return [line for line in lines if line.level >= below]

    def death(self, when: str) -> StartupError:
        errors, code = self.log.triton_errors, self.process.exit_code
        stub_vanished = bool(errors) and "is not healthy" in errors[0]  # Triton knows no more of a killed stub.
        if code is not None and code < 0:
            lines = [f"Triton died {when}.", *self.exits.explain(code), *errors]
        elif (errors or code is not None) and not stub_vanished:
            lines = [f"Triton stopped {when}.", *(errors or self.exits.explain(code))]
        else:
            lines = [f"A model's process died {when}.", *self.exits.explain(self.process.stub_exit_code)]
        return StartupError("\n".join(lines), self.log_hint)


@contextmanager
def running_triton(
    settings: Settings, report: Report, log: ServerLog, triton_flags: Sequence[str], amend: Amend | None
) -> Iterator[Server]:
    """Yields once it is ready and warm. Everything that can be checked is checked before any weights are downloaded."""
    runtime = find_runtime()
    settings, plans = prepare_models(settings, lambda text, level: report(LogLine(text, level)))
    with (
        tempfile.TemporaryDirectory(prefix="triton-ssd-") as scratch,  # which only this user can enter
        private_sockets(Path(scratch)) as sockets,
        # If we are killed, Triton is told to stop. It does not while a model loads or hangs.
        closing(Guard(scratch, grace_seconds=2 * EXIT_SECONDS)) as guard,
    ):
        folder = Path(scratch if scratch.isascii() else guard.short_folder)  # A stub imports only from ASCII paths.
        models = folder / "models"
        write_repository(_pinned(settings, plans), models)
        if amend:
            amend(models)
        flags = [f"--model-repository={models}", *_FLAGS, *triton_flags, *sockets.flags()]  # The last one wins.
        status_file = folder / "shared_status"
        shared_status = SharedStatus.create(status_file)
        environment = runtime.environment(folder) | {STATUS_VARIABLE: str(status_file)}
        environment.pop(KEY_VARIABLE, None)
        if any(plan.checkpoint.cache_warnings for plan in plans):
            # Each model would wait for the hub again, and one that reached it could find other files than the rest.
            environment["HF_HUB_OFFLINE"] = "1"
        log.triton_errors.clear()  # Any that are there are from before a restart.
        process = TritonProcess([*runtime.command(folder), *flags], environment, log.writer)
        try:
            guard.watch(process.pid, f"{SHARED_MEMORY}/{process.name}_*")
            server = Server(settings, plans, process, sockets, shared_status, log, report)
            server.wait_until_ready()
            yield server
        finally:
            process.stop(grace_seconds=0)


def _pinned(settings: Settings, plans: list[EnginePlan]) -> Settings:
    """Every model's process must find the very commits that were checked here."""
    commits = {
        revision: plan.checkpoint.folder.name
        for revision, plan in zip(("target_revision", "draft_revision"), plans, strict=False)
        if not is_folder_name(plan.checkpoint.name)
    }
    return settings.replace(**commits)


def _is_ready(http: httpx.Client) -> bool:
    try:
        return http.get("/v2/health/ready").is_success
    except httpx.TransportError:
        return False
