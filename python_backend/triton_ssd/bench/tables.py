"""A report in words: tables, each under a line that says what was timed, and their legends."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple

from rich.table import Column, Table

from triton_ssd.bench.long_prompts import RoundTime, SecondTurn
from triton_ssd.bench.report import Report
from triton_ssd.bench.results import Comparison, Condition, Percentiles, Result, grouped, ratio

Captioned = tuple[str, Table]
Cells = Iterator[tuple[str, str]]  # of one row: each column's heading, and the row's text in it

_COLUMNS = {
    "tokens/s": "new tokens a second, after the first",
    "total tokens/s": "of all clients together, with their prefills",
    "decode tokens/s": "the same while all of them decode",
    "GPUs": "those that it computes on. A draft's own counts in every mode but ar",
    "per GPU": "divided by the GPUs",
    "repeats": "the slowest and the fastest repeat",
    "over": "how many times as fast, \u00b1 the standard error",
    "tokens a round": "what one pass of the target gives",
    "accept": "the share of drafted tokens that the target accepted",
    "hits": "the share of outcomes that the draft had predicted",
    "bubble": "the share of the time in which the target was idle",
    "same text": "answers that equal those of the first row",
    "p50": "the median, as p90 and p99 are the times that 90% and 99% stay under",
    "outside the passes": "what the server adds to the models' own time",
    "sooner": "how many times sooner the first token comes",
}


def legend(table: Table, explained: set[str]) -> list[str]:
    """Explains the columns that are not yet in `explained`, and adds them to it."""
    lines = []
    for column in table.columns:
        heading = " ".join(str(column.header).split())
        name = max((name for name in _COLUMNS if name in heading), key=len, default=None)
        if name and name not in explained:
            explained.add(name)
            lines.append(f"  {name}: {_COLUMNS[name]}")
    return lines


def as_tables(report: Report) -> Iterator[Captioned]:
    for caption, table in _tables(report):
        yield (f"SIMULATED ({report.simulated}). {caption}" if report.simulated else caption), table


def describe(condition: Condition) -> str:
    sampling = f"Temperature {condition.temperature:g}" if condition.temperature else "Greedy"
    return f"{sampling}, {'one request at a time' if condition.clients == 1 else f'{condition.clients} clients'}"


def figure(value: float | None, spec: str = ".2f") -> str:
    return "-" if value is None else format(value, spec)


def printable(text: str) -> str:
    """A name from a user's file, with nothing that a terminal would act on."""
    return "".join(char if char.isprintable() else " " for char in text[:40])


def _tables(report: Report) -> Iterator[Captioned]:
    results = report.results()
    overall, tasks, comparisons = results.overall(), results.by_task(), list(results.comparisons())
    cold = report.times_prefill
    cache = "with nothing cached" if cold else "with each prompt's prefill done beforehand"
    singles = {(row.label, row.condition.temperature): row for row in overall if row.condition.clients == 1}
    for condition, rows in grouped(overall, lambda row: row.condition).items():
        if condition.clients == 1:
            caption = f"{describe(condition)}, {cache}. Speeds leave prefill out."
            yield caption, _table(_one_client(row, rows) for row in rows)
            if own_tasks := [row for row in tasks if row.condition.temperature == condition.temperature]:
                yield "Tokens/s by task.", _table(map(_tasks, grouped(own_tasks, lambda row: row.label).values()))
        else:
            caption = f"{describe(condition)} that start together, {cache}. The total counts from the start."
            yield caption, _table(_load(row, rows, singles.get((row.label, condition.temperature))) for row in rows)
        caption = "Milliseconds of waiting. Tokens that come together are 0 apart."
        yield caption, _table(_waits(row, cold) for row in rows)
        if own := [each for each in comparisons if each.condition == condition]:
            caption = "The fastest of each mode, ± the standard error over prompts."
            yield caption, _table(_comparison(each, own, cold) for each in own)
    if report.contexts:
        yield "A round after a long prompt, whose prefill was done beforehand.", _table(map(_round, report.contexts))
    if report.second_turn:
        caption = "A second chat turn's first token, with the first turn cached and not."
        yield caption, _table(map(_second_turn, report.second_turn))


