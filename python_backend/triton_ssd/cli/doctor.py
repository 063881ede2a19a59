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
    thorough: Annotated[
        bool,
        typer.Option(
            "--thorough",
            help="Also fill the context and the KV memory. On a CPU that can take hours: lower --max-context.",
        ),
    ] = False,
) -> None:
    """Give it the settings of `serve`, and first stop any server that holds the models' memory.

    It checks the software, the machine and the models' files, and on `vllm` and `trtllm` all that a load does before
    it reads weights. Then it compares each engine with its own decoding of one token at a time, and a real server's
    text in every mode. Each check prints ok, warn, FAIL with a remedy, or skip. The exit status is 1 after a FAIL.

    With `native` on a CPU, every token must match. Elsewhere up to 15% may differ at near-ties, where two logits are
    within 0.002 in float32, 0.0625 in float16 or 0.5 in bfloat16. So a wider --dtype makes the check stricter.

    The output is meant for a bug report. It hides tokens, credentials in URLs, and any variable or engine option that
    is named like a secret. It shows your models' names and folders.
    """
    if quick and thorough:
        raise StartupError("--quick loads no weights, and --thorough needs them.", "Give one of the two.")
    from triton_ssd.doctor.examination import examine
    from triton_ssd.doctor.report import Report

    report = Report(settings, Console(soft_wrap=True))
    examine(settings, report, quick, thorough)
    report.conclude()
    raise typer.Exit(int(report.failed))
