"""Model Analyzer's figures with the names that it leaves out: the values behind each configuration."""

from rich.table import Column, Table

from triton_ssd.bench.profiling.analyzer import Measurement
from triton_ssd.bench.profiling.measure import Profile

_FIGURES = ("tokens/s", "mean ms", "p99 ms")


def load_table(profile: Profile, max_tokens: int) -> Table:
    table = _table("clients", *_FIGURES)
    for each in profile.loads:
        table.add_row(str(each.clients), *_figures(each, max_tokens))
    return table


def sweep_table(profile: Profile, max_tokens: int) -> Table:
    table = _table("lookahead", "branches", *_FIGURES)
    table.add_column("in the report")
    for variant, each in profile.sweep:
        table.add_row(str(variant.lookahead), str(variant.branches or "-"), *_figures(each, max_tokens), each.name)
    return table


def _figures(each: Measurement, max_tokens: int) -> tuple[str, ...]:
    """Each client always has one request out, so Little's law gives the rate.

    perf_analyzer's own counts the requests that end within whole seconds, which is coarse if one takes several.
    """
    rate = each.clients * max_tokens / each.mean_seconds
    return f"{rate:.1f}", f"{each.mean_seconds * 1000:.0f}", f"{each.p99_seconds * 1000:.0f}"


def _table(*headings: str) -> Table:
    return Table(*(Column(heading, justify="right") for heading in headings), box=None, pad_edge=False)
