"""`triton-ssd tune`."""

import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from triton_ssd.cli import measuring
from triton_ssd.cli.console import Progress, console, resolved
from triton_ssd.cli.measuring import JsonFile, MaxTokens, NumPrompts, PromptFiles, Repeats
from triton_ssd.cli.options import Verbose, with_settings
from triton_ssd.config.settings import SERVE_ONLY, Settings
from triton_ssd.errors import StartupError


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
    from triton_ssd.bench import tuning
    from triton_ssd.bench.tables import describe
    from triton_ssd.bench.workload import Workload

    if output.exists() and not force:
        raise StartupError(f"{output} exists.", "Add --force to replace it, or name another with --output.")
    measuring.check_writable("--output", output)
    measuring.check_writable("--json", json_file)
    questions = measuring.enough_questions(prompts, num_prompts, clients)
    temperatures = [measuring.one_temperature(temperature)]
    workload = Workload(questions, len(questions), max_tokens, temperatures, [clients], repeats)
    settings = resolved(settings)
    with measuring.private_server(settings, verbose) as server, Progress() as progress:
        report = tuning.tune(server, workload, progress.show, partial(console.print, style="dim"))
    verdict = tuning.judge(report.waves)
    report.setup["verdict"] = verdict.as_json()
    measuring.show(report, json_file)
    lines = [*verdict.sentences(), *verdict.caveats(server)]
    measuring.output.print("", *lines, sep="\n")
    heading = f"From `triton-ssd tune`. {describe(report.results().overall()[0].condition)}."
    output.write_text(tuning.settings_file(settings, verdict.chosen, [heading, *lines]), encoding="utf-8")
    command = f"triton-ssd serve --config {shlex.quote(str(output))}"
    measuring.output.print(f"\nTo serve with {verdict.chosen.name}, run: {command}")
