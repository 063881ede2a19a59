"""A benchmark's results, as a table and as JSON."""

import os
import platform
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rich.table import Table

from triton_ssd.bench.measure import Contender, Run
from triton_ssd.engines.native.cpu import instruction_sets

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Result:
    """Rates pool all prompts: total over total, not a mean of ratios. None means that nothing was counted."""

    mode: str
    lookahead: int | None
    dtype: str
    decode_tokens_per_second: float | None
    first_token_seconds: float
    output_tokens: int
    acceptance_rate: float | None
    hit_rate: float | None
    bubble_ratio: float | None
    equal_outputs: int  # how many answers equal the first contender's, token for token


def summarize(contender: Contender, runs: Sequence[Run], reference: Sequence[Run]) -> Result:
    stats = [run.stats for run in runs if run.stats]

    def total(name: str, records: Sequence[object] = stats) -> float:
        return float(sum(getattr(record, name) for record in records))

    bubble_seconds = sum(each.bubble_ratio * each.decode_seconds for each in stats)
    return Result(
        mode=contender.mode,
        lookahead=contender.lookahead,
        dtype=contender.dtype,
        decode_tokens_per_second=_ratio(total("decode_tokens", runs), total("decode_seconds", runs)),
        first_token_seconds=statistics.mean(run.first_token_seconds for run in runs),
        output_tokens=sum(len(run.tokens) for run in runs),
        acceptance_rate=_ratio(total("accepted"), total("drafted")),
        hit_rate=_ratio(total("cache_hits"), total("cache_hits") + total("cache_misses")),
        bubble_ratio=_ratio(bubble_seconds, total("decode_seconds")),
        equal_outputs=sum(run.tokens == other.tokens for run, other in zip(runs, reference, strict=True)),
    )


def as_json(results: Sequence[Result], setup: dict[str, Any]) -> dict[str, Any]:
    machine = {"cpu": _cpu_name(), "cores": len(os.sched_getaffinity(0)), "instruction_sets": instruction_sets()}
    versions = {package: version(package) for package in ("triton-ssd", "torch", "transformers", "numba")}
    rows = [asdict(result) for result in results]
    return {"format_version": FORMAT_VERSION, **setup, "machine": machine, "versions": versions, "results": rows}


def as_table(results: Sequence[Result], prompts: int) -> Table:
    first = results[0]
    table = Table("mode", "K", "dtype", box=None, pad_edge=False)
    for heading in ("tokens/s", f"over\n{first.mode}", "first\ntoken", "accept", "hits", "bubble", "same\ntext"):
        table.add_column(heading, justify="right")
    for result in results:
        speed = result.decode_tokens_per_second
        table.add_row(
            result.mode,
            figure(result.lookahead, "d"),
            result.dtype,
            figure(speed, ".1f"),
            figure(speed and _ratio(speed, first.decode_tokens_per_second or 0)),
            f"{result.first_token_seconds:.2f} s",
            *map(figure, (result.acceptance_rate, result.hit_rate, result.bubble_ratio)),
            f"{result.equal_outputs}/{prompts}",
        )
    return table


def figure(value: float | None, spec: str = ".2f") -> str:
    return "-" if value is None else format(value, spec)


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _cpu_name() -> str:
    names = (line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    return next(names, platform.machine()).rpartition(": ")[2]
