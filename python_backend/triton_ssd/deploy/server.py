"""Starts a server for some settings, and leaves nothing behind."""

import logging
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path

import httpx

from triton_ssd.checkpoints.hub import download, is_folder_name
from triton_ssd.deploy.logs import LogLine, ServerLog
from triton_ssd.deploy.memory import check_memory
from triton_ssd.deploy.pair import check_pair
from triton_ssd.deploy.plans import plan_draft, plan_target
from triton_ssd.deploy.ports import bracketed, check_ports, local_url
from triton_ssd.deploy.process import TritonProcess
from triton_ssd.deploy.repository import MODEL_NAMES, write_repository
from triton_ssd.deploy.runtime import find_runtime
from triton_ssd.deploy.sections import KEY_VARIABLE
from triton_ssd.deploy.settings import Settings
from triton_ssd.deploy.vitals import VARIABLE, Vitals
from triton_ssd.engines.plan import EnginePlan
from triton_ssd.errors import StartupError
from triton_ssd.text.chat_format import read_template
from triton_ssd_client.keys import KEY_HEADER, key_digest, key_headers

Report = Callable[[LogLine], None]
Amend = Callable[[Path], None]  # changes a model repository before it is loaded

_POLL_SECONDS = 0.1
EXIT_SECONDS = 5
ANSWER_SECONDS = 3600  # that our own commands wait for one answer
_KEYED_APIS = "inference,metadata,model-config,model-repository,statistics,trace,logging"  # all others but health
_OUR_FLAGS = {
    **dict.fromkeys(("--allow-http", "--id"), "Leave it out."),
    **dict.fromkeys(("--http-port", "--grpc-port"), "Give it before the --."),
    **dict.fromkeys(("--http-address", "--grpc-address"), "Give --host before the --."),
}


class Server:
    def __init__(
        self,
        settings: Settings,
        plans: list[EnginePlan],
        process: TritonProcess,
        vitals: Vitals,
        log: ServerLog,
        report: Report,
    ) -> None:
        self.settings, self.process, self.vitals, self.log = settings, process, vitals, log
        self.plans = plans  # the target's, and the draft's if there is one
        self.report = report

    def url(self, protocol: str = "grpc") -> str:
        return local_url(self.settings, protocol)

    def wait_until_ready(self) -> None:
        headers = key_headers(self.settings.api_key)
        with httpx.Client(base_url=self.url("http"), headers=headers, timeout=EXIT_SECONDS, trust_env=False) as http:
            while not _is_ready(http, self.process.name):
                time.sleep(_POLL_SECONDS)
                # In this order: whatever a model logged before it died explains more than its death.
                exited, dead_stub = self.process.exit_code is not None, self.process.has_dead_stub()
                if errors := self.pass_on_log(below=logging.CRITICAL):
                    own = [line.text for line in errors if line.model == errors[0].model]
                    raise StartupError("\n".join(own), self.log_hint)
                if exited or dead_stub:
                    raise self.death("while starting")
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
        errors = self.log.triton_errors
        stub_vanished = bool(errors) and "is not healthy" in errors[0]  # All that Triton knows of a killed stub.
        if (errors or (self.process.exit_code or 0) > 0) and not stub_vanished:
            return StartupError("\n".join([f"Triton stopped {when}.", *errors]), self.log_hint)
        return StartupError(
            f"One of Triton's processes died {when}, without a word. Most often the cause is lack of memory.",
            f"Free some memory, or choose smaller models.\n{self.log_hint}",
        )


