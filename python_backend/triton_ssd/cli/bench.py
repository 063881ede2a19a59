"""`triton-ssd bench`."""

from contextlib import AbstractContextManager, ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import ByteSize

from triton_ssd.bench.peers import FLOAT_DTYPES, PEERS, PeerConfig
from triton_ssd.cli import measuring
from triton_ssd.cli.console import Progress, resolved
from triton_ssd.cli.measuring import JsonFile, MaxTokens, NumPrompts, PromptFiles, Repeats, whole_numbers
from triton_ssd.cli.options import Timeline, Verbose, with_flags, with_settings
from triton_ssd.config.settings import SERVE_ONLY, Settings
from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.engines.vllm.installation import check_installation, find_python
from triton_ssd.errors import StartupError

if TYPE_CHECKING:
    from triton_ssd.bench.benchmark import Benchmark
    from triton_ssd.bench.lineup import Lineup
    from triton_ssd.bench.report import Report
    from triton_ssd.bench.server import BenchServer

_ADD_A_MODE = "Add ar, sd or ssd to --modes."
_Text = str | None


def lineup_flags(
    modes: Annotated[
        str,
        typer.Option(
            metavar="LIST",
            help="The contenders: ar, sd, ssd, auto and the peers above. Speedups are over the first. A mode may have "
            "its own settings, as in ssd:lookahead=4:fallback=ngram, and is then left out of sweeps.",
        ),
    ] = "ar,sd,ssd,auto",
    lookaheads: Annotated[
        _Text, typer.Option(metavar="LIST", help="Time sd, ssd and vllm-draft at each, such as 3,5,default.")
    ] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SETTING=A,B",
            help="Time sd and ssd at each value of proposal, confidence, long-match, fast-forward or guesses, or ssd "
            "at each of branches, spread or fallback. Repeat it for every combination. Any other setting needs a run "
            "for each value, which you compare by their speedups over ar.",
        ),
    ] = None,
    peer_dtypes: Annotated[
        _Text,
        typer.Option(
            metavar="LIST",
            help="Time Transformers in each, such as bfloat16,float32. Left out: the server's dtype, or bfloat16 in "
            "place of int8 and int4.",
        ),
    ] = None,
    openai: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=URL",
            help="Also time this running OpenAI-compatible server, such as llama=http://127.0.0.1:8080/v1. Add #MODEL "
            "if it has several. Requests ask it to use no cached prefix and no cut of the distribution. May be "
            "repeated.",
        ),
    ] = None,
    openai_key: Annotated[
        _Text, typer.Option(metavar="KEY", envvar="TRITON_SSD_OPENAI_KEY", help="It is sent to all of those servers.")
    ] = None,
) -> "Lineup":
    from triton_ssd.bench.lineup import Lineup, parse_lineup

    sweeps = list(vary or ())
    if lookaheads is not None:
        sweeps.insert(0, f"lookahead={lookaheads}")
    served, peers = parse_lineup(modes, sweeps, list(PEERS))
    dtypes = list(dict.fromkeys(part.strip() for part in peer_dtypes.lower().split(","))) if peer_dtypes else []
    if not set(dtypes) <= set(FLOAT_DTYPES):
        remedy = f"Use some of {','.join(FLOAT_DTYPES)}."
        raise StartupError(f"--peer-dtypes cannot be {peer_dtypes!r:.80}.", remedy)
    if dtypes and not peers:
        raise StartupError("--peer-dtypes has no peer to apply to.", "Add transformers to --modes.")
    return Lineup(served, PeerConfig(peers, list(map(Dtype, dtypes))), openai or (), openai_key)


