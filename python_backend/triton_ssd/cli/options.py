"""Gives a command a flag for each setting, straight from the schema."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from triton_ssd.deploy.settings import Settings, allowed_values, flag_name, load_settings

Command = Callable[..., None]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show Triton's own log, which otherwise goes to a file.")]

ADDRESSES = ("host", "http_port", "grpc_port", "metrics_port")


def with_settings(*left_out: str) -> Callable[[Command], Command]:
    """Replace the command's `settings` parameter by --config and the flags."""
    names = [name for name in Settings.model_fields if name not in left_out]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(config: Path | None, **arguments: Any) -> None:
            flags = {name: arguments.pop(name) for name in names}
            command(settings=load_settings(config, flags), **arguments)

        own = [each for each in inspect.signature(command).parameters.values() if each.name != "settings"]
        config = typer.Option(metavar="FILE.toml", help="Settings by their flags' names. A flag wins over the file.")
        parameters = [*own, _parameter("config", Annotated[Path | None, config]), *map(_flag, names)]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _flag(name: str) -> inspect.Parameter:
    """Text that defaults to None, so that the schema alone validates, and can tell what was given."""
    field = Settings.model_fields[name]
    default = "" if field.default is None else f" [default: {field.default}]"
    metavar = allowed_values(name) or name.rpartition("_")[2].upper()
    option = typer.Option(f"--{flag_name(name)}", metavar=metavar, help=f"{field.description}{default}")
    return _parameter(name, Annotated[str | None, option])


def _parameter(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
