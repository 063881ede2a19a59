"""`triton-ssd bench`."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import ByteSize

from triton_ssd.cli import measuring
from triton_ssd.cli.bench_flags import benchmark_flags, check_combination, check_installed, check_outputs, lineup_flags
from triton_ssd.cli.console import Progress, client_errors, started_server, with_draft_found, with_engine_found
from triton_ssd.cli.measuring import JsonFile
from triton_ssd.cli.options import Timeline, Verbose, with_flags, with_settings
from triton_ssd.config.settings import SERVE_ONLY, Settings
from triton_ssd.errors import StartupError

if TYPE_CHECKING:
    from triton_ssd.bench.benchmark import Benchmark
    from triton_ssd.bench.lineup import Lineup
    from triton_ssd.bench.report import Report
    from triton_ssd.bench.server import BenchServer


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
    from triton_ssd.bench.timeline import write_timelines

    check_combination(lineup, benchmark)
    check_outputs(lineup, json_file, plots, timeline)
    settings = with_engine_found(settings)
    check_installed(lineup, settings)
    with client_errors(), ExitStack() as showing:
        with (
            open_endpoints(lineup.openai, lineup.openai_key, lineup.peers.names) as endpoints,
            _stage(_for_lineup(settings, lineup), benchmark, verbose) as stage,
        ):
            benchmark.check(stage)
            report = measuring.new_report(stage, benchmark.workload, stage.contenders(lineup.served))
            report.reused_prompts = benchmark.reuse_prompts
            report.setup["openai"] = {each.name: each.model for each in endpoints}
            showing.callback(_show, report, json_file, plots)  # also after Ctrl-C or a peer's failure
            with closing(Progress()) as progress:
                benchmark.run(report, stage, lineup.peers, endpoints, progress.show)
            if timeline:
                write_timelines(timeline, benchmark.timelines(stage, lineup.served))
        _run_alone(report, stage, lineup, benchmark)
        report.complete = True
    measuring.output.print("", *gpu_conclusions(report), conclusion(report), sep="\n")
    lacks_a_named_peer = any(name.split()[0] in lineup.peers.names for name in report.failed_peers)
    if lacks_a_named_peer or any(row.label.is_exact for row in report.unequal()):
        raise SystemExit(1)


def _run_alone(report: "Report", stage: "BenchServer", lineup: "Lineup", benchmark: "Benchmark") -> None:
    """The server has stopped, since a large target does not fit its GPUs twice."""
    if benchmark.allows_any_peer:
        lineup = lineup.with_baselines(stage.server.plans[0].engine)
    with closing(Progress()) as progress:
        for wanted in lineup.alone():
            if wanted.names[0] not in report.setup["openai"]:  # The user's own server of that name takes its place.
                benchmark.run_alone(report, stage, wanted, progress.show)
    if not report.waves:
        raise StartupError("\n".join(f"{name}: {cause}" for name, cause in report.failed_peers.items()))


def _for_lineup(settings: Settings, lineup: "Lineup") -> Settings:
    """Only the OpenAI endpoint would have these defaults. A peer that loads the target beside ours needs room."""
    from triton_ssd.config.plans import plan_draft, plan_target

    changes: dict[str, object] = {"generation_config": False, "separate_reasoning": False}
    shares = bool(set(lineup.peers.beside_server().names) - {"gateway"})
    if shares and not settings.kv_memory and (plan := plan_target(settings)).placement.gpus:
        changes["kv_memory"] = ByteSize(
            sum(each.kv_bytes for each in (plan, plan_draft(with_draft_found(settings))) if each)
        )
    return settings.model_copy(update=changes)


@contextmanager
def _stage(settings: Settings, benchmark: "Benchmark", verbose: bool) -> Iterator["BenchServer"]:
    """The server to measure."""
    from triton_ssd.bench.server import connected_to
    from triton_ssd.bench.simulation import Installer, simulate
    from triton_ssd.serve.ports import on_private_ports

    installer = None
    if benchmark.simulated:
        with closing(Progress()) as progress:
            installer = Installer(simulate(settings, benchmark.workload, benchmark.simulated, progress.show))
    with (
        started_server(on_private_ports(settings), verbose, amend=installer) as server,
        connected_to(server, str(benchmark.simulated or ""), installer.clock if installer else None) as stage,
    ):
        yield stage


def _show(report: "Report", json_file: Path | None, plots: Path | None) -> None:
    if not report.waves:
        return
    measuring.show(report, json_file)
    if plots:
        from triton_ssd.bench.plots import write_plots

        plots.mkdir(exist_ok=True)
        write_plots(report, plots)
