"""`triton-ssd doctor`."""

from typing import Annotated

import typer
from rich.console import Console

from triton_ssd.cli.options import with_settings
from triton_ssd.config.settings import Settings
from triton_ssd.errors import StartupError


@with_settings()
def doctor(
    settings: Settings,
    quick: Annotated[bool, typer.Option("--quick", help="Stop before any weights are downloaded or loaded.")] = False,
    thorough: Annotated[bool, typer.Option("--thorough", help="Also fill the context and the KV memory.")] = False,
) -> None:
    """It checks what `serve` would run with these settings, and prints what a bug report needs."""
    if quick and thorough:
        raise StartupError("--quick loads no weights, and --thorough needs them.", "Give one of the two.")
    from triton_ssd.doctor.examination import examine
    from triton_ssd.doctor.report import Report

    report = Report(settings, Console(soft_wrap=True))
    examine(settings, report, quick, thorough)
    report.conclude()
    raise typer.Exit(int(report.failed))