def _table(rows: Iterable[Cells]) -> Table:
    cells = [list(row) for row in rows]
    columns = (Column(heading, justify="right" if heading else "left") for heading, _ in cells[0])
    table = Table(*columns, box=None, pad_edge=False)
    for row in cells:
        table.add_row(*(text for _, text in row))
    return table


def _one_client(row: Result, rows: Sequence[Result]) -> Cells:
    yield "", row.label.name
    yield "dtype", row.label.dtype or "-"
    yield from _speed("tokens/s", row, rows)
    yield "tokens\na round", figure(row.tokens_per_round)
    yield "accept", figure(row.acceptance_rate)
    yield "hits", figure(row.hit_rate)
    yield "bubble", figure(row.bubble_ratio)
    yield "same\ntext", _same(row)


def _load(row: Result, rows: Sequence[Result], single: Result | None) -> Cells:
    """`single` is the same contender with one client, which `tune` does not measure."""
    total = ratio(row.total_tokens_per_second, single.total_tokens_per_second) if single else None
    decode = ratio(row.decode_tokens_per_second, single.decode_tokens_per_second) if single else None
    yield "", row.label.name
    yield from _speed("total\ntokens/s", row, rows)
    yield "over\n1 client", figure(total)
    yield "decode\ntokens/s", figure(row.decode_tokens_per_second, ".1f")
    yield "over\n1 client", figure(decode)
    yield "hits", figure(row.hit_rate)
    yield "same\ntext", _same(row)


def _speed(heading: str, row: Result, rows: Sequence[Result]) -> Cells:
    yield heading, figure(row.speed, ".1f")
    if any(each.label.gpus for each in rows):
        yield "GPUs", figure(row.label.gpus, "d")
        yield "per GPU", figure(row.tokens_per_second_per_gpu, ".1f")
    yield "repeats", f"{min(row.repeats):.1f}-{max(row.repeats):.1f}" if len(row.repeats) > 1 else "-"
    yield f"over\n{rows[0].label.name}", str(row.speedup or "-")


def _same(row: Result) -> str:
    return "-" if row.equal_outputs is None else f"{row.equal_outputs}/{row.requests}"


def _tasks(rows: Sequence[Result]) -> Cells:
    """The rows are one contender's."""
    yield "", rows[0].label.name
    for row in rows:
        yield printable(row.condition.task or ""), figure(row.speed, ".1f")


def _waits(row: Result, cold: bool) -> Cells:
    yield "", row.label.name
    if cold:
        yield "first token\nmean", figure(row.first_token_seconds * 1000, ".0f")
        yield from _percentiles("", row.first_token_percentiles, ".0f")
    yield from _percentiles("between tokens", row.inter_token_percentiles, ".1f")


def _percentiles(title: str, seconds: Percentiles | None, spec: str) -> Cells:
    texts = [figure(each * 1000, spec) for each in astuple(seconds)] if seconds else ["-"] * 3
    return zip((f"{title}\np50", "\np90", "\np99"), texts, strict=True)


def _comparison(row: Comparison, rows: Sequence[Comparison], cold: bool) -> Cells:
    yield "", row.label.name
    yield "over", row.over
    yield "speed", str(row.speedup or "-")
    if any(each.speedup_per_gpu for each in rows):
        yield "per GPU", str(row.speedup_per_gpu or "-")
    if cold:
        yield "first token\nsooner", figure(row.first_token_speedup)


def _round(row: RoundTime) -> Cells:
    yield "", row.label.name
    yield "prompt\ntokens", str(row.prompt_tokens)
    yield "rounds", str(row.rounds)
    yield "drafted", str(row.drafted_tokens)
    for heading, seconds in (("whole\nround", row.round_seconds), ("outside the\npasses", row.overhead_seconds)):
        yield heading, "- ms" if seconds is None else f"{seconds * 1000:.2f} ms"


def _second_turn(row: SecondTurn) -> Cells:
    yield "", row.label.name
    yield "prompt\ntokens", str(row.prompt_tokens)
    yield "cached\ntokens", str(row.cached_tokens)
    yield "cached", f"{row.first_token_seconds:.2f} s"
    yield "cold", f"{row.cold_first_token_seconds:.2f} s"
    yield "sooner", figure(ratio(row.cold_first_token_seconds, row.first_token_seconds))
    yield "same\ntext", "yes" if row.equal_output else "no"
