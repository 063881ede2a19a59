"""A benchmark's results, as tables and as JSON."""

import os
import platform
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rich.table import Column, Table

from triton_ssd.bench.concurrency import Throughput
from triton_ssd.bench.long_prompts import RoundTime, SecondTurn
from triton_ssd.bench.measure import Contender, Row, Run, hit_rate, ratio, total
from triton_ssd.engines.native.cpu import instruction_sets

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Result(Row):
    dtype: str
    decode_tokens_per_second: float | None
    first_token_seconds: float
    output_tokens: int
    cached_tokens: int  # of the prompts. Anything but 0 flatters the time to the first token.
    acceptance_rate: float | None
    hit_rate: float | None
    bubble_ratio: float | None
    equal_outputs: int  # how many answers equal the first contender's, token for token


@dataclass(frozen=True)
class Report:
    results: list[Result]
    concurrency: list[Throughput]
    contexts: list[RoundTime]
    second_turn: list[SecondTurn]


def summarize(contender: Contender, runs: Sequence[Run], reference: Sequence[Run]) -> Result:
    stats = [run.stats for run in runs if run.stats]
    bubble_seconds = sum(each.bubble_ratio * each.decode_seconds for each in stats)
    return Result(
        mode=contender.mode,
        lookahead=contender.lookahead,
        dtype=contender.dtype,
        decode_tokens_per_second=ratio(total(runs, "decode_tokens"), total(runs, "decode_seconds")),
        first_token_seconds=statistics.mean(run.first_token_seconds for run in runs),
        output_tokens=sum(len(run.tokens) for run in runs),
        cached_tokens=sum(each.cached_tokens for each in stats),
        acceptance_rate=ratio(total(stats, "accepted"), total(stats, "drafted")),
        hit_rate=hit_rate(runs),
        bubble_ratio=ratio(bubble_seconds, total(stats, "decode_seconds")),
        equal_outputs=sum(run.tokens == other.tokens for run, other in zip(runs, reference, strict=True)),
    )


def as_json(report: Report, setup: dict[str, Any]) -> dict[str, Any]:
    machine = {"cpu": _cpu_name(), "cores": len(os.sched_getaffinity(0)), "instruction_sets": instruction_sets()}
    versions = {package: version(package) for package in ("triton-ssd", "torch", "transformers", "numba")}
    return {"format_version": FORMAT_VERSION, **setup, "machine": machine, "versions": versions, **asdict(report)}


def as_tables(report: Report, prompts: int) -> Iterator[tuple[str, Table]]:
    """Each with a line that says what was timed."""
    yield "One request at a time, with nothing cached. Speeds leave prefill out.", _speeds(report.results, prompts)
    if report.concurrency:
        caption = "Clients that start together, with nothing cached. The total includes prefill."
        yield caption, _throughputs(report.concurrency)
    if report.contexts:
        yield "A round after a long prompt, which was read beforehand.", _round_times(report.contexts)
    if report.second_turn:
        yield (
            "A second chat turn's first token, with the first turn cached and not.",
            _turns(report.second_turn),
        )


def _speeds(results: Sequence[Result], prompts: int) -> Table:
    first = results[0]
    table = _table("dtype", "tokens/s", f"over\n{first.mode}", "first\ntoken", "accept", "hits", "bubble", "same\ntext")
    for result in results:
        table.add_row(
            *_name(result),
            result.dtype,
            figure(result.decode_tokens_per_second, ".1f"),
            _over(result.decode_tokens_per_second, first.decode_tokens_per_second),
            f"{result.first_token_seconds:.2f} s",
            *map(figure, (result.acceptance_rate, result.hit_rate, result.bubble_ratio)),
            f"{result.equal_outputs}/{prompts}",
        )
    return table


def _throughputs(rows: Sequence[Throughput]) -> Table:
    over = "over\n1 client"
    table = _table("clients", "total\ntokens/s", over, "decode\ntokens/s", over, "first\ntoken", "hits", "same\ntext")
    singles = {_name(row): row for row in rows if row.clients == 1}
    for row in rows:
        single = singles[_name(row)]
        table.add_row(
            *_name(row),
            str(row.clients),
            figure(row.total_tokens_per_second, ".1f"),
            _over(row.total_tokens_per_second, single.total_tokens_per_second),
            figure(row.decode_tokens_per_second, ".1f"),
            _over(row.decode_tokens_per_second, single.decode_tokens_per_second),
            f"{row.first_token_seconds:.2f} s",
            figure(row.hit_rate),
            f"{row.equal_outputs}/{row.requests}",
        )
    return table


def _round_times(rows: Sequence[RoundTime]) -> Table:
    table = _table("prompt\ntokens", "rounds", "drafted", "whole\nround", "outside the\npasses")
    for row in rows:
        times = (f"{figure(seconds and seconds * 1000)} ms" for seconds in (row.round_seconds, row.overhead_seconds))
        table.add_row(*_name(row), str(row.prompt_tokens), str(row.rounds), str(row.drafted_tokens), *times)
    return table


def _turns(rows: Sequence[SecondTurn]) -> Table:
    table = _table("prompt\ntokens", "cached\ntokens", "cached", "cold", "sooner", "same\ntext")
    for row in rows:
        table.add_row(
            *_name(row),
            str(row.prompt_tokens),
            str(row.cached_tokens),
            f"{row.first_token_seconds:.2f} s",
            f"{row.cold_first_token_seconds:.2f} s",
            _over(row.cold_first_token_seconds, row.first_token_seconds),
            "yes" if row.equal_output else "no",
        )
    return table


def _table(*headings: str) -> Table:
    columns = (Column(heading, justify="right") for heading in ("K", *headings))
    return Table("mode", *columns, box=None, pad_edge=False)


def _name(row: Row) -> tuple[str, str]:
    return row.mode, figure(row.lookahead, "d")


def _over(value: float | None, baseline: float | None) -> str:
    return figure(value and ratio(value, baseline or 0))


def figure(value: float | None, spec: str = ".2f") -> str:
    return "-" if value is None else format(value, spec)


def _cpu_name() -> str:
    names = (line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    return next(names, platform.machine()).rpartition(": ")[2]
