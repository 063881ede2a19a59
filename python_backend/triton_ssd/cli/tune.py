"""`triton-ssd tune`."""

import shlex
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from triton_ssd.cli import measuring
from triton_ssd.cli.console import Progress, client_errors, console, started_server, with_draft_found
from triton_ssd.cli.measuring import JsonFile, MaxTokens, NumPrompts, PromptFiles, Repeats
from triton_ssd.cli.options import Verbose, with_settings
from triton_ssd.config.settings import SERVE_ONLY, Settings
from triton_ssd.errors import StartupError
from triton_ssd.speculation.config import Mode

if TYPE_CHECKING:
    from triton_ssd.bench.measure import Label
    from triton_ssd.bench.report import Report
    from triton_ssd.bench.server import BenchServer
    from triton_ssd.bench.workload import Workload

_SHARED = "Draft and target share a device here. SSD needs compute that the target cannot use: see --draft-device."
_PADDED = (
    "On this engine, ar pays for the whole lookahead in every round, so these ratios to it are too high. "
    "`triton-ssd bench` also times the engine without speculation."
)


@with_settings("mode", *SERVE_ONLY)
def tune(
    settings: Settings,
    prompts: PromptFiles = None,
    num_prompts: NumPrompts = 9,
    max_tokens: MaxTokens = 64,
    repeats: Repeats = 1,
    temperature: Annotated[str, typer.Option(metavar="NUMBER", help="That of your requests. 0 is greedy.")] = "0",
    clients: Annotated[int, typer.Option(metavar="N", min=1, help="How many requests you expect at once.")] = 1,
    output: Annotated[Path, typer.Option(dir_okay=False, help="The settings file to write.")] = Path("triton-ssd.toml"),
    force: Annotated[bool, typer.Option("--force", help="Replace that file if it exists.")] = False,
    json_file: JsonFile = None,
    verbose: Verbose = False,
) -> None:
    """Give it the prompts, the load and the settings that you will serve with, on an otherwise idle machine.

    On a third of the prompts, it varies the proposal, the lookahead or confidence, the branches, the fallback and the
    lookup of `sd` and `ssd`, but for those that you set. On the rest, it times ar, the best of each, and auto. SSD pays
    if it beats ar and sd by twice the standard error. If that is too close to call, raise --num-prompts.

    It writes your settings to a file for `serve --config`, with the fastest mode if that clearly beats auto.
    """
    from triton_ssd.bench.server import connected_to
    from triton_ssd.bench.tables import describe
    from triton_ssd.bench.tuning import judge, settings_file
    from triton_ssd.bench.workload import Workload
    from triton_ssd.serve.ports import on_private_ports

    _check_outputs(output, force, json_file)
    questions = measuring.enough_questions(prompts, num_prompts, clients)
    temperatures = [measuring.one_temperature(temperature)]
    workload = Workload(questions, len(questions), max_tokens, temperatures, [clients], repeats)
    settings = with_draft_found(settings)
    with client_errors(), started_server(on_private_ports(settings), verbose) as server, connected_to(server) as stage:
        workload.check(stage.tokenizer, stage.context)
        trial, final = workload.split()
        report = _final(stage, final, _search(stage, trial))
    verdict = judge(report.waves)
    report.setup["verdict"] = verdict.as_json()
    measuring.show(report, json_file)
    lines = list(verdict.sentences())
    if not verdict.ssd_pays and stage.shares_a_device:
        lines.append(_SHARED)
    if stage.server.plans[0].capabilities.fixed_lookahead:
        lines.append(_PADDED)
    measuring.output.print("", *lines, sep="\n")
    heading = f"From `triton-ssd tune`. {describe(report.results().overall()[0].condition)}."
    output.write_text(settings_file(settings, verdict.chosen, [heading, *lines]), encoding="utf-8")
    measuring.output.print(
        f"\nTo serve with {verdict.chosen.name}, run: triton-ssd serve --config {shlex.quote(str(output))}"
    )


def _search(stage: "BenchServer", workload: "Workload") -> list["Label"]:
    from triton_ssd.bench.measure import measure, warm_up
    from triton_ssd.bench.results import speed
    from triton_ssd.bench.tuning import search

    waves = list(workload.waves(stage.tokenizer))

    def race(step: str, labels: Sequence["Label"]) -> dict["Label", float]:
        contenders = stage.contenders(labels)
        with closing(Progress()) as progress:
            warm_up(contenders, waves, progress.show)
            done = list(measure(contenders, waves, workload.repeats, progress.show, reuse_prompts=True))
        speeds = {label: speed(done, each.label) or 0 for label, each in zip(labels, contenders, strict=True)}
        figures = (f"  {tokens:7.1f}  {label.name}" for label, tokens in speeds.items())
        console.print(f"Tokens/s by {step}:", *figures, sep="\n", style="dim")
        return speeds

    target, *draft = stage.server.plans
    modes = [Mode.SD, Mode.SSD] if draft else [Mode.SD]
    return search(modes, stage.server.settings.given(), target.capacity.lookahead, race)


def _final(stage: "BenchServer", workload: "Workload", best: Sequence["Label"]) -> "Report":
    """Measured afresh, because the winner of a search has also had the most luck in it."""
    from triton_ssd.bench.measure import Label, measure, warm_up

    contenders = stage.contenders([Label(Mode.AR.value), *best, Label(Mode.AUTO.value)])
    waves, report = list(workload.waves(stage.tokenizer)), measuring.new_report(stage, workload, contenders)
    with closing(Progress()) as progress:
        warm_up(contenders, waves, progress.show)
        return replace(report, waves=list(measure(contenders, waves, workload.repeats, progress.show)), complete=True)


def _check_outputs(output: Path, force: bool, json_file: Path | None) -> None:
    if output.exists() and not force:
        raise StartupError(f"{output} exists.", "Add --force to replace it, or name another with --output.")
    measuring.check_writable("--output", output)
    measuring.check_writable("--json", json_file)