@contextmanager
def running_server(
    settings: Settings,
    report: Report = lambda line: None,
    triton_flags: Sequence[str] = (),
    amend: Amend | None = None,
) -> Iterator[Server]:
    """A ready, warm server. Everything that can be checked is checked before any weights are downloaded."""
    runtime = find_runtime()
    _check_triton_flags(triton_flags)
    check_ports(settings)
    plans = prepare_models(settings, lambda text: report(LogLine(text, logging.INFO)))
    with tempfile.TemporaryDirectory(prefix="triton-ssd-") as scratch, closing(ServerLog()) as log:
        write_repository(_pinned(settings, plans), Path(scratch, "models"))
        if amend:
            amend(Path(scratch, "models"))
        flags = [*_flags(settings, Path(scratch, "models")), *_restrictions(settings, triton_flags), *triton_flags]
        vitals = Vitals.create(vitals_file := Path(scratch, "vitals"))
        environment = runtime.environment(Path(scratch)) | {VARIABLE: str(vitals_file)}
        environment.pop(KEY_VARIABLE, None)
        process = TritonProcess([*runtime.command(Path(scratch)), *flags], environment, log.path)
        try:
            server = Server(settings, plans, process, vitals, log, report)
            server.wait_until_ready()
            yield server
        finally:
            process.stop(grace_seconds=0)


def prepare_models(settings: Settings, announce: Callable[[str], None]) -> list[EnginePlan]:
    """The target's plan, and the draft's if there is one, with their weights on disk."""
    read_template(settings.chat_template)
    plans = [plan for plan in (plan_target(settings), plan_draft(settings)) if plan]
    check_pair(settings)
    check_memory(plans)
    for plan in plans:
        if size := sum(size for _, size in plan.checkpoint.pending):
            announce(f"Downloading {plan.checkpoint.name} ({size / 1e9:.2f} GB)")
            download(plan.checkpoint)
    return plans


def _pinned(settings: Settings, plans: list[EnginePlan]) -> Settings:
    """Every model's process must find the very commits that were checked here."""
    commits = {
        revision: plan.checkpoint.folder.name
        for revision, plan in zip(("target_revision", "draft_revision"), plans, strict=False)
        if not is_folder_name(plan.checkpoint.name)
    }
    return settings.model_copy(update=commits)


def _flags(settings: Settings, repository: Path) -> list[str]:
    return [
        f"--model-repository={repository}",
        "--disable-auto-complete-config",  # which would import every model once more
        f"--model-load-thread-count={len(MODEL_NAMES)}",  # so that the target never waits its turn
        f"--exit-timeout-secs={EXIT_SECONDS}",
        f"--http-address={settings.host}",
        f"--http-port={settings.http_port}",
        f"--grpc-address={bracketed(settings.host)}",
        f"--grpc-port={settings.grpc_port}",
        # gRPC's clients then connect again in time, through the balancer. Their calls go on, and 0 sets no limit.
        f"--grpc-max-connection-age={settings.drain_delay * 1000 // 3}",
        f"--metrics-address={settings.host}",
        f"--metrics-port={settings.metrics_port}",
    ]


def _restrictions(settings: Settings, triton_flags: Sequence[str]) -> list[str]:
    """No client gets the API with which Triton reads and writes any shared memory that it is told, a stub's too."""
    keys = {_KEYED_APIS: key_digest(settings.api_key)} if settings.api_key else {}
    if not any("shared-memory" in flag for flag in triton_flags):  # Triton refuses to restrict one API twice.
        keys["shared-memory"] = secrets.token_hex(16)
    flags = ("--http-restricted-api", "--grpc-restricted-protocol")
    return [f"{flag}={apis}:{KEY_HEADER}={key}" for flag in flags for apis, key in keys.items()]


def _check_triton_flags(flags: Sequence[str]) -> None:
    for before, flag in pairwise(["", *flags]):
        is_value = before.startswith("-") and "=" not in before
        if not flag.startswith("-") and not is_value:
            raise StartupError(f"{flag!r:.80} is not a flag.", "Name a model with --target, and a file with --config.")
        if (name := flag.partition("=")[0]) in _OUR_FLAGS:
            raise StartupError(f"{name} cannot be passed on to Triton: `serve` depends on it.", _OUR_FLAGS[name])


def _is_ready(http: httpx.Client, name: str) -> bool:
    """The name tells our server from another that took the port while ours was loading."""
    try:
        return http.get("/v2/health/ready").is_success and name in http.get("/v2").text
    except httpx.TransportError:
        return False
