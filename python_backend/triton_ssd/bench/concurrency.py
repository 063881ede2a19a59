"""Throughput by the number of clients. They come in waves: all start together, each with a prompt of its own."""

import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import repeat

from triton_ssd.bench.measure import Contender, Progress, Row, Run, hit_rate, ratio
from triton_ssd_client import Prompt

Wave = dict[int, Run]  # by the prompt's index


@dataclass(frozen=True)
class Throughput(Row):
    clients: int
    requests: int
    total_tokens_per_second: float | None  # from a wave's start to its last token, so with prefill
    decode_tokens_per_second: float | None  # while every client has its first token and none its last
    first_token_seconds: float
    hit_rate: float | None
    equal_outputs: int  # how many answers equal those that a single client got in that mode


def measure_concurrency(
    contenders: Sequence[Contender],
    alone: Sequence[Sequence[Run]],
    prompts: Sequence[Prompt],
    crowds: Sequence[int],
    max_tokens: int,
    progress: Progress,
) -> list[Throughput]:
    """`alone` has each contender's runs of the prompts, one at a time. They give the row for one client."""
    rows = []
    for contender, own in zip(contenders, alone, strict=False):
        rows.append(throughput(contender, [{index: run} for index, run in enumerate(own)], own))
        for clients in (clients for clients in crowds if clients > 1):
            progress(f"{clients} clients: {contender.mode}")
            waves = [_wave(contender, prompts, first, clients, max_tokens) for first in range(0, len(prompts), clients)]
            rows.append(throughput(contender, waves, own))
    return rows


def throughput(contender: Contender, waves: Sequence[Wave], alone: Sequence[Run]) -> Throughput:
    runs = [run for wave in waves for run in wave.values()]
    decoded, decode_seconds = zip(*map(_while_all_decode, waves), strict=True)
    return Throughput(
        mode=contender.mode,
        lookahead=contender.lookahead,
        clients=len(waves[0]),
        requests=len(runs),
        total_tokens_per_second=ratio(sum(len(run.tokens) for run in runs), sum(map(_seconds, waves))),
        decode_tokens_per_second=ratio(sum(decoded), sum(decode_seconds)),
        first_token_seconds=statistics.mean(run.first_token_seconds for run in runs),
        hit_rate=hit_rate(runs),
        equal_outputs=sum(run.tokens == alone[index].tokens for wave in waves for index, run in wave.items()),
    )


def _wave(contender: Contender, prompts: Sequence[Prompt], first: int, clients: int, max_tokens: int) -> Wave:
    indices = [index % len(prompts) for index in range(first, first + clients)]  # The last wave is full too.
    threads = ThreadPoolExecutor(clients)
    try:
        runs = threads.map(contender.run, [prompts[index] for index in indices], repeat(max_tokens))
        return dict(zip(indices, runs, strict=True))
    finally:
        threads.shutdown(wait=False)  # Ctrl-C waits for no answer.


def _seconds(wave: Wave) -> float:
    return max(run.arrivals[-1] for run in wave.values()) - min(run.started for run in wave.values())


def _while_all_decode(wave: Wave) -> tuple[int, float]:
    """Tokens and seconds."""
    arrivals = [run.arrivals for run in wave.values()]
    start, end = max(times[0] for times in arrivals), min(times[-1] for times in arrivals)
    return sum(start < time <= end for times in arrivals for time in times), max(0, end - start)
