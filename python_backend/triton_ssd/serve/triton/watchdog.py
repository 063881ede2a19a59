"""Notices a model, or Triton itself, that has died or hangs."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

import httpx

from triton_ssd.config.settings import Settings
from triton_ssd.processes.shared_status import ESSENTIAL, MODELS, SharedStatus
from triton_ssd.serve.health import Health, State
from triton_ssd.serve.ports import Sockets
from triton_ssd.serve.triton.process import Stub

_PING_SECONDS = 0.5
_TIMEOUT_SECONDS = 5
_TRITON = "Triton"
_LONGEST_STEP_SECONDS = 1.0


class Pinger:
    """Counts Triton's answers. It has a thread, so that a hung Triton holds up no other check."""

    def __init__(self, sockets: Sockets) -> None:
        self.answers = 0
        self._closed = threading.Event()
        threading.Thread(target=self._ping, args=(sockets,), name="pinger", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _ping(self, sockets: Sockets) -> None:
        with sockets.http_client(_TIMEOUT_SECONDS) as http:
            while not self._closed.wait(_PING_SECONDS):
                with suppress(httpx.TransportError):
                    http.get("/v2/health/live")
                    self.answers += 1


class Watchdog:
    def __init__(
        self,
        settings: Settings,
        stubs: Mapping[str, Stub],
        shared_status: SharedStatus,
        triton_answers: Callable[[], int],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings, self._stubs, self._shared_status = settings, stubs, shared_status
        self._triton_answers, self._clock = triton_answers, clock
        self._checked = clock()
        self._beats: dict[str, int] = {}
        self._silence = dict.fromkeys((_TRITON, *MODELS), 0.0)  # seconds since the beats last changed
        self._draft_down_seconds = 0.0

    def check(self) -> Health:
        """Ready, degraded or failed. Call this several times a second."""
        self._time_silences()
        gone = self._draft_gone()
        self._shared_status.draft_gone.set(gone)
        if failure := self._failure():
            return Health(State.FAILED, failure)
        if trouble := gone or self._shared_status.draft_down.get():
            return Health(State.DEGRADED, trouble)
        return Health(State.READY)

    @property
    def draft_lost(self) -> bool:
        """Whether the draft is dead or hung, or has kept failing. One failed call is not enough."""
        return bool(self._draft_gone()) or self._draft_down_seconds > self._settings.draft_timeout

    def _time_silences(self) -> None:
        # A long step means that we were paused, perhaps along with the models: that time is nobody's silence.
        now = self._clock()
        step = min(now - self._checked, _LONGEST_STEP_SECONDS)
        self._checked = now
        beats = {model: self._shared_status.beats(model) for model in MODELS}
        beats[_TRITON] = self._triton_answers()
        silent = {name for name in beats if beats[name] == self._beats.get(name)}
        silent |= {model for model, stub in self._stubs.items() if stub.has_paused_worker}
        self._silence = {name: self._silence[name] + step if name in silent else 0 for name in beats}
        self._beats = beats
        self._draft_down_seconds = self._draft_down_seconds + step if self._shared_status.draft_down.get() else 0

    def _failure(self) -> str:
        if dead := [model for model in ESSENTIAL if self._is_dead(model)]:
            return f"the process of the {dead[0]} model died"
        if failure := self._shared_status.target_failure.get():
            return f"the target model is down: {failure.splitlines()[0].removesuffix('.')}"
        limit, down = self._settings.target_timeout, self._shared_status.target_down.get()
        if not down and all(self._silence[name] <= limit for name in (_TRITON, *ESSENTIAL)):
            return ""
        # One that hangs silences those that wait for it, at about the same time. The cause is the first in this order.
        for name in (_TRITON, *ESSENTIAL):
            if self._silence[name] > limit / 2:
                culprit = name if name == _TRITON else f"the {name} model"
                return f"{culprit} hung for {limit} s (--target-timeout)"
        return f"the target model is down: {down}"

    def _draft_gone(self) -> str:
        if self._settings.draft_model is None:
            return ""
        if self._is_dead("draft"):
            return "the process of the draft model died"
        limit = self._settings.draft_timeout
        return f"the draft model hung for {limit} s (--draft-timeout)" if self._silence["draft"] > limit else ""

    def _is_dead(self, model: str) -> bool:
        return not (model in self._stubs and self._stubs[model].alive)