def benchmark_flags(
    prompts: PromptFiles = None,
    num_prompts: NumPrompts = 6,
    max_tokens: MaxTokens = 64,
    repeats: Repeats = 2,
    temperatures: Annotated[str, typer.Option(metavar="LIST", help="Measure at each, such as 0,1. 0 is greedy.")] = "0",
    clients: Annotated[
        _Text,
        typer.Option(
            metavar="LIST",
            help="Also measure with this many clients, such as 4,16. They start together, each with its own prompt, "
            "and their speed includes the prefills.",
        ),
    ] = None,
    reuse_prompts: Annotated[
        bool,
        typer.Option(
            "--reuse-prompts",
            help="Prefill each prompt once for all modes. A sweep ends sooner, but times no first token and no peer.",
        ),
    ] = False,
    contexts: Annotated[
        _Text, typer.Option(metavar="LIST", help="Also time a round after prompts of so many tokens, such as 400,4000.")
    ] = None,
    second_turn: Annotated[
        int | None,
        typer.Option(metavar="TOKENS", min=1, help="Also time a chat's turn after so long a first, cached and cold."),
    ] = None,
    json_schema: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Hold every answer to this JSON schema, given without OpenAI's wrapper. The only peers that can be "
            "held to it are gateway and --openai servers.",
        ),
    ] = None,
    tools: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Offer every prompt these tools: a JSON list in OpenAI's format, or a request with one. It allows "
            "no peer.",
        ),
    ] = None,
    simulate: Annotated[
        _Text,
        typer.Option(
            metavar="MS,MS",
            help="Run the real server as if the target verified 8 rows, and the draft took a step of 24, in these "
            "milliseconds, each on a GPU of its own. 6.83,1.79 is an 8B target and a 1B draft on an H100. Context "
            "length and prefill cost nothing more, and there are no peers. The models' answers are kept in "
            "~/.cache/triton-ssd/recordings, up to 512 MiB, which you may delete.",
        ),
    ] = None,
) -> "Benchmark":
    from triton_ssd.bench.benchmark import Benchmark
    from triton_ssd.bench.input_files import read_schema, read_tools
    from triton_ssd.bench.simulation import parse_costs
    from triton_ssd.bench.workload import Workload

    client_counts = sorted({1, *whole_numbers("--clients", clients)})
    workload = Workload(
        measuring.enough_questions(prompts, num_prompts, max(client_counts)),
        num_prompts,
        max_tokens,
        measuring.parse_temperatures("--temperatures", temperatures),
        client_counts,
        repeats,
        read_schema(json_schema) if json_schema else "",
        read_tools(tools) if tools else "",
    )
    costs = None if simulate is None else parse_costs(simulate)
    return Benchmark(workload, reuse_prompts, whole_numbers("--contexts", contexts), second_turn, costs)


@with_settings("mode", *SERVE_ONLY)
@with_flags("benchmark", benchmark_flags)
@with_flags("lineup", lineup_flags)
def bench(
    settings: Settings,
    lineup: "Lineup",
    benchmark: "Benchmark",
    json_file: JsonFile = None,
    plots: Annotated[
        Path | None, typer.Option(metavar="FOLDER", file_okay=False, help="Also draw PNGs, which needs matplotlib.")
    ] = None,
    timeline: Timeline = None,
    verbose: Verbose = False,
) -> None:
    """It starts a private server with the settings of `serve`, and needs an otherwise idle machine.

    The contenders take turns on the same prompts, with nothing cached. The ± of a ratio is its standard error over
    the prompts, so more prompts help more than repeats do. A legend explains each table, and a last sentence says what
    won. After Ctrl-C, it reports the prompts that all had finished. --modes also takes these peers:

    \b
      gateway                this server's OpenAI port, in the mode of --config
      transformers           that library's `generate`, with one client only
      transformers-assisted  the same, assisted by the draft or by lookup
      vllm                   `vllm serve` from --vllm-python, with its defaults
      vllm-draft             the same with 5 tokens from the draft, or from the
                             target's MTP layers, or under `ngram` from lookup
      trtllm                 TensorRT-LLM without speculation

    The last three load one by one after the server has stopped, and have the target's GPUs to themselves. They take
    no turns, so run again before you trust a narrow lead. On their own engine, where ar pays for the whole lookahead,
    they join ar unless you name one. vLLM takes no temperature above 2, and no draft with another vocab_size.

    The exit status is 1 if a peer in --modes fails, or if the modes' texts differ on `native` on a CPU.
    """
    from triton_ssd.bench.conclusions import conclusion, gpu_conclusions
    from triton_ssd.bench.peers.openai import open_endpoints
    from triton_ssd.bench.report import Report
    from triton_ssd.bench.timeline import write_timelines

    check_combination(lineup, benchmark)
    measuring.check_writable("--json", json_file)
    measuring.check_writable("--plots", plots)
    if plots and not find_spec("matplotlib"):
        raise StartupError("--plots needs matplotlib.", "Run: pip install matplotlib")
    if timeline and not lineup.served:
        raise StartupError("--timeline shows the server's own modes.", _ADD_A_MODE)
    measuring.check_timeline(timeline)
    if any(PEERS[name].baseline_of == EngineName.VLLM for name in lineup.peers.names):
        check_installation(find_python(settings.vllm_python))  # now, since those peers load last
    with ExitStack() as showing:
        with (
            open_endpoints(lineup.openai, lineup.openai_key, lineup.peers.names) as endpoints,
            _start_server(settings, lineup, benchmark, verbose) as server,
        ):
            benchmark.check(server)
            report = Report.empty(server, benchmark.workload, lineup.served)
            report.reused_prompts = benchmark.reuse_prompts
            report.setup["openai"] = {each.name: each.model for each in endpoints}
            showing.callback(_show, report, json_file, plots)  # also after Ctrl-C or a peer's failure
            with Progress() as progress:
                benchmark.run(report, server, lineup.peers, endpoints, progress.show)
            if timeline:
                write_timelines(timeline, benchmark.timelines(server, lineup.served))
        failed = _run_alone(report, server, lineup, benchmark)
        report.complete = True
    measuring.output.print("", *gpu_conclusions(report), conclusion(report), sep="\n")
    if failed.intersection(lineup.peers.names) or any(row.label.is_exact for row in report.unequal()):
        raise SystemExit(1)


