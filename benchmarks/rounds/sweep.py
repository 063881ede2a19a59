"""How much a tuned constant of `speculation/` matters: the real scheduler and draft, on a modelled clock.

    python -m benchmarks.rounds.sweep gsm8k.jsonl humaneval.jsonl mtbench.jsonl --set selection._FURTHER_NODES=0.2,1.0

Each cell has the decode tokens a second of one request, and the tokens of a round. Every run gives the same figures,
but any change moves them by a percent or two. The clock charges the passes and the calls, and no work on the host.
The target's texts and the draft's answers are cached as for `bench --simulate`, so a case soon takes only seconds.
"""

import argparse
import random
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from tests.support.clocked import Clocked, replayed
from triton_ssd.bench.input_files import from_user
from triton_ssd.bench.measure import Job
from triton_ssd.bench.prompts import load_prompts
from triton_ssd.bench.simulation import record
from triton_ssd.config.drafts import with_draft
from triton_ssd.config.preparation import fetch_models
from triton_ssd.config.settings import Settings
from triton_ssd.engines.replay.answers import load_answers
from triton_ssd.engines.replay.recording import Costs, Simulation
from triton_ssd.speculation.config import Mode, ProposalShape

CALL_SECONDS = 0.0007
TOKENS = 96


class Cpu(NamedTuple):
    """The rows and the milliseconds of the default pair's passes in int8, on two cores."""

    verification: tuple
    step: tuple

    def verifying(self, rows):
        return float(np.interp(rows, *self.verification)) / 1000

    def drafting(self, rows):
        return float(np.interp(rows, *self.step)) / 1000


class Case(NamedTuple):
    costs: object
    controls: dict
    temperature: float = 0.0
    clients: int = 1
    crowding: float = 1.0


class Noisy:
    """Times that scatter by 10%, of which one in a hundred is a stall. They are what can mislead `auto`."""

    def __init__(self, costs):
        self._costs, self._random = costs, random.Random(0)

    def verifying(self, rows):
        return self._costs.verifying(rows) * self._noise()

    def drafting(self, rows):
        return self._costs.drafting(rows) * self._noise()

    def _noise(self):
        return self._random.lognormvariate(0, 0.1) * (3 if self._random.random() < 0.01 else 1)


H100 = Costs(0.00683, 0.00179)
ZEN_3 = Cpu(((1, 6, 16, 256), (59, 64, 150, 2300)), ((1, 4, 8, 64), (5.5, 6.2, 8.5, 50)))
ZEN_5 = Cpu(((1, 16, 24, 64), (45, 50, 67, 179)), ((1, 8, 16, 32, 64), (4.4, 5.3, 7.4, 13.9, 24.7)))
CASES = {
    "ssd": Case(H100, {"mode": Mode.SSD}),
    "sampled": Case(H100, {"mode": Mode.SSD}, temperature=1.0),
    "chain": Case(H100, {"mode": Mode.SSD, "proposal": ProposalShape.CHAIN}),
    "clients": Case(H100, {"mode": Mode.SSD}, clients=8),
    "sd": Case(H100, {"mode": Mode.SD}),
    "zen3": Case(ZEN_3, {"mode": Mode.SD}),
    "zen5": Case(ZEN_5, {"mode": Mode.SD}),
    "auto": Case(H100, {"mode": Mode.AUTO}),
    "auto-zen3": Case(ZEN_3, {"mode": Mode.AUTO}, crowding=1.8),
    "auto-4": Case(ZEN_3, {"mode": Mode.AUTO}, clients=4, crowding=1.8),
    "auto-16": Case(ZEN_3, {"mode": Mode.AUTO}, clients=16, crowding=1.8),
}


def measure(case, recordings, answers):
    recordings = [each for each in recordings if each.sampling.temperature == case.temperature]
    engines = replayed(Simulation(tuple(recordings), case.costs), answers)
    costs = Noisy(case.costs) if case.controls["mode"] == Mode.AUTO else case.costs
    clocked = Clocked(*engines, costs, case.crowding, call_seconds=CALL_SECONDS, **case.controls)
    clocked.play(recordings[-max(2, case.clients) :], case.clients)  # The server learns its costs.
    stats = clocked.play(recordings, case.clients)
    tokens = sum(len(each.text) - 1 for each in recordings)
    seconds, rounds = sum(each.decode_seconds for each in stats), sum(each.rounds - 1 for each in stats)
    return f"{tokens / seconds:.1f}, {tokens / rounds:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", type=Path)
    parser.add_argument("--num-prompts", type=int, default=15)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--set", action="append", default=[], metavar="MODULE.NAME=VALUE,VALUE")
    options = parser.parse_args()

    settings = with_draft(Settings.parse({"max_context": 2048}), lambda *_: None)
    chats = [from_user(prompt) for prompt in load_prompts(options.prompts, options.num_prompts)]
    jobs = [Job(list(chat), TOKENS, seed=seed) for seed, chat in enumerate(chats)]
    temperatures = {CASES[name].temperature for name in options.cases}
    recordings = record(
        settings, [replace(job, temperature=each) for each in temperatures for job in jobs], TOKENS, print
    )
    answers = load_answers(fetch_models(settings, lambda *_: None)[1])

    def report(label):
        print("|", " | ".join([label, *(measure(CASES[name], recordings, answers) for name in options.cases)]), "|")

    print("| |", " | ".join(options.cases), "|\n" + "| --- " * (1 + len(options.cases)) + "|")
    report("As it is")
    for name, values in (each.split("=") for each in options.set):
        for value in values.split(","):
            with patch(f"triton_ssd.speculation.{name}", float(value) if "." in value else int(value)):
                report(f"{name} = {value}")


if __name__ == "__main__":
    main()
