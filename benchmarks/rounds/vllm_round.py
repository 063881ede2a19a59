"""Our own work in a round of the vllm engine, around and inside a step of the real vLLM, on the CPU.

    python -m benchmarks.rounds.vllm_round

It needs `scripts/setup vllm`. The model is tiny, and in every round 3 of each sequence's 7 proposed tokens are
accepted. Our functions are stamped in every process, by one clock.

The report leaves from inside vLLM's step, so our work can overlap the step's end. Rounds of two kinds therefore take
turns. One starts after the step has ended, so that our stages can be added up. The other starts as soon as the last
one's tokens have come, and shows the gap between two steps. That is a lower bound, since the end of a step is slow in
Triton's interpreter and hides most of our part. A server also spends the time that `gap.py` measures.

The hooks' times are the host's: the sampler's kernels are left out, and other tensors are small and on the CPU.
"""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median, quantiles

import numpy as np

from benchmarks.rounds import stamps
from tests.support.models import oracle_greedy, write_model
from tests.support.pipeline import plan
from tests.support.vllm.engine import on_vllm
from triton_ssd.engines.interface import Prefilling
from triton_ssd.engines.loading import load_target
from triton_ssd.engines.planning.capacity import Capacity
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.paths import leaves

LOOKAHEAD, ACCEPTED = 7, 3
WARM_UP_ROUNDS = 4


def text_length(rounds):
    """With rounds to spare: a sequence decodes while others prefill, and a last round saves the stamps."""
    return (WARM_UP_ROUNDS + 2 * rounds + 16) * (ACCEPTED + 1) + LOOKAHEAD


def run_rounds(target, ends, prompt, text, sequences, rounds):
    """When each `verify` started and ended. The even ones have waited for the step before."""
    names, times = [str(number) for number in range(sequences)], []
    for name in names:
        target.open(name, prompt, Sampling(), len(prompt) + len(text))
    lengths, start = dict.fromkeys(names, 0), 0.0
    while True:
        proposals = {name: leaves([proposal(text, length)]) for name, length in lengths.items()}
        if len(times) % 2 == 0 and all(lengths.values()):
            next(line for line in ends if float(line) > start)
        start = time.perf_counter()
        outcomes = target.verify(proposals)
        end = time.perf_counter()
        if all(lengths.values()):
            assert all(outcome.accepted == ACCEPTED for outcome in outcomes.values())
            times.append(stamps.Span("verify", start, end))
        for name, outcome in outcomes.items():
            lengths[name] += 0 if isinstance(outcome, Prefilling) else outcome.accepted + 1
        if len(times) > WARM_UP_ROUNDS + 2 * rounds:
            break
    for name in names:
        target.close(name)
    return times[WARM_UP_ROUNDS:-1]


def proposal(text, length):
    right = text[length : length + ACCEPTED]
    return (*right, *[text[length + ACCEPTED] ^ 1] * (LOOKAHEAD - ACCEPTED)) if length else ()


def first_after(spans, moment):
    """The first span of each name that starts after the moment."""
    return {span.name: span for span in reversed(spans) if span.start > moment}


def stages(verify, spans):
    """The seconds of each stage of a round that has waited, and the gap between its step and the next."""
    own = first_after(spans, verify.start)
    ours, step, report = own["our step"], own["vLLM's step"], own["report"]
    outside = {
        "  `verify` makes its message, which reaches the child": ours.start - verify.start,
        "  The child hands vLLM the proposals": step.start - ours.start,
        "  The report reaches `verify`, which makes the outcomes": verify.end - report.start,
        "  The child ends its step": ours.end - step.end,
    }
    gap = first_after(spans, step.end)["vLLM's step"].start - step.end
    others = report.seconds + own["kernels"].seconds + own["broadcast"].seconds
    return {
        "Our work outside vLLM's step": sum(outside.values()),
        **outside,
        "The gap between two steps, if the next call comes at once": gap,
        "Inside the step: the hook before the pass": own["begin"].seconds,
        "Inside the step: the sampling hook, without kernels or broadcast": own["sample"].seconds - others,
        "Inside the step: the broadcast of the picks": own["broadcast"].seconds,
        "vLLM's step, in Triton's interpreter": step.seconds,
    }


def first_ranks_spans(folder):
    """The spans of the child and of the first worker, which alone sends reports."""
    wanted = (spans for spans in stamps.saved(folder) if {"our step", "report"} & {span.name for span in spans})
    return sorted((span for own in wanted for span in own), key=lambda span: span.start)


def measure(folder, ranks, sequences, rounds, prompt_tokens):
    """For each number of sequences, the stages of each round."""
    context = prompt_tokens + text_length(rounds)
    model = write_model(folder / "model", "llama", 0, head_dim=32, max_position_embeddings=context)
    prompt = tuple(np.random.default_rng(0).integers(0, 256, prompt_tokens).tolist())
    text = oracle_greedy(model, prompt, text_length(rounds))
    (saved := folder / "stamps").mkdir()
    os.environ[stamps.VARIABLE] = str(saved)
    os.mkfifo(saved / stamps.ENDS)
    capacity = Capacity(context=context, sequences=max(sequences), kv_tokens=2 * context * max(sequences))
    on_gpus = on_vllm(plan(model, capacity=capacity), tuple(range(ranks)))
    with os.fdopen(os.open(saved / stamps.ENDS, os.O_RDWR)) as ends:  # Opening it only to read would wait for vLLM.
        target = load_target(replace(on_gpus, capacity=replace(on_gpus.capacity, lookahead=LOOKAHEAD)))
        try:
            timed = {count: run_rounds(target, ends, prompt, text, count, rounds) for count in sequences}
        finally:
            target.shutdown()
    spans = first_ranks_spans(saved)
    return {count: [stages(verify, spans) for verify in own[::2]] for count, own in timed.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2], help="the sizes of tensor parallelism")
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=30, help="of each kind")
    parser.add_argument("--prompt-tokens", type=int, default=1000)
    options = parser.parse_args()
    columns = {}
    for ranks in options.ranks:
        with tempfile.TemporaryDirectory() as folder:
            found = measure(Path(folder), ranks, options.sequences, options.rounds, options.prompt_tokens)
        columns |= {f"TP {ranks}, {count} seq": rounds for count, rounds in found.items()}
    print(f"{'Milliseconds: the median (and the 90th percentile)':66}", *(f"{name:>16}" for name in columns))
    for stage in next(iter(columns.values()))[0]:
        times = ([1000 * each[stage] for each in rounds] for rounds in columns.values())
        cells = (f"{median(own):.3f} ({quantiles(own, n=10, method='inclusive')[-1]:.2f})" for own in times)
        print(f"{stage:66}", *(f"{cell:>16}" for cell in cells))


if __name__ == "__main__":
    main()
