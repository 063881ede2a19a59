"""Model Analyzer's figures with the names that it leaves out: the values behind each configuration."""

from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from triton_ssd.bench.profiling.analyzer import Measurement, reports
from triton_ssd.bench.profiling.measure import Profile
from triton_ssd.bench.profiling.plan import ProfilePlan
from triton_ssd.bench.profiling.studies import LOAD, SWEEP

_FIGURES = ("tokens/s", "mean ms", "p99 ms")


def show(console: Console, profile: Profile, plan: ProfilePlan, max_tokens: int, folder: Path) -> None:
    loads = _table("clients", *_FIGURES)
    for each in profile.loads:
        loads.add_row(str(each.clients), *_figures(each, max_tokens))
    sweep = _table("lookahead", "branches", *_FIGURES)
    sweep.add_column("in the report")
    for variant, each in profile.sweep:
        sweep.add_row(str(variant.lookahead), str(variant.branches or "-"), *_figures(each, max_tokens), each.name)
    winner, _ = profile.sweep[0]

    method = f"Every answer has {max_tokens} tokens, and times run to the last. Prompts repeat, so none is cold."
    console.print(f"{method}\n\nThe ensemble, with {plan.served.flags}.", style="dim")
    console.print(loads)
    console.print(f"\nThe orchestrator, in {plan.served.mode} mode. Clients: {plan.clients[0]}.", style="dim")
    console.print(sweep)
    console.print("\nModel Analyzer's reports:", *reports(folder / LOAD), *reports(folder / SWEEP), sep="\n  ")
    console.print(f"\nTo serve the winner, add to the same settings: {winner.flags}")


def _figures(each: Measurement, max_tokens: int) -> tuple[str, ...]:
    """Each client always has one request out, so Little's law gives the rate.

    perf_analyzer's own counts the requests that end within whole seconds, which is coarse if one takes several.
    """
    rate = each.clients * max_tokens / each.mean_seconds
    return f"{rate:.1f}", f"{each.mean_seconds * 1000:.0f}", f"{each.p99_seconds * 1000:.0f}"


def _table(*headings: str) -> Table:
    return Table(*(Column(heading, justify="right") for heading in headings), box=None, pad_edge=False)
