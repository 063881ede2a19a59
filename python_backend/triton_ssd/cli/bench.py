"""`triton-ssd bench`."""

from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import ByteSize

from triton_ssd.cli import measuring
from triton_ssd.cli.bench_flags import benchmark_flags, check_combination, check_installed, check_outputs, lineup_flags
from triton_ssd.cli.console import Progress, client_errors, resolved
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
    from triton_ssd.bench.report import Report
    from triton_ssd.bench.timeline import write_timelines

    check_combination(lineup, benchmark)
    check_outputs(lineup, json_file, plots, timeline)
    check_installed(lineup, settings)
    with client_errors(), ExitStack() as showing:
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
