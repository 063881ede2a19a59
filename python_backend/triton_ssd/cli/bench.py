"""`triton-ssd bench`."""

import json
import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from triton_ssd.bench.prompts import load_prompts
from triton_ssd.cli.console import Progress, client_errors, console, started_server
from triton_ssd.cli.options import ADDRESSES, Verbose, with_settings
from triton_ssd.deploy.settings import Settings
from triton_ssd.errors import StartupError
from triton_ssd.speculation.messages import Mode

if TYPE_CHECKING:
    from triton_ssd.bench.measure import Contender
    from triton_ssd.deploy.server import Server
    from triton_ssd_client import Client

_TRANSFORMERS = "transformers"
_MODES = (*Mode, _TRANSFORMERS)
_ANSWER_SECONDS = 3600


@with_settings("mode", *ADDRESSES)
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
    json_file: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Also write the results here.")
    ] = None,
    verbose: Verbose = False,
) -> None:
    """Compare the decode speed of the modes and of Transformers: greedy, one request at a time."""
    from triton_ssd.bench.measure import measure
    from triton_ssd.bench.report import as_json, as_table, summarize
    from triton_ssd.deploy.ports import on_private_ports
    from triton_ssd.text.tokenizer import Tokenizer
    from triton_ssd_client import Client, Prompt

    chosen, texts = _parse_modes(modes), load_prompts(prompts or [], num_prompts)
    ks = [Settings.parse({"lookahead": k}).lookahead for k in (lookaheads or str(settings.lookahead)).split(",")]
    if json_file and not os.access(json_file if json_file.exists() else json_file.parent, os.W_OK):
        raise StartupError(f"Cannot write {json_file}.", "Give --json a file in a folder that you can write to.")
    with (
        client_errors(),
        started_server(on_private_ports(settings), verbose) as server,
        Client(server.url(), timeout=_ANSWER_SECONDS) as client,
        closing(Progress()) as progress,
    ):
        tokenizer = Tokenizer(server.plans[0].checkpoint)
        contenders = _server_contenders(server, client, chosen, ks)
        if _TRANSFORMERS in chosen:
            from triton_ssd.bench.peers import transformers_contenders

            progress.show("loading the models in Transformers")
            contenders += transformers_contenders(server.plans, tokenizer)
        inputs: list[Prompt] = [
            [{"role": "user", "content": text}] if tokenizer.has_chat_template else text for text in texts
        ]
        runs = measure(contenders, inputs, max_tokens, progress.show)
    results = [summarize(contender, own, runs[0]) for contender, own in zip(contenders, runs, strict=True)]
    console.print(f"{len(texts)} prompts of up to {max_tokens} new tokens. Speeds leave prefill out.", style="dim")
    Console(width=max(console.width, 100)).print(as_table(results, len(texts)))
    if json_file:
        setup = {"models": list(map(str, server.plans)), "branches": settings.branches}
        setup |= {"prompts": len(texts), "max_tokens": max_tokens}
        json_file.write_text(json.dumps(as_json(results, setup), indent=2) + "\n")


def _parse_modes(text: str) -> list[str]:
    modes = list(dict.fromkeys(mode.strip().lower() for mode in text.split(",")))
    if unknown := [mode for mode in modes if mode not in _MODES]:
        raise StartupError(f"--modes cannot hold {unknown[0]!r}.", f"Use some of {','.join(_MODES)}.")
    return modes


def _server_contenders(
    server: "Server", client: "Client", modes: list[str], lookaheads: list[int]
) -> list["Contender"]:
    from triton_ssd.bench.measure import ServerContender

    dtype = "+".join(dict.fromkeys(plan.dtype for plan in server.plans))  # the target's, and the draft's if it differs
    return [
        ServerContender(client, mode, lookahead, dtype)
        for mode in modes
        if mode != _TRANSFORMERS
        for lookahead in ([None] if mode == Mode.AR else lookaheads)
    ]
