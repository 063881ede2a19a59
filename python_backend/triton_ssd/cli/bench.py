"""`triton-ssd bench`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from triton_ssd.bench.peers import PEERS, Wanted, loaded_peers
from triton_ssd.cli import measuring
from triton_ssd.cli.console import Progress, client_errors, started_server
from triton_ssd.cli.measuring import JsonFile, MaxTokens, NumPrompts, PromptFiles, Repeats, whole_numbers
from triton_ssd.cli.options import Timeline, Verbose, with_flags, with_settings
from triton_ssd.deploy.settings import SERVE_ONLY, Settings
from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.errors import StartupError
from triton_ssd.speculation.messages import Mode

if TYPE_CHECKING:
    from triton_ssd.bench.contenders import Contender, Label
    from triton_ssd.bench.peers.openai import Endpoint
    from triton_ssd.bench.report import Report
    from triton_ssd.bench.stage import Stage
    from triton_ssd.bench.workload import Workload
    from triton_ssd.engines.replay import Costs

_FLOATS = (Dtype.BFLOAT16, Dtype.FLOAT16, Dtype.FLOAT32)
_Text = str | None


@dataclass(frozen=True)
class Lineup:
    served: Sequence["Label"]
    peers: Wanted
    openai: Sequence[str]
    openai_key: str | None

    @property
    def has_peers(self) -> bool:
        return bool(self.peers.names or self.openai)


@dataclass(frozen=True)
class Course:
    """What is measured."""

    workload: "Workload"
    reuse_prompts: bool
    contexts: Sequence[int]
    second_turn: int | None
    simulated: "Costs | None"


def _lineup(
    modes: Annotated[
        str,
        typer.Option(
            help="What to compare: modes, such as `ssd` or `ssd:lookahead=4:branches=8`, "
            f"and peers: {', '.join(PEERS)}."
        ),
    ] = ",".join(sorted(Mode, key=lambda mode: mode == "auto")),
    lookaheads: Annotated[_Text, typer.Option(help="Time `sd` and `ssd` at each, such as 3,5,default.")] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="SETTING=A,B", help="The same for a setting, such as branches=4,8. May be repeated."),
    ] = None,
    peer_dtypes: Annotated[
        _Text, typer.Option(help="Of Transformers, such as bfloat16,float32. Left out: the server's, or bfloat16.")
    ] = None,
    openai: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=URL", help="Also time this running OpenAI-compatible server. May be repeated."),
    ] = None,
    openai_key: Annotated[_Text, typer.Option(envvar="TRITON_SSD_OPENAI_KEY", help="Sent to those servers.")] = None,
) -> Lineup:
    from triton_ssd.bench.lineup import parse_lineup

    sweeps = [*([] if lookaheads is None else [f"lookahead={lookaheads}"]), *(vary or ())]
    served, peers = parse_lineup(modes, sweeps, list(PEERS))
    dtypes = list(dict.fromkeys(part.strip() for part in peer_dtypes.lower().split(","))) if peer_dtypes else []
    if not set(dtypes) <= set(_FLOATS):
        raise StartupError(f"--peer-dtypes cannot be {peer_dtypes!r:.80}.", f"Use some of {','.join(_FLOATS)}.")
    if dtypes and not peers:
        raise StartupError("--peer-dtypes has no peer to apply to.", "Add transformers to --modes.")
    return Lineup(served, Wanted(peers, list(map(Dtype, dtypes))), openai or (), openai_key)


def _course(
    prompts: PromptFiles = None,
    num_prompts: NumPrompts = 6,
    max_tokens: MaxTokens = 64,
    repeats: Repeats = 2,
    temperatures: Annotated[str, typer.Option(help="Measure at each, such as 0,1. 0 is greedy.")] = "0",
    clients: Annotated[_Text, typer.Option(help="Also measure with this many clients at once, such as 4,16.")] = None,
    reuse_prompts: Annotated[
        bool, typer.Option("--reuse-prompts", help="Read each prompt once for all modes: quicker, but no first token.")
    ] = False,
    contexts: Annotated[
        _Text, typer.Option(help="Also time a round after prompts of this many tokens, such as 400,4000.")
    ] = None,
    second_turn: Annotated[
        int | None, typer.Option(min=1, help="Also time a chat's second turn, cached and cold, after this many tokens.")
    ] = None,
    json_schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Hold every answer to the JSON schema in this file.")
    ] = None,
    simulate: Annotated[
        _Text,
        typer.Option(
            metavar="MS,MS", help="Replay the pair as if a verification and a draft step took so long, such as 15,1.6."
        ),
    ] = None,
) -> Course:
    from triton_ssd.bench.simulate import parse_costs
    from triton_ssd.bench.workload import Workload

    crowds = sorted({1, *whole_numbers("--clients", clients)})
    questions = measuring.enough_questions(prompts, num_prompts, crowds[-1])
    heats = measuring.parse_temperatures("--temperatures", temperatures)
    workload = Workload(questions, num_prompts, max_tokens, heats, crowds, repeats, measuring.read_schema(json_schema))
    costs = None if simulate is None else parse_costs(simulate)
    return Course(workload, reuse_prompts, whole_numbers("--contexts", contexts), second_turn, costs)


@with_settings("mode", *SERVE_ONLY)
@with_flags("course", _course)
@with_flags("lineup", _lineup)
def bench(
    settings: Settings,
    lineup: Lineup,
    course: Course,
    json_file: JsonFile = None,
    plots: Annotated[Path | None, typer.Option(file_okay=False, help="Also draw the results into this folder.")] = None,
    timeline: Timeline = None,
    verbose: Verbose = False,
) -> None:
    """Compare the speed of the modes, of their settings and of other servers, on the same prompts."""
    _check_flags(lineup, course, json_file, plots)
    _check_timeline(lineup, timeline)
    lineup = _with_fair_baseline(settings, lineup, course)
    with ExitStack() as stack:
        stack.enter_context(client_errors())
        endpoints = stack.enter_context(_endpoints(lineup))
        stage = stack.enter_context(_stage(settings, course, verbose))
        _check_room(stage, course)
        report = measuring.new_report(stage, course.workload, stage.contenders(lineup.served))
        report.reused_prompts = course.reuse_prompts
        report.setup["openai"] = {each.name: each.model for each in endpoints}
        try:
            _measure(report, stage, lineup, course, endpoints)
        finally:  # also after Ctrl-C or a peer's failure
            if report.waves:
                measuring.show(report, json_file)
                _draw(report, plots)
        _trace(stage, lineup, course, timeline)
    if any(row.label.is_exact for row in report.unequal()):
        raise SystemExit(1)


def _with_fair_baseline(settings: Settings, lineup: Lineup, course: Course) -> Lineup:
    """On TensorRT-LLM, `ar` pays for the loaded lookahead in every round."""
    unfair = settings.target_engine == EngineName.TRTLLM and any(each.mode == Mode.AR for each in lineup.served)
    if not unfair or course.reuse_prompts or course.simulated or course.workload.schema:
        return lineup
    return replace(lineup, peers=replace(lineup.peers, names=list(dict.fromkeys([*lineup.peers.names, "trtllm"]))))


@contextmanager
def _stage(settings: Settings, course: Course, verbose: bool) -> Iterator["Stage"]:
    """The server to measure."""
    from triton_ssd.bench.simulate import install, simulate
    from triton_ssd.bench.stage import staged
    from triton_ssd.deploy.ports import on_private_ports

    amend = None
    if course.simulated:
        with closing(Progress()) as progress:
            amend = partial(install, simulate(settings, course.workload, course.simulated, progress.show))
    with (
        started_server(on_private_ports(settings), verbose, amend=amend) as server,
        staged(server, str(course.simulated or "")) as stage,
    ):
        yield stage


@contextmanager
def _endpoints(lineup: Lineup) -> Iterator[list["Endpoint"]]:
    from triton_ssd.bench.peers.openai import Endpoint

    with ExitStack() as stack:
        endpoints = [stack.enter_context(Endpoint.open(spec, lineup.openai_key)) for spec in lineup.openai]
        names = [*Mode, *PEERS, *(each.name for each in endpoints)]
        if taken := [name for name in names if names.count(name) > 1]:
            raise StartupError(f"The name {taken[0]} is taken.", "Give each --openai a name of its own.")
        yield endpoints


def _measure(report: "Report", stage: "Stage", lineup: Lineup, course: Course, endpoints: Sequence["Endpoint"]) -> None:
    from triton_ssd.bench.long_prompts import measure_rounds, measure_second_turn
    from triton_ssd.bench.measure import measure, warm_up
    from triton_ssd.bench.peers.openai import OpenAiContender

    workload, tokenizer, served = course.workload, stage.tokenizer, stage.contenders(lineup.served)
    waves, remote = list(workload.waves(tokenizer)), [OpenAiContender(each, tokenizer) for each in endpoints]
    with closing(Progress()) as progress, ExitStack() as stack:
        progress.show("getting the contenders ready")
        for peer in remote:
            peer.negotiate(replace(waves[0][0], max_tokens=1))
        contenders: list[Contender] = [*served, *stack.enter_context(loaded_peers(stage, lineup.peers)), *remote]
        warm_up(contenders, waves, progress.show)
        for wave in measure(contenders, waves, workload.repeats, progress.show, course.reuse_prompts):
            report.waves.append(wave)
        if lengths := course.contexts:
            sizes = (lengths, workload.max_tokens, workload.repeats)
            report.contexts = measure_rounds(served, tokenizer, *sizes, progress.show)
        if length := course.second_turn:
            report.second_turn = [measure_second_turn(each, tokenizer, length, progress.show) for each in served]
    report.complete = True


def _draw(report: "Report", folder: Path | None) -> None:
    if folder:
        from triton_ssd.bench.plots import write_plots

        folder.mkdir(exist_ok=True)
        write_plots(report, folder)


def _trace(stage: "Stage", lineup: Lineup, course: Course, file: Path | None) -> None:
    """The first prompt once more in each mode, so that no measured request pays for a timeline."""
    if file:
        from triton_ssd.bench.timeline import write_timelines

        job, timelines = next(course.workload.waves(stage.tokenizer))[0], {}
        for each in stage.contenders(lineup.served):
            stats = stage.client.generate(job.prompt, **each.options(job) | {"return_timeline": True}).stats
            assert stats is not None  # A whole answer has them.
            timelines[each.label.name + f" (simulated: {stage.simulated})" * bool(stage.simulated)] = stats.timeline
        write_timelines(file, timelines)


def _check_timeline(lineup: Lineup, file: Path | None) -> None:
    if file:
        from triton_ssd.bench.timeline import check_timeline_file

        if not lineup.served:
            raise StartupError("--timeline shows the server's own modes.", "Add ar, sd or ssd to --modes.")
        check_timeline_file(file)
        measuring.check_writable("--timeline", file)


def _check_flags(lineup: Lineup, course: Course, json_file: Path | None, plots: Path | None) -> None:
    if not lineup.served and (course.workload.clients[-1] > 1 or course.contexts or course.second_turn):
        raise StartupError("--clients, --contexts and --second-turn time the server.", "Add ar, sd or ssd to --modes.")
    if lineup.has_peers and course.reuse_prompts:
        raise StartupError("--reuse-prompts would give the server a start on its peers.", "Leave it out, or them.")
    if course.simulated and (lineup.has_peers or course.contexts or course.second_turn):
        cause = "--simulate replays only the server's decoding of the prompts, with no cost for reading them."
        raise StartupError(cause, "Leave out the peers, --contexts and --second-turn.")
    if course.workload.schema and (course.simulated or set(lineup.peers.names) - {"gateway"}):
        cause = "--json-schema holds only the server's modes, its gateway and --openai servers to a schema."
        raise StartupError(cause, "Leave out --simulate and the other peers.")
    measuring.check_writable("--json", json_file)
    measuring.check_writable("--plots", plots)
    if plots and not find_spec("matplotlib"):
        raise StartupError("--plots needs matplotlib.", "Run: pip install matplotlib")


def _check_room(stage: "Stage", course: Course) -> None:
    from triton_ssd.bench.long_prompts import TURN_ROOM

    course.workload.check(stage.tokenizer, stage.context)
    for flag, tokens, more in (
        ("--contexts", max(course.contexts, default=0), course.workload.max_tokens),
        ("--second-turn", course.second_turn, TURN_ROOM),
    ):
        if tokens and tokens + more > stage.context:
            cause = f"{flag} {tokens} needs a context of {tokens + more} tokens, and the server has {stage.context}."
            raise StartupError(cause, "Use fewer tokens, or raise --max-context if the target allows it.")
