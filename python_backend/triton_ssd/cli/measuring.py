"""What `bench` and `tune` have in common: flags, their checks, the server, and how a report is shown."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from triton_ssd.bench.input_files import PROMPT_FIELDS, Question
from triton_ssd.bench.prompts import load_questions
from triton_ssd.cli.console import console, started_server
from triton_ssd.config.settings import Settings
from triton_ssd.errors import StartupError

if TYPE_CHECKING:
    from triton_ssd.bench.report import Report
    from triton_ssd.bench.server import BenchServer
    from triton_ssd.bench.simulation import Installer

_MAX_CLIENTS = 1024  # Each is a thread.
_MAX_TEMPERATURE = 100
_ALONE = (
    "After the server had stopped, each of these had the GPUs to itself, and ran all its repeats in a row: {}.\n"
    "They took no turns with the others. If the machine's speed changed meanwhile, the ratios have that and the ± not."
)

PromptFiles = Annotated[
    list[Path] | None,
    typer.Option(
        "--prompts",
        metavar="FILE",
        help="Prompts in place of the 16 built-in ones, in UTF-8 and perhaps gzipped: text with one on each line, JSON "
        "lines, or a JSON list, also under a key such as `prompts` or `data`. A record is a string, a list of chat "
        f"messages, or an object with the first of these fields: {', '.join(PROMPT_FIELDS)}. So HumanEval, GSM8K, "
        "MT-Bench, ShareGPT and Alpaca work as they are. A chat is sent up to the user's last message. May be "
        "repeated. Prompts are taken in turn from each file, and within a file from each `category`.",
    ),
]
NumPrompts = Annotated[int, typer.Option(metavar="N", min=1, help="How many prompts to use, or one for each client.")]
MaxTokens = Annotated[int, typer.Option(metavar="N", min=2, max=2**31 - 1, help="The most tokens in an answer.")]
Repeats = Annotated[int, typer.Option(metavar="N", min=1, max=1000, help="How often to go through the prompts.")]
JsonFile = Annotated[
    Path | None,
    typer.Option(
        "--json",
        metavar="FILE",
        dir_okay=False,
        help="Also write the setup, all figures and each request's times. triton_ssd/bench/report.py lists the keys.",
    ),
]

# Wider than any table, since rich would cut figures short to fit a terminal.
output = Console(width=1000, markup=False, emoji=False, highlight=False)


def whole_numbers(flag: str, text: str | None) -> list[int]:
    parts = [] if text is None else text.split(",")
    if not all(re.fullmatch(r"\s*[1-9][0-9]{0,8}\s*", part) for part in parts):
        raise StartupError(f"{flag} cannot be {text!r:.80}.", "Use whole numbers from 1, with commas between them.")
    return sorted(set(map(int, parts)))


def parse_temperatures(flag: str, text: str) -> list[float]:
    with suppress(ValueError):
        values = {float(part) for part in text.split(",")}
        if all(0 <= value <= _MAX_TEMPERATURE for value in values):
            return sorted(values)
    raise StartupError(f"{flag} cannot be {text!r:.80}.", f"Use 0..{_MAX_TEMPERATURE}, written as 0.7 is.")


def one_temperature(text: str) -> float:
    if "," in text:  # a list, or a decimal comma
        raise StartupError(f"--temperature cannot be {text!r:.80}.", "Give one number, such as 0.7.")
    return parse_temperatures("--temperature", text)[0]


def enough_questions(files: list[Path] | None, count: int, clients: int) -> list[Question]:
    if clients > _MAX_CLIENTS:
        raise StartupError(f"--clients cannot be {clients}.", f"Use 1..{_MAX_CLIENTS}.")
    questions = load_questions(files or [], max(count, clients))
    if len(questions) < clients:
        remedy = "Give more with --prompts, or use fewer clients."
        raise StartupError(f"{clients} clients need a prompt each, and there are {len(questions)}.", remedy)
    return questions


def check_writable(flag: str, file: Path | None) -> None:
    """Refuses the file now, and not after minutes of measuring."""
    if file and not (file.parent.is_dir() and os.access(file if file.exists() else file.parent, os.W_OK)):
        raise StartupError(f"Cannot write {file}.", f"Give {flag} a place in a folder that you can write to.")


def check_timeline(file: Path | None) -> None:
    if file and file.suffix.lower() not in (".json", ".svg", ".png"):
        remedy = "End it in .json for Perfetto, or in .svg or .png for a picture."
        raise StartupError(f"--timeline cannot be {file}.", remedy)
    if file and file.suffix.lower() != ".json" and not find_spec("matplotlib"):
        raise StartupError("A picture of a timeline needs matplotlib.", "Run: pip install matplotlib")
    check_writable("--timeline", file)


@contextmanager
def private_server(settings: Settings, verbose: bool, installer: "Installer | None" = None) -> Iterator["BenchServer"]:
    """Starts the server to measure. With an installer, its engines are simulated."""
    from triton_ssd.bench.server import BenchServer
    from triton_ssd.serve.ports import on_private_ports
    from triton_ssd.serve.triton.server import ANSWER_SECONDS
    from triton_ssd_client import Client

    with (
        started_server(on_private_ports(settings), verbose, amend=installer) as triton,
        Client(triton.url(), timeout=ANSWER_SECONDS) as client,
    ):
        if installer:
            yield BenchServer(triton, client, str(installer.simulation.costs), installer.clock)
        else:
            yield BenchServer(triton, client)


def show(report: "Report", json_file: Path | None) -> None:
    from triton_ssd.bench.report import as_json
    from triton_ssd.bench.tables import as_tables, legend

    size = "Prompts: {prompts}. New tokens: up to {max_tokens}. Repeats: {repeats}."
    output.print(size.format(**report.setup), style="dim")
    if report.simulated:
        paused = f"The clock stood still for {report.paused_share:.0%} of the run, for the real draft."
        output.print(paused, style="dim")
    if report.ran_alone:
        output.print(_ALONE.format(", ".join(label.name for label in report.ran_alone)), style="dim")
    explained: set[str] = set()
    for caption, table in as_tables(report):
        output.print(f"\n{caption}", style="dim")
        output.print(table)
        for line in legend(table, explained):
            output.print(line, style="dim")
    for warning in report.warnings():
        console.print(f"warning: {warning}", style="yellow")
    if json_file:
        json_file.write_text(json.dumps(as_json(report), indent=2) + "\n")
