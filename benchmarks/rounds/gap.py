"""Where the time between two passes goes. Starts and stops its own servers on loopback.

    python -m benchmarks.rounds.gap                                # this installation
    python -m benchmarks.rounds.gap --beside OTHER/.venv/bin/python  # and another, such as a release, in turns

The target only sleeps, and every request is streamed in `ar`. As in `bench`, clients and front door share a process.
Both models note when a round passes certain points, by one clock. A stage's figure is its median over all gaps.
The stages in the target and in Triton are the price of a BLS call, whatever the orchestrator does. Two passes are about
ten thread wake-ups apart, so measure on an idle host. In `ssd`, searching and selecting come on top.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

import psutil

from triton_ssd.config.settings import Settings
from triton_ssd.serve.ports import on_private_ports
from triton_ssd.serve.service import running_server
from triton_ssd_client import Client

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer
SAVE_SECONDS = 0.5  # By then the models have saved their stamps.
STAGES = {  # by the stamp that ends each
    "pass ends": None,
    "execute ends": "The target makes its reply",
    "BLS ends": "Triton carries the reply",
    "round starts": "The orchestrator takes it in",
    "sending starts": "It plans and selects",
    "BLS starts": "It makes the call",
    "execute starts": "Triton carries the call",
    "pass starts": "The target reads it",
}


def install(repository, scratch, seconds):
    source = Path(__file__).with_name("gap_models.py").read_text()
    for name in ("target", "orchestrator"):
        model = f"class TritonPythonModel({name.title()}):\n    scratch, seconds = {scratch!r}, {seconds}\n"
        (repository / name / "1" / "model.py").write_text(f"{source}\n\n{model}")


def cpu_seconds():
    return sum(sum(each.cpu_times()[:2]) for each in (psutil.Process(), *psutil.Process().children(recursive=True)))


def serve_turns(options):
    """One side. Each line of input names a number of clients, and is answered with when they ran and the CPU used."""
    settings = on_private_ports(Settings(target=MODEL, draft="ngram", mode="ar"))
    with (
        running_server(settings, amend=lambda folder: install(folder, options.side, options.pass_ms / 1000)) as server,
        Client(server.url()) as client,
    ):

        def stream(number):
            return list(client.stream(f"Story {number}", max_tokens=options.rounds, ignore_eos=True))

        stream(0)
        print(flush=True)
        for clients in map(int, sys.stdin):
            used, start = cpu_seconds(), time.monotonic()
            with ThreadPoolExecutor(clients) as threads:
                list(threads.map(stream, range(clients)))
            print(json.dumps([start, time.monotonic(), cpu_seconds() - used]), flush=True)


class Side:
    def __init__(self, python, stack):
        self.python, self._turns = python, defaultdict(list)
        self._scratch = stack.enter_context(tempfile.TemporaryDirectory())
        command = [python, __file__, *sys.argv[1:], "--side", self._scratch]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = stack.enter_context(subprocess.Popen(command, **pipes))

    def wait_until_ready(self):
        if not self._process.stdout.readline():
            sys.exit(f"The server of {self.python} did not start.")

    def take_turn(self, clients):
        print(clients, file=self._process.stdin, flush=True)
        self._turns[clients].append(json.loads(self._process.stdout.readline()))

    def figures(self, clients, options):
        """Each stage's median and the totals, in milliseconds."""
        lines = (line.split(",") for line in Path(self._scratch, "stamps").read_text().splitlines())
        stamps, turns = sorted((float(moment), name) for moment, name in lines), self._turns[clients]
        gaps = [gap for start, end, _ in turns for gap in gaps_of(each for each in stamps if start < each[0] < end)]
        totals = [sum(gap) for gap in gaps]
        seconds = dict(zip(list(STAGES.values())[1:], map(median, zip(*gaps, strict=True)), strict=True))
        seconds |= {"The whole gap, median": median(totals), "The whole gap, mean": fmean(totals)}
        seconds["CPU time of a round, clients included"] = fmean(used for *_, used in turns) / options.rounds
        return {name: 1000 * each for name, each in seconds.items()}


def gaps_of(stamps):
    """For each gap between two passes, the seconds of its stages."""
    moments = {}
    for moment, name in stamps:
        if name == "pass ends":
            moments = {}
        moments.setdefault(name, moment)
        if name == "pass starts" and moments.keys() >= STAGES.keys():
            yield [moments[after] - moments[before] for before, after in pairwise(STAGES)]


def compare(options):
    with ExitStack() as stack:
        sides = [Side(python, stack) for python in (*options.beside, sys.executable)]
        for side in sides:
            side.wait_until_ready()
        for turn in range(options.turns):
            for clients in options.clients:
                for side in sides if turn % 2 else reversed(sides):
                    side.take_turn(clients)
        time.sleep(SAVE_SECONDS)
        for clients in options.clients:
            columns = [side.figures(clients, options) for side in sides]
            print(f"\n| Clients: {clients}; milliseconds |", *(f"{side.python} |" for side in sides))
            print("| --- " * (len(sides) + 1) + "|")
            for name in columns[0]:
                print(f"| {name} |", *(f"{column[name]:.2f} |" for column in columns))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--beside", nargs="+", default=[], help="the Pythons of other installations")
    parser.add_argument("--clients", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--pass-ms", type=float, default=6.56)
    parser.add_argument("--rounds", type=int, default=96, help="in each turn")
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    (serve_turns if options.side else compare)(options)


if __name__ == "__main__":
    main()
