"""`triton-ssd serve`."""

import os
import signal
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from triton_ssd.cli.console import console, started_server
from triton_ssd.cli.options import Verbose, with_settings
from triton_ssd.deploy.health import Health, State
from triton_ssd.deploy.settings import Settings

if TYPE_CHECKING:
    from triton_ssd.deploy.server import Server
    from triton_ssd.deploy.supervisor import Supervisor
    from triton_ssd.gateway.upstream import Upstream

_SIGNALS = (KeyboardInterrupt, SystemExit)  # as they are raised


@with_settings()
def serve(
    settings: Settings,
    triton_flags: Annotated[list[str] | None, typer.Argument(metavar="[-- TRITONSERVER FLAGS]")] = None,
    verbose: Verbose = False,
) -> None:
    """On Triton's gRPC and HTTP ports, the model to call is `ensemble`."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A script's background job starts by ignoring it.
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # We fork only to start Triton, which gRPC need not prepare for.
    with suppress(*_SIGNALS):  # A signal is the normal way to stop, at whatever point it comes.
        from triton_ssd.gateway.app import create_app
        from triton_ssd.gateway.server import running_gateway

        service = _Service(settings, triton_flags or (), verbose)
        with running_gateway(create_app(settings, service), settings):
            while True:
                service.run_one_server()


class _Service:
    def __init__(self, settings: Settings, triton_flags: Sequence[str], verbose: bool) -> None:
        self._settings, self._triton_flags, self._verbose = settings, triton_flags, verbose
        self._supervisor: Supervisor | None = None
        self.upstream: Upstream | None = None

    @property
    def health(self) -> Health:
        supervisor = self._supervisor
        return supervisor.health if supervisor else Health(State.LOADING)

    def run_one_server(self) -> None:
        """Returns if another should take its place. The first signal drains it, and the second breaks that off."""
        from triton_ssd.deploy.supervisor import Supervisor
        from triton_ssd.gateway.upstream import Upstream

        self._supervisor = None
        with started_server(self._settings, self._verbose, self._triton_flags) as server:
            self.upstream = upstream = Upstream.of(self._settings, server.plans[0].checkpoint, self._triton_flags)
            with closing(Supervisor(server, lambda: len(upstream.held_back))) as supervisor:
                try:
                    self._supervisor = supervisor
                    _announce(server)
                    supervisor.watch()
                    console.print("Restarting, to get the draft back (--on-draft-failure).", style="yellow")
                    supervisor.drain("restarting")
                except _SIGNALS:
                    supervisor.drain("stopping")
                    raise


def _announce(server: "Server") -> None:
    console.print(f"Log:    {server.log.path}\nHealth: {server.url('openai')}/health", style="dim")
    urls = f"{server.url('openai')}/v1 (OpenAI), {server.url('http')} and {server.url('grpc')}"
    console.print(f"Ready in {server.settings.mode} mode on {urls}")
