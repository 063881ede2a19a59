"""A whole server: the front door and the gateway, and behind them a Triton that can be restarted."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from triton_ssd.config.settings import Settings
from triton_ssd.serve.door.door import Door
from triton_ssd.serve.door.limits import Limits
from triton_ssd.serve.gateway.app import openai_port
from triton_ssd.serve.gateway.upstream import Upstream
from triton_ssd.serve.health import Health, State
from triton_ssd.serve.triton.flags import TritonFlags
from triton_ssd.serve.triton.logs import Report
from triton_ssd.serve.triton.runtime import find_runtime
from triton_ssd.serve.triton.server import Amend, Server, running_triton


class Service:
    """The ports are open for as long as `door` is entered."""

    def __init__(self, settings: Settings, triton_flags: Sequence[str] = (), limits: Limits | None = None) -> None:
        find_runtime()  # If this system cannot run Triton, that error comes before any other.
        self._settings, self._flags = settings, TritonFlags(triton_flags)
        self.limits = limits or Limits.of(settings)
        self.health: Callable[[], Health] = partial(Health, State.LOADING)  # A supervisor may take this over.
        self.upstream: Upstream | None = None
        self.door = Door(settings, self._flags, self.limits, openai_port(settings, self), lambda: self.health())

    def held_back(self) -> int:
        return len(self.upstream.held_back) if self.upstream else 0

    @contextmanager
    def running(self, report: Report, amend: Amend | None = None) -> Iterator[Server]:
        self.health = partial(Health, State.LOADING)
        flags = [*self._flags.defaults, *self._flags.for_triton]
        try:
            with running_triton(self._settings, report, self.door.log, flags, amend) as server:
                link = self.door.connect(server.sockets)
                self.upstream = Upstream.of(server.settings, server.plans[0].checkpoint, link)
                self.health = partial(Health, State.READY)
                yield server
        finally:
            self.door.disconnect()


@contextmanager
def running_server(
    settings: Settings, report: Report = lambda line: None, triton_flags: Sequence[str] = (), amend: Amend | None = None
) -> Iterator[Server]:
    """A server that is ready and warm. No supervisor watches it for faults."""
    service = Service(settings, triton_flags)
    with service.door, service.running(report, amend) as server:
        yield server
