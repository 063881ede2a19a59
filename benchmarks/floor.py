"""How close `ar` on a CPU comes to the time of reading its weights, and what memory the server takes.

python -m benchmarks.floor ibm-granite/granite-3.1-1b-a400m-instruct

A real server answers each prompt, and then the same cores read as many bytes as a token's active weights have. The
ratio is the median of those pairs. The memory at rest is the proportional set size of all the server's processes.
"""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import typer

from triton_ssd.bench.prompts import load_prompts
from triton_ssd.config.settings import Settings
from triton_ssd.engines.native.architecture import count_weights
from triton_ssd.engines.native.cpu.memory import zeros
from triton_ssd.serve.ports import on_private_ports
from triton_ssd.serve.service import running_server
from triton_ssd.serve.triton.server import ANSWER_SECONDS
from triton_ssd_client import Client

_TOKENS, _READS = 48, 12


class Memory:
    """As many bytes as the model has, so that a cache holds no more of them than of its weights."""

    def __init__(self, total: int, active: int, threads: int) -> None:
        self._words = zeros((total // 8,), np.uint64)
        self._words[:] = 1
        self._active = active // 8
        self._threads = threads

    def read_seconds(self) -> float:
        """The time that all threads take to read the active bytes, from another part at each turn."""
        parts = len(self._words) // self._active
        times = []
        with ThreadPoolExecutor(self._threads) as pool:
            for turn in range(_READS):
                shares = np.array_split(self._words[turn % parts * self._active :][: self._active], self._threads)
                started = time.perf_counter()
                list(pool.map(np.bitwise_or.reduce, shares))
                times.append(time.perf_counter() - started)
        return median(times)


def _token_seconds(client: Client, prompt: str) -> float:
    arrivals = [
        (time.perf_counter(), len(chunk.token_ids))
        for chunk in client.stream(prompt, max_tokens=_TOKENS, mode="ar", ignore_eos=True)
    ]
    return (arrivals[-1][0] - arrivals[0][0]) / sum(count for _, count in arrivals[1:])


def _peak_and_rest(process: psutil.Process) -> tuple[int, int]:
    status = Path(f"/proc/{process.pid}/status").read_text()
    peak, rest = (1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0]) for field in ("VmHWM", "VmRSS"))
    return peak, rest


def main(target: str, dtype: str = "int8", prompts: int = 6) -> None:
    settings = on_private_ports(Settings.parse({"target": target, "draft": "ngram", "dtype": dtype}))
    with running_server(settings) as server, Client(server.url(), timeout=ANSWER_SECONDS) as client:
        plan = server.plans[0]
        processes = psutil.Process().children(recursive=True)
        peak, rest = max(map(_peak_and_rest, processes))
        whole = sum(each.memory_full_info().pss for each in (psutil.Process(), *processes))
        print(f"{plan}\nThe server takes {whole / 1e9:.2f} GB at rest.")
        print(f"The target's process takes {rest / 1e9:.2f} GB, and took {peak / rest:.2f} times that while loading.")
        total, active = (int(count * plan.bytes_per_weight) for count in count_weights(plan.checkpoint.text_config))
        memory = Memory(total, active, len(plan.placement.cores.all))
        pairs = [(_token_seconds(client, each), memory.read_seconds()) for each in load_prompts([], prompts)]
    token, read = (1e3 * median(each) for each in zip(*pairs, strict=True))
    print(f"A token takes {token:.1f} ms, and reading {active / 1e9:.2f} GB takes {read:.1f} ms.")
    print(f"The median ratio is {median(token / read for token, read in pairs):.2f}.")


if __name__ == "__main__":
    typer.run(main)
