"""What lookup alone gains on recorded dialogues: tokens a round with `--draft ngram`.

    python -m benchmarks.rounds.dialogues gpt-4o-airline.json

The file is one of `historical_trajectories/` in github.com/sierra-research/tau-bench. Each turn of the assistant is a
request, which the scheduler sees once, and the recorded answer is the target's picks. The clock is modelled, so every
run gives the same figures. Lookup's constants are fitted to trial 1, so measure on trial 0, which has the same tasks.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.support.markov import counting
from tests.support.simulation import Simulation
from triton_ssd.engines.workers import TargetWorker
from triton_ssd.pipeline.config import SchedulerConfig
from triton_ssd.pipeline.telemetry.recorder import Recorder
from triton_ssd.sampling.acceptance import accept
from triton_ssd.speculation.messages import KvUsage, Outcome
from triton_ssd.speculation.paths import count_nodes

# Rows, and the milliseconds of a pass: Llama-3.1-8B on an H100, and SmolLM2-1.7B in int8 on two cores.
PASSES = {
    "H100": ((1, 8, 32, 512), (6.56, 6.83, 7.15, 27.01)),
    "Zen 5": ((1, 8, 16, 24, 64, 512), (47, 47, 50, 67, 179, 1432)),
    "Zen 3": ((1, 6, 512), (59, 59, 4512)),
}
CALL_MILLISECONDS = 1
END = "<|im_end|>"


def turns(path, trial, tokenizer):
    """The prompt and the answer of each turn of the assistant, in ChatML with Hermes' calls."""

    def encode(text):
        return tuple(tokenizer.encode(text, add_special_tokens=False).ids)

    for dialogue in json.loads(path.read_bytes()):
        prompt = ()
        for message in dialogue["traj"] if dialogue["trial"] == trial else ():
            prompt += encode(f"<|im_start|>{message['role']}\n")
            content = encode(written(message) + END)
            if message["role"] == "assistant":
                yield prompt, content
            prompt += content + encode("\n")


def written(message):
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [json.dumps({"name": each["name"], "arguments": json.loads(each["arguments"])}) for each in functions]
    return "\n".join(filter(None, [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]))


class Reciter:
    """A target for one sequence at a time, whose picks are `upcoming`."""

    pass_seconds = 0.0
    upcoming = ()

    def __init__(self, verifies_trees):
        self.verifies_trees = verifies_trees

    def usage(self):
        return KvUsage(2**20, 0)

    def open(self, sequence, tokens, sampling, max_length):
        pass

    def close(self, sequence):
        pass

    def verify(self, proposals, draws=None):
        return {sequence: self._outcome(proposal) for sequence, proposal in proposals.items()}

    def _outcome(self, proposal):
        tokens = accept(proposal, lambda path: self.upcoming[len(path)] if len(path) < len(self.upcoming) else None)
        self.upcoming = self.upcoming[len(tokens) :]
        return Outcome(tokens)


def measure(recorded, passes, verifies_trees):
    """Tokens a round, rows a round, and tokens a second. A prefill and its token do not count."""
    ends = frozenset(answer[-1] for _, answer in recorded)
    options = {"mode": "auto", "lookahead": None, "max_context": 2**16, "end_tokens": ends, "observer": Recorder()}
    options["lookup_memory"] = SchedulerConfig.lookup_memory  # The tests' pipeline keeps no answers by default.
    simulation, target, rows = Simulation(counting(), None, **options), Reciter(verifies_trees), []

    def seconds(role, call):
        rows.extend(1 + count_nodes(proposal) for proposal in call.proposals)
        return (CALL_MILLISECONDS + float(np.interp(rows[-1] if call.proposals else 0, *passes))) / 1000

    simulation.target, simulation.seconds, stats = TargetWorker(target), seconds, []
    for prompt, answer in recorded:
        target.upcoming = answer
        result = simulation.generate(prompt, 4096)
        assert result.tokens == answer
        stats.append(result.stats)
        simulation.calls["target"].clear()
    tokens, rounds = sum(len(answer) - 1 for _, answer in recorded), sum(each.rounds - 1 for each in stats)
    return tokens / rounds, (sum(rows) - len(stats)) / rounds, tokens / sum(each.decode_seconds for each in stats)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--trial", type=int, default=0, help="Each trial has every task once.")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="One that knows ChatML.")
    parser.add_argument("--times", choices=PASSES, nargs="+", default=list(PASSES))
    parser.add_argument("--chain", action="store_true", help="The target verifies no trees.")
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_file(hf_hub_download(arguments.tokenizer, "tokenizer.json"))
    recorded = list(turns(arguments.file, arguments.trial, tokenizer))
    print(f"{len(recorded)} answers with {sum(len(answer) for _, answer in recorded)} tokens")
    for name in arguments.times:
        tokens, rows, speed = measure(recorded, PASSES[name], not arguments.chain)
        print(f"{name}: {tokens:.3f} tokens a round, {rows:.1f} rows a round, {speed:.1f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
