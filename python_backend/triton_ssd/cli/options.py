"""Gives a command flags that several share: one for each setting, straight from the schema, and others."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from triton_ssd.config.settings import Settings, allowed_values, flag_name, load_settings
from triton_ssd.config.settings_schema import SECTIONS

Command = Callable[..., None]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show Triton's own log, which otherwise goes to a file.")]
Timeline = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        dir_okay=False,
        help="Write when the draft and the target worked on a request: a .json trace for ui.perfetto.dev, or an .svg "
        "or .png of the first 16 rounds, which needs matplotlib.",
    ),
]

_REPEATABLE = ("api_key", "allowed_origins")


def with_flags(name: str, build: Callable[..., object]) -> Callable[[Command], Command]:
    """Replace the command's parameter `name` by those of `build`, which makes its value of them."""
    flags = inspect.signature(build).parameters

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            value = build(**{flag: arguments.pop(flag) for flag in flags})
            command(**{name: value}, **arguments)

        own = [each for each in inspect.signature(command).parameters.values() if each.name != name]
        _set_parameters(run, [*own, *flags.values()])
        return run

    return decorate


def with_settings(*left_out: str) -> Callable[[Command], Command]:
    """Replace the command's `settings` parameter by --config and the flags."""

    def build(config: Path | None, **flags: object) -> Settings:
        return load_settings(config, flags)

    config = typer.Option(
        metavar="FILE.toml", help='The settings below by their names, such as mode = "ssd". A flag wins over the file.'
    )
    flags = [_flag(name, each.heading) for each in SECTIONS for name in each.model_fields if name not in left_out]
    _set_parameters(build, [_parameter("config", Annotated[Path | None, config]), *flags])
    return with_flags("settings", build)


def _set_parameters(function: Any, parameters: list[inspect.Parameter]) -> None:
    function.__signature__ = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])
    function.__annotations__ = {each.name: each.annotation for each in parameters}


def _flag(name: str, heading: str) -> inspect.Parameter:
    """Text that defaults to None, so that the schema alone validates, and can tell what was given."""
    field, flag = Settings.model_fields[name], flag_name(name)
    if field.annotation is bool:
        text = f"{field.description} [default: {flag if field.default else f'no-{flag}'}]"
        switch = typer.Option(f"--{flag}/--no-{flag}", help=text, rich_help_panel=heading)
        return _parameter(name, Annotated[bool | None, switch])
    default = "" if field.default is None else f" [default: {field.default}]"
    metavar = allowed_values(name) or name.rpartition("_")[2].upper()
    option = typer.Option(f"--{flag}", metavar=metavar, help=f"{field.description}{default}", rich_help_panel=heading)
    if name in _REPEATABLE:
        return _parameter(name, Annotated[list[str] | None, option])
    return _parameter(name, Annotated[str | None, option])


def _parameter(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
