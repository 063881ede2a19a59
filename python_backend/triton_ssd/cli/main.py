"""The command's entry point. Each command imports what is slow only when it runs, so `--help` is quick."""

import signal
import sys
from typing import NoReturn

import typer

from triton_ssd.cli.bench import bench
from triton_ssd.cli.console import console
from triton_ssd.cli.doctor import doctor
from triton_ssd.cli.export import export
from triton_ssd.cli.profile import profile
from triton_ssd.cli.serve import serve
from triton_ssd.cli.talk import chat, generate
from triton_ssd.cli.tune import tune
from triton_ssd.errors import StartupError

app = typer.Typer(
    help="Speculative speculative decoding on Triton Inference Server: the target's own output, sooner.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (serve, generate, chat, bench, tune, profile, doctor, export):
    app.command()(command)


def main() -> None:
    # Left to their defaults, these would end the process without stopping the server.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:  # as under nohup
            signal.signal(getattr(signal, name), _exit_on_signal)
    try:
        app(prog_name="triton-ssd")
    except StartupError as error:
        console.print(f"error: {error}", style="red")
        sys.exit(1)


def _exit_on_signal(number: int, _: object) -> NoReturn:
    sys.exit(128 + number)
