"""The entry point. A command is imported only when named, and what is slow only when it runs, so `--help` is quick."""

import errno
import inspect
import os
import signal
import sys
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup
from typer.main import get_command

from triton_ssd.errors import StartupError

# Each command's module, and the first line of its help. Its function's docstring follows that.
COMMANDS = {
    "serve": ("serve", "Serve OpenAI's, Anthropic's and Triton's APIs."),
    "generate": ("talk", "Stream one answer."),
    "chat": ("talk", "Hold a conversation."),
    "doctor": ("doctor", "Is this installation right?"),
    "tune": ("tune", "Does SSD pay on my prompts, and with what settings?"),
    "bench": ("bench", "Which mode, or which other server, is faster?"),
    "profile": ("profile", "How do throughput and latency change with load?"),
    "export": ("export", "Write a model repository for your own tritonserver."),
}
_PLAIN: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}


def load_command(name: str) -> Any:
    from triton_ssd.cli.help import HelpfulCommand

    module, summary = COMMANDS[name]
    function = getattr(import_module(f"triton_ssd.cli.{module}"), name)
    single = typer.Typer(**_PLAIN)
    single.command(name, cls=HelpfulCommand, help=f"{summary}\n\n{inspect.getdoc(function)}")(function)
    return get_command(single)


class _LazyGroup(TyperGroup):
    """Lists placeholders, and runs the real command."""

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        return name, load_command(name) if name else None, rest


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("triton-ssd", version("triton-ssd"))
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Speculative speculative decoding on Triton Inference Server: the target's own output, sooner."""


app = typer.Typer(cls=_LazyGroup, callback=_root, no_args_is_help=True, **_PLAIN)
for _name, (_, _summary) in COMMANDS.items():
    app.command(_name, help=_summary)(lambda: None)


def main() -> None:
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # We fork only to start programs, which gRPC need not prepare for.
    # Left to their defaults, these would end the process without stopping the server.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:  # as under nohup
            signal.signal(getattr(signal, name), _exit_on_signal)
    try:
        app(prog_name="triton-ssd")
    except Exception as error:
        from triton_ssd.cli.console import console

        # A disk can fill under any write, so no check before it is enough.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = "Free some space, or set TMPDIR or XDG_CACHE_HOME to another disk."
            error = StartupError(f"Cannot write {error.filename or 'a file'}: {error.strerror}.", remedy)
        if not isinstance(error, StartupError):
            from triton_ssd_client import ClientError

            if not isinstance(error, ClientError):
                raise
        console.print(f"error: {error}", style="red")
        sys.exit(1)


def _exit_on_signal(number: int, _: object) -> NoReturn:
    sys.exit(128 + number)
