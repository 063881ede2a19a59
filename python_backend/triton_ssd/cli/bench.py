"""`triton-ssd bench`."""

import json
import os
import re
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from triton_ssd.bench.prompts import as_prompt, load_prompts
from triton_ssd.cli.console import Progress, client_errors, console, started_server
from triton_ssd.cli.options import Verbose, with_settings
from triton_ssd.deploy.settings import SERVE_ONLY, Settings
from triton_ssd.errors import StartupError
from triton_ssd.speculation.messages import Mode

if TYPE_CHECKING:
    from triton_ssd.bench.measure import Contender, ServerContender
    from triton_ssd.bench.report import Report
    from triton_ssd.deploy.server import Server
    from triton_ssd_client import Client

_TRANSFORMERS = "transformers"
_MODES = (*Mode, _TRANSFORMERS)
_ANSWER_SECONDS = 3600
_MAX_CLIENTS = 1024  # Each is a thread.


@with_settings("mode", *SERVE_ONLY)
def bench(
    settings: Settings,
    modes: Annotated[str, typer.Option(help="What to compare. `transformers` is timed plain and assisted.")] = ",".join(
        _MODES
    ),
    lookaheads: Annotated[str | None, typer.Option(help="Time `sd` and `ssd` at each, such as 3,5,7.")] = None,
    prompts: Annotated[
        list[Path] | None, typer.Option(help='JSON lines with a "prompt" field. Repeat it to mix files.')
    ] = None,
    num_prompts: Annotated[int, typer.Option(min=1, help="The most prompts to use.")] = 6,
    max_tokens: Annotated[int, typer.Option(min=2, max=2**31 - 1, help="The most tokens in an answer.")] = 64,
    clients: Annotated[
        str | None, typer.Option(help="Also measure the throughput with this many clients at once, such as 4,8.")
    ] = None,
    contexts: Annotated[
        str | None, typer.Option(help="Also time a round after prompts of this many tokens, such as 400,4000.")
    ] = None,
    second_turn: Annotated[
        int | None,
        typer.Option(min=1, help="Also time a chat's second turn, cached and cold, after this many tokens."),
    ] = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Also write the results here.")
    ] = None,
    verbose: Verbose = False,
) -> None:
    """Compare the speed of the modes and of Transformers, with greedy requests."""
    from triton_ssd.bench.concurrency import measure_concurrency
    from triton_ssd.bench.long_prompts import measure_rounds, measure_second_turn
    from triton_ssd.bench.measure import measure
    from triton_ssd.bench.report import Report, as_json, summarize
    from triton_ssd.deploy.ports import on_private_ports
    from triton_ssd.text.tokenizer import Tokenizer
    from triton_ssd_client import Client

    chosen, crowds, lengths = _parse_modes(modes), _numbers("--clients", clients), _numbers("--contexts", contexts)
    ks = [Settings.parse({"lookahead": k}).lookahead for k in (lookaheads or str(settings.lookahead)).split(",")]
    texts = _texts(prompts or [], num_prompts, max(crowds, default=1))
    if chosen == [_TRANSFORMERS] and (crowds or lengths or second_turn):
        raise StartupError("--clients, --contexts and --second-turn time the server.", "Add ar, sd or ssd to --modes.")
    if json_file and not os.access(json_file if json_file.exists() else json_file.parent, os.W_OK):
        raise StartupError(f"Cannot write {json_file}.", "Give --json a file in a folder that you can write to.")
    with (
        client_errors(),
        started_server(on_private_ports(settings), verbose) as server,
        Client(server.url(), timeout=_ANSWER_SECONDS) as client,
        closing(Progress()) as progress,
    ):
        _check_room(server, max(lengths, default=0), second_turn, max_tokens)
        tokenizer = Tokenizer(server.plans[0].checkpoint)
        served = _server_contenders(server, client, chosen, ks)
        contenders: list[Contender] = [*served]
        if _TRANSFORMERS in chosen:
            from triton_ssd.bench.peers import transformers_contenders

            progress.show("loading the models in Transformers")
            contenders += transformers_contenders(server.plans, tokenizer)
        inputs = [as_prompt([text], tokenizer) for text in texts]
        runs = measure(contenders, inputs, max_tokens, progress.show)
        report = Report(
            [summarize(contender, own, runs[0]) for contender, own in zip(contenders, runs, strict=True)],
            measure_concurrency(served, runs, inputs, crowds, max_tokens, progress.show) if crowds else [],
            measure_rounds(served, tokenizer, lengths, max_tokens, progress.show) if lengths else [],
            measure_second_turn(served, tokenizer, second_turn, progress.show) if second_turn else [],
        )
    _show(report, len(texts), max_tokens)
    if json_file:
        setup = {"models": list(map(str, server.plans)), "branches": settings.branches}
        setup |= {"prompts": len(texts), "max_tokens": max_tokens}
        json_file.write_text(json.dumps(as_json(report, setup), indent=2) + "\n")


def _show(report: "Report", prompts: int, max_tokens: int) -> None:
    from triton_ssd.bench.report import as_tables

    console.print(f"{prompts} prompts of up to {max_tokens} new tokens.", style="dim")
    output = Console(width=max(console.width, 100), highlight=False)
    for caption, table in as_tables(report, prompts):
        output.print(f"\n{caption}", style="dim")
        output.print(table)


def _numbers(flag: str, text: str | None) -> list[int]:
    parts = [] if text is None else text.split(",")
    if not all(re.fullmatch(r"\s*[1-9][0-9]{0,8}\s*", part) for part in parts):
        raise StartupError(f"{flag} cannot be {text!r:.80}.", "Use whole numbers from 1, with commas between them.")
    return sorted(set(map(int, parts)))


def _texts(files: list[Path], count: int, clients: int) -> list[str]:
    if clients > _MAX_CLIENTS:
        raise StartupError(f"--clients cannot be {clients}.", f"Use 1..{_MAX_CLIENTS}.")
    texts = load_prompts(files, max(count, clients))
    if len(texts) < clients:
        remedy = "Give more with --prompts, or use fewer clients."
        raise StartupError(f"{clients} clients need a prompt each, and there are {len(texts)}.", remedy)
    return texts


def _check_room(server: "Server", length: int, second_turn: int | None, max_tokens: int) -> None:
    """Now, not after minutes of measuring."""
    from triton_ssd.bench.long_prompts import TURN_ROOM

    context = server.plans[0].max_context
    for flag, tokens, more in (("--contexts", length, max_tokens), ("--second-turn", second_turn, TURN_ROOM)):
        if tokens and tokens + more > context:
            cause = f"{flag} {tokens} needs a context of {tokens + more} tokens, and the server has {context}."
            raise StartupError(cause, "Use fewer tokens, or raise --max-context if the target allows it.")


def _parse_modes(text: str) -> list[str]:
    modes = list(dict.fromkeys(mode.strip().lower() for mode in text.split(",")))
    if unknown := [mode for mode in modes if mode not in _MODES]:
        raise StartupError(f"--modes cannot hold {unknown[0]!r}.", f"Use some of {','.join(_MODES)}.")
    return modes


def _server_contenders(
    server: "Server", client: "Client", modes: list[str], lookaheads: list[int]
) -> list["ServerContender"]:
    from triton_ssd.bench.measure import ServerContender

    dtype = "+".join(dict.fromkeys(plan.dtype for plan in server.plans))  # the target's, and the draft's if it differs
    return [
        ServerContender(client, mode, lookahead, dtype)
        for mode in modes
        if mode != _TRANSFORMERS
        for lookahead in ([None] if mode == Mode.AR else lookaheads)
    ]
