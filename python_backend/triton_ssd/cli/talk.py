"""`triton-ssd generate` and `triton-ssd chat`."""

import codecs
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from triton_ssd.cli.console import console
from triton_ssd.cli.measuring import check_timeline
from triton_ssd.cli.options import Timeline, Verbose, with_flags, with_settings
from triton_ssd.cli.request_flags import REQUEST_FLAGS, request_options
from triton_ssd.config.settings import Settings

if TYPE_CHECKING:
    from triton_ssd_client import Client, Completion, Logprob, Message, Options, Prompt

Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        help="A server's Triton port: grpc://HOST:8001 or http://HOST:8000. Left out: the server on this machine's "
        "ports if it has the settings that you give, or else a temporary one.",
    ),
]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")]

_NOT_FOR_ONE_USER = ("drain_delay", "drain_timeout", "on_draft_failure", "metrics_port", "openai_port")


@with_settings(*_NOT_FOR_ONE_USER)
@with_flags("options", request_options, REQUEST_FLAGS)
def generate(
    settings: Settings,
    options: "Options",
    prompt: Annotated[str, typer.Argument(help="What to ask, or - to read it from standard input.")],
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    echo: Annotated[bool, typer.Option("--echo", help="Print the prompt before the answer.")] = False,
    timeline: Timeline = None,
    system: System = None,
    url: Url = None,
    verbose: Verbose = False,
) -> None:
    """The answer goes to standard output. A thought, the logprobs and the figures go to standard error."""
    from triton_ssd.bench.timeline import write_timelines
    from triton_ssd.cli.connect import connected
    from triton_ssd_client import InvalidRequestError

    text = "".join(_piped_lines()) if prompt == "-" else prompt
    if not text:
        raise typer.BadParameter("the prompt is empty")
    if raw and system:
        raise typer.BadParameter("--raw text has no system message")
    options = {**_with_speculation(options, settings), "exclude_input_in_output": False if echo else None}
    check_timeline(timeline)
    if timeline:
        options["return_timeline"] = True
    with connected(settings, url, verbose) as client:
        try:
            chat: list[Message] = [*_opening(system), {"role": "user", "content": text}]
            answer = _answer(client, text if raw else chat, options) if raw or echo else _reply(client, chat, options)
        except InvalidRequestError as error:
            if system or error.field != "chat_template":
                raise
            answer = _answer(client, text, options)  # A base model can only continue text.
    if timeline and answer.stats:
        write_timelines(timeline, {options["mode"] or "request": answer.stats.timeline})


@with_settings(*_NOT_FOR_ONE_USER)
@with_flags("options", request_options, REQUEST_FLAGS)
def chat(
    settings: Settings,
    options: "Options",
    system: System = None,
    url: Url = None,
    verbose: Verbose = False,
) -> None:
    """Each line that you type or pipe in is a turn. /clear starts over, and /exit or Ctrl-D leaves."""
    from triton_ssd.cli.connect import connected
    from triton_ssd_client import InvalidRequestError

    options = _with_speculation(options, settings)
    with connected(settings, url, verbose) as client:
        console.print("/clear starts over. /exit or Ctrl-D leaves.", style="dim")
        history = _opening(system)
        for line in filter(None, map(str.strip, _typed_lines() if sys.stdin.isatty() else _piped_lines())):
            if line == "/exit":
                return
            if line == "/clear":
                history = _opening(system)
                continue
            asked: list[Message] = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, _as_message(_reply(client, asked, options))]
            except InvalidRequestError as error:  # such as a full context, which /clear mends
                if error.field not in (None, "messages"):  # No other line would fare better.
                    raise
                console.print(f"error: {error}", style="red")


def _with_speculation(options: "Options", settings: Settings) -> "Options":
    """The mode and the lookahead go into the request, so that they hold on a running server too."""
    given = settings.given()
    return {**options, "mode": given.get("mode"), "num_draft_tokens": given.get("lookahead")}


def _opening(system: str | None) -> list["Message"]:
    return [{"role": "system", "content": system}] if system else []


def _piped_lines() -> Iterator[str]:
    try:
        yield from (line.replace("\r\n", "\n") for line in codecs.iterdecode(sys.stdin.buffer, "utf-8-sig"))
    except UnicodeDecodeError as error:
        raise typer.BadParameter(f"standard input is not UTF-8: {error}") from error


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing and a history)
    with suppress(EOFError):
        while True:
            yield input("> ")


def _reply(client: "Client", messages: list["Message"], options: "Options") -> "Completion":
    """An answer with its thought apart. A model repository that an earlier release exported gives only the text."""
    from triton_ssd_client import ClientError, Text

    try:
        return _answer(client, messages, {**options, "allow_reasoning": True, "return_parts": True})
    except ClientError as error:  # Triton's own refusal, which has no kind within a gRPC stream
        if "'return_parts'" not in str(error):
            raise
    answer = _answer(client, messages, options)
    return replace(answer, parts=(Text("content", answer.text),))


def _as_message(answer: "Completion") -> "Message":
    message: Message = {"role": "assistant", "content": answer.content}
    if answer.thought:
        message["reasoning_content"] = answer.thought
    return message


def _answer(client: "Client", prompt: "Prompt", options: "Options") -> "Completion":
    from triton_ssd_client import Completion

    pieces = []
    printer = _Printer()
    with closing(client.stream(prompt, **options)) as stream:  # so that Ctrl-C or a closed pipe cancels the request
        for piece in stream:
            printer.thought(piece.thought)
            printer.content(piece.content if options.get("return_parts") else piece.text)
            pieces.append(piece)
    printer.content("\n")
    answer = Completion.join(pieces)
    for entry in answer.logprobs:
        console.print(_logprob_line(entry))
    console.print(_figures(answer), style="cyan")
    return answer


class _Printer:
    """A thought goes to stderr, so that stdout holds only the answer."""

    def __init__(self) -> None:
        self._in_thought = False

    def thought(self, text: str) -> None:
        if text:
            self._in_thought = True
            console.print(text, style="dim", end="")

    def content(self, text: str) -> None:
        if text and self._in_thought:
            self._in_thought = False
            console.print("\n")
        print(text, end="", flush=True)


def _logprob_line(entry: "Logprob") -> str:
    alternatives = ", ".join(f"{each.token!r} {each.logprob:.3f}" for each in entry.top_logprobs)
    return f"{entry.id:>7} {entry.token!r:<20} {entry.logprob:8.3f}  {alternatives}".rstrip()


def _figures(answer: "Completion") -> str:
    """The hit rate comes with its counts, since `auto` may have run only a few rounds in `ssd`."""
    from triton_ssd.bench.tables import figure

    stats, count = answer.stats, len(answer.token_ids)
    assert stats is not None  # The last piece has them.
    speed = (count - 1) / stats.decode_seconds if stats.decode_seconds else None
    cut = " (cut at the token limit)" if answer.finish_reason == "length" else ""
    thought = f", {stats.reasoning_tokens} of them thought" if stats.reasoning_tokens else ""
    lookups = f" ({stats.cache_hits} of {stats.cache_hits + stats.cache_misses})" if stats.hit_rate is not None else ""
    choice = f"\nauto chose {stats.choice}" if stats.choice else ""
    return (
        f"{count} tokens{cut}{thought}, {figure(speed, '.1f')} tokens/s, "
        f"acceptance rate {figure(stats.acceptance_rate)}, "
        f"cache hit rate {figure(stats.hit_rate)}{lookups}, bubble ratio {figure(stats.bubble_ratio)}{choice}"
    )
