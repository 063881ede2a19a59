"""Looks after a running server: goes on without the draft, ends it if anything else fails, and drains it."""

import logging
import time
from collections.abc import Callable

from triton_ssd.config.settings_schema import OnDraftFailure
from triton_ssd.errors import StartupError
from triton_ssd.processes.exits import zombie_exit_code
from triton_ssd.processes.log_lines import LogLine
from triton_ssd.processes.shared_status import ESSENTIAL
from triton_ssd.serve.health import Health, State
from triton_ssd.serve.triton.server import EXIT_SECONDS, Server
from triton_ssd.serve.triton.watchdog import Pinger, Watchdog

_POLL_SECONDS = 0.1
_ABORT_SECONDS = 2  # for the orchestrator to send its errors, and again for Triton to deliver them


class Supervisor:
    """`watch`, `check` and `drain` raise StartupError if the server fails, after they have stopped it."""

    def __init__(self, server: Server, held_back: Callable[[], int]) -> None:
        """`held_back` counts the requests that the gateway has promised to its clients, and Triton has yet to admit."""
        self.health = Health(State.READY)
        self._server, self._shared_status, self._held_back = server, server.shared_status, held_back
        self._pinger = Pinger(server.sockets)
        self._stubs = server.process.stubs()
        self._watchdog = Watchdog(server.settings, self._stubs, server.shared_status, lambda: self._pinger.answers)
        self._drain_start: float | None = None
        self._failure: StartupError | None = None

    def watch(self) -> None:
        """Returns only when the server should be restarted."""
        restarts = self._server.settings.on_draft_failure == OnDraftFailure.RESTART
        while True:
            health = self.check()
            if health.state != self.health.state:
                self._warn(f"Going on without the draft: {health.reason}." if health.reason else "The draft is back.")
            self.health = health
            if restarts and self._watchdog.draft_lost:
                return

    def drain(self, reason: str) -> None:
        """Leave the balancers, let requests finish, and stop Triton. A second call takes up where one broke off."""
        if self._failure:  # A signal came while the failed server was being stopped.
            raise self._failure
        self._drain_start = self._drain_start or time.monotonic() + self._server.settings.drain_delay
        if (seconds := self._drain_start - time.monotonic()) > 0:
            self.health = Health(State.LEAVING, reason)
            self._warn(f"Taking requests for {seconds:.0f} s more (--drain-delay). A second signal stops at once.")
            self._wait(lambda: True, self._drain_start)
        self._finish_requests(reason, self._drain_start)
        # Triton delivers what is on its way before it exits, but it would wait in vain for a lost draft.
        self._server.process.stop(_ABORT_SECONDS if self._watchdog.draft_lost else 2 * EXIT_SECONDS)
        self._server.pass_on_log()

    def close(self) -> None:
        self._pinger.close()

    def _finish_requests(self, reason: str, since: float) -> None:
        seconds = self._server.settings.drain_timeout
        self.health = Health(State.DRAINING, reason)
        if left := self._shared_status.requests:
            self._warn(f"Waiting up to {seconds} s for requests: {left} left. A second signal stops at once.")
        self._wait(self._held_back, since + seconds)
        self._shared_status.draining = True
        self._wait(lambda: self._shared_status.requests, since + seconds)
        if left := self._shared_status.requests:
            self._warn(f"Ending the requests that did not finish within --drain-timeout: {left}.")
            self._abort(f"the server is {reason}, and the request did not finish in {seconds} s")

    def _wait(self, is_busy: Callable[[], int], until: float) -> None:
        while is_busy() and time.monotonic() < until:
            self.check()

    def check(self) -> Health:
        """Waits a moment first, so it can be called in a loop."""
        time.sleep(_POLL_SECONDS)
        server = self._server
        server.exits.watch()
        for stub in self._stubs.values():
            stub.mark_healthy_if_paused(server.version)
        health, exited = self._examine(), server.process.exit_code is not None
        server.pass_on_log()
        if exited:
            self.health = Health(State.FAILED, "Triton died")
            raise server.death("unexpectedly")
        if health.state == State.FAILED:
            codes = [zombie_exit_code(self._stubs[model].process.pid) for model in ESSENTIAL if model in self._stubs]
            cause = server.exits.explain(next((code for code in codes if code is not None), None))
            cause = cause or self._shared_status.target_failure.get().splitlines()[1:]
            lines = [f"Stopped the server, because {health.reason}.", *cause]
            self._failure = StartupError("\n".join(lines), server.log_hint)
            self.health = health
            self._abort(f"the server has failed: {health.reason}")
            server.process.stop(_ABORT_SECONDS)
            raise self._failure
        return health

    def _examine(self) -> Health:
        """Under explicit model control, a stub also ends because a reload has put another in its place."""
        if (health := self._watchdog.check()).state == State.READY:
            return health
        known = {stub.process.pid for stub in self._stubs.values()}
        for model, stub in self._server.process.stubs().items():
            if stub.process.pid not in known:
                self._stubs[model] = stub
        return self._watchdog.check()

    def _abort(self, error: str) -> None:
        """Has the orchestrator fail every request. If it cannot, they end when their connections close."""
        self._shared_status.abort.set(error)
        until = time.monotonic() + _ABORT_SECONDS
        while self._shared_status.requests and time.monotonic() < until:
            time.sleep(_POLL_SECONDS)

    def _warn(self, text: str) -> None:
        self._server.report(LogLine(text, logging.WARNING))