def check_combination(lineup: "Lineup", benchmark: "Benchmark") -> None:
    if not lineup.served and (max(benchmark.workload.clients) > 1 or benchmark.contexts or benchmark.second_turn):
        raise StartupError("--clients, --contexts and --second-turn time the server.", _ADD_A_MODE)
    if lineup.has_peers and benchmark.reuse_prompts:
        raise StartupError("--reuse-prompts would give the server a start on its peers.", "Leave it out, or them.")
    if benchmark.simulated and (lineup.has_peers or benchmark.contexts or benchmark.second_turn):
        cause = "--simulate replays only the server's decoding of the prompts, with no cost for their prefill."
        raise StartupError(cause, "Leave out the peers, --contexts and --second-turn.")
    if benchmark.workload.schema and (benchmark.simulated or set(lineup.peers.names) - {"gateway"}):
        cause = "--json-schema holds only the server's modes, its gateway and --openai servers to a schema."
        raise StartupError(cause, "Leave out --simulate and the other peers.")
    if benchmark.workload.tools and (benchmark.simulated or lineup.has_peers):
        cause = "--tools offers tools only to the server's own modes."
        raise StartupError(cause, "Leave out --simulate and the peers.")


def _start_server(
    settings: Settings, lineup: "Lineup", benchmark: "Benchmark", verbose: bool
) -> AbstractContextManager["BenchServer"]:
    from triton_ssd.bench.simulation import Installer, simulate
    from triton_ssd.config.plans import placements, plan_models

    # The gateway must answer as the modes do.
    settings = settings.replace(generation_config=False, separate_reasoning=False)
    loads_beside = any(name != "gateway" for name in lineup.peers.beside_server().names)
    if loads_beside and not settings.kv_memory and placements(settings)[0].gpus:  # The KV would fill the GPUs.
        settings = resolved(settings)
        kv_bytes = sum(plan.kv_bytes for plan in plan_models(settings))
        settings = settings.replace(kv_memory=ByteSize(kv_bytes))
    installer = None
    if benchmark.simulated:
        with Progress() as progress:
            installer = Installer(simulate(settings, benchmark.workload, benchmark.simulated, progress.show))
    return measuring.private_server(settings, verbose, installer)


def _run_alone(report: "Report", server: "BenchServer", lineup: "Lineup", benchmark: "Benchmark") -> set[str]:
    """Gives the names of the peers that failed. The server has stopped, since a large target does not fit twice."""
    if benchmark.allows_any_peer:
        lineup = lineup.with_baselines(server.plans[0].engine)
    failed = set()
    with Progress() as progress:
        for config in lineup.alone():
            (name,) = config.names
            if name in report.setup["openai"]:  # The user's own server of that name takes its place.
                continue
            if not benchmark.run_alone(report, server, config, progress.show):
                failed.add(name)
    if not report.waves:
        raise StartupError("\n".join(f"{name}: {cause}" for name, cause in report.failed_peers.items()))
    return failed


def _show(report: "Report", json_file: Path | None, plots: Path | None) -> None:
    if not report.waves:
        return
    measuring.show(report, json_file)
    if plots:
        from triton_ssd.bench.plots import write_plots

        plots.mkdir(exist_ok=True)
        write_plots(report, plots)
