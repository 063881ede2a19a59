"""`triton-ssd serve`."""

import gc
import signal
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from triton_ssd.cli.console import console, open_service, started_triton
from triton_ssd.cli.options import Verbose, with_settings
from triton_ssd.config.settings import Settings

if TYPE_CHECKING:
    from triton_ssd.serve.service import Service
    from triton_ssd.serve.triton.server import Server

_SIGNALS = (KeyboardInterrupt, SystemExit)  # SIGINT and SIGTERM arrive as these.


@with_settings()
def serve(
    settings: Settings,
    triton_flags: Annotated[
        list[str] | None, typer.Argument(metavar="-- FLAGS", help="What follows -- is passed to tritonserver.")
    ] = None,
    verbose: Verbose = False,
) -> None:
    """It prints `Ready` once it takes requests. On Triton's gRPC and HTTP ports, the model to call is `ensemble`.

    Ctrl-C or SIGTERM lets the running requests finish, and a second one stops the server at once.
    """
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A script's background job starts by ignoring it.
    # A signal is the normal way to stop, at whatever point it comes.
    with suppress(*_SIGNALS), open_service(settings, triton_flags or ()) as service:
        while True:
            _run_one_triton(service, verbose)
    for number in (signal.SIGINT, signal.SIGTERM):  # All is stopped, and another would only break off Python's exit.
        signal.signal(number, signal.SIG_IGN)


def _run_one_triton(service: "Service", verbose: bool) -> None:
    """Returns when Triton should be restarted. A first signal drains it, and a second one ends the draining."""
    from triton_ssd.serve.triton.supervisor import Supervisor

    with started_triton(service, verbose) as server, closing(Supervisor(server, service.held_back)) as supervisor:
        try:
            gc.freeze()  # Or each full collection would walk all that the libraries hold, while every stream waits.
            service.health = lambda: supervisor.health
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
