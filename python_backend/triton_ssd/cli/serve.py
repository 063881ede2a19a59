"""`triton-ssd serve`."""

import signal
from contextlib import suppress
from typing import Annotated

import typer

from triton_ssd.cli.console import console, started_server
from triton_ssd.cli.options import Verbose, with_settings
from triton_ssd.deploy.settings import Settings


@with_settings()
def serve(
    settings: Settings,
    triton_flags: Annotated[list[str] | None, typer.Argument(metavar="[-- TRITONSERVER FLAGS]")] = None,
    verbose: Verbose = False,
) -> None:
    """Serve the model `ensemble` over gRPC and HTTP until interrupted."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A script's background job starts by ignoring it.
    # A signal is the normal way to stop, at whatever point it comes.
    with suppress(KeyboardInterrupt, SystemExit), started_server(settings, verbose, triton_flags or ()) as server:
        try:
            console.print(f"Log:    {server.log.path}", style="dim")
            console.print(f"Ready in {settings.mode} mode on {server.url('http')} and {server.url('grpc')}")
            server.watch()
        finally:
            server.stop_gracefully()
