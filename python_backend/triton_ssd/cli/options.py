"""Gives a command flags that several share: one for each setting, straight from the schema, and others."""

import functools
from collections.abc import Callable, Mapping
from inspect import Parameter, Signature, signature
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

_KEYWORD = Parameter.KEYWORD_ONLY
_REPEATABLE = ("api_key", "allowed_origins")


def with_flags(
    name: str, build: Callable[..., object], annotations: Mapping[str, object] | None = None
) -> Callable[[Command], Command]:
    """Replace the command's parameter `name` by flags, of which `build` makes its value.

    The flags are those of `annotations`, which all default to None, or else the parameters of `build`.
    """
    flags = list(signature(build).parameters.values())
    if annotations:
        flags = [Parameter(flag, _KEYWORD, default=None, annotation=each) for flag, each in annotations.items()]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            value = build(**{flag.name: arguments.pop(flag.name) for flag in flags})
            command(**{name: value}, **arguments)

        own = [each for each in signature(command).parameters.values() if each.name != name]
        parameters = [each.replace(kind=_KEYWORD) for each in (*own, *flags)]
        vars(run)["__signature__"] = Signature(parameters)
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def with_settings(*left_out: str) -> Callable[[Command], Command]:
    """Replace the command's `settings` parameter by --config and the flags."""
    text = 'The settings below by their names, such as mode = "ssd". A flag wins over the file.'
    flags: dict[str, object] = {"config": Annotated[Path | None, typer.Option(metavar="FILE.toml", help=text)]}
    for section in SECTIONS:
        flags |= {name: _flag(name, section.heading) for name in section.model_fields if name not in left_out}
    return with_flags("settings", lambda config, **given: load_settings(config, given), flags)


def _flag(name: str, heading: str) -> object:
    """Text that defaults to None, so that the schema alone validates, and can tell what was given."""
    field, flag = Settings.model_fields[name], flag_name(name)
    if field.annotation is bool:
        text = f"{field.description} [default: {flag if field.default else f'no-{flag}'}]"
        switch = typer.Option(f"--{flag}/--no-{flag}", help=text, rich_help_panel=heading)
        return Annotated[bool | None, switch]
    default = "" if field.default is None else f" [default: {field.default}]"
    metavar = allowed_values(name) or name.rpartition("_")[2].upper()
    option = typer.Option(f"--{flag}", metavar=metavar, help=f"{field.description}{default}", rich_help_panel=heading)
    if name in _REPEATABLE:
        return Annotated[list[str] | None, option]
    return Annotated[str | None, option]
