"""What Gated DeltaNet costs on a CPU: `python -m benchmarks.hybrid`.

The weights are random, in int8, and have the shapes of Qwen3.5-2B and 0.8B. It needs no network, and about 7 GB.
Each time covers a call of the decoder and the commit after it, with no sampling, after a prompt of 256 tokens.
The two sides of a line take turns, since a machine's speed drifts, and the ratio is the median of those pairs.
"""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.floor import Memory
from triton_ssd.checkpoints.tensors.deferred import Deferred
from triton_ssd.engines.choices import Dtype
from triton_ssd.engines.local.decoder import Query
from triton_ssd.engines.local.shortlist import Shortlist
from triton_ssd.engines.native.architecture import Architecture, count_weights
from triton_ssd.engines.native.cpu.decoder import CpuDecoder
from triton_ssd.engines.native.cpu.features import instruction_sets
from triton_ssd.engines.native.cpu.formats import INPUT_MULTIPLE
from triton_ssd.engines.native.cpu.instructions import INSTRUCTION_SETS
from triton_ssd.engines.native.cpu.model import CpuModel
from triton_ssd.engines.native.decoder import new_pool
from triton_ssd.engines.native.reader import arrange_tensors
from triton_ssd.engines.planning.capacity import StoreSizes
from triton_ssd.engines.planning.devices import Cores, Device, Machine
from triton_ssd.speculation.paths import Tokens, shared_length

Sizes = Mapping[str, Any]
Timed = Callable[[], float]  # does its work once, and gives the seconds that count

_ATTENTION_KEYS = ("num_attention_heads", "num_key_value_heads", "head_dim")
_TARGET = {  # Qwen3.5-2B
    "vocab_size": 248320,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_DRAFT = {**_TARGET, "hidden_size": 1024, "intermediate_size": 3584}  # Qwen3.5-0.8B

_PROMPT, _MAX_CONTEXT = 256, 1024
_STORES = StoreSizes(slots=2 * _MAX_CONTEXT, recent=2 * _PROMPT, states=8)
# With the last token these are 16 rows. Four of them have several children, and a round accepts three nodes.
_LEAVES = ((1, 1, 1, 1, 1, 1), (1, 1, 1, 2), (1, 1, 2, 1), (1, 2, 1), (2, 1, 1), (3,))
_ACCEPTED = _LEAVES[0][:3]
_DRAFT_STEPS = ((1, 1), (1, 8), (4, 1), (4, 8))  # so many branches that share no node, with the new ones at this depth
_RANDOM = np.random.default_rng(0)
_NOISE = 0.02 * _RANDOM.standard_normal(2**20, np.float32)  # Drawing every weight would take longer than all the rest.


def _config(model_type: str, sizes: Sizes) -> Any:
    return AutoConfig.for_model(model_type, **sizes, tie_word_embeddings=True)


def _hybrid(sizes: Sizes) -> Any:
    return _config("qwen3_5_text", sizes)


def _dense(sizes: Sizes) -> Any:
    """It has the hybrid's attention heads in every layer, and an MLP that brings it to as many weights."""
    same = {key: sizes[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers", *_ATTENTION_KEYS)}
    missing = _count(_hybrid(sizes)) - _count(_config("qwen3", same | {"intermediate_size": 0}))
    neurons = missing / (3 * sizes["hidden_size"] * sizes["num_hidden_layers"])
    return _config("qwen3", same | {"intermediate_size": round(neurons / INPUT_MULTIPLE) * INPUT_MULTIPLE})


def _count(config: Any) -> int:
    return count_weights(config.to_dict()).active


def _random_like(tensor: torch.Tensor) -> torch.Tensor:
    def read(rows: slice) -> torch.Tensor:
        start = _RANDOM.integers(len(_NOISE) // 2)
        return torch.from_numpy(np.resize(_NOISE[start:], (rows.stop - rows.start, *tensor.shape[1:])))

    return torch.ones(tensor.shape) if tensor.dim() == 1 else Deferred.of(tensor.shape, torch.float32, read)


def _tokens(count: int) -> Tokens:
    return tuple(_RANDOM.integers(0, 256, count).tolist())


class _Model:
    """In int8, with one sequence that has prefilled a prompt."""

    def __init__(self, config: Any, cores: Cores) -> None:
        with torch.device("meta"):
            stored = dict(AutoModelForCausalLM.from_config(config).named_parameters())
        shape = Architecture.of(config.to_dict(), _MAX_CONTEXT)
        tensors = arrange_tensors("random", {name: _random_like(each) for name, each in stored.items()}, shape)
        model = CpuModel(shape, tensors, Dtype.INT8, _STORES, cores, INSTRUCTION_SETS[instruction_sets()[0]])
        self.weights = _count(config)
        self._decoder = CpuDecoder(shape, model, new_pool(shape.footprint, _STORES))
        self._context = self._decoder.open(())
        self.prefill()

    def prefill(self) -> float:
        """Times a new prompt, with the states that it saves on the way."""
        self._context.close()
        self._context, prompt = self._decoder.open(()), _tokens(_PROMPT)
        self._context.commit(prompt[self._context.reuse(prompt[:-1]) :])
        return self.token()

    def token(self) -> float:
        return self._seconds([Query(self._context, ())], _tokens(1))

    def tree(self) -> float:
        """The pass replays what the round before it accepted."""
        shared = [-1, *(shared_length(*pair) for pair in pairwise(_LEAVES))]
        queries = [Query(self._context, leaf, len(leaf) - depth) for leaf, depth in zip(_LEAVES, shared, strict=True)]
        return self._seconds(queries, _ACCEPTED + _tokens(1))

    def draft_step(self, branches: int, depth: int) -> float:
        """The step has a draft's shortlist. Its pass replays the nodes above the new ones."""
        spans, paths = Shortlist.of(self._decoder.vocab_size).spans, [(branch,) * depth for branch in range(branches)]
        self._context.prune()
        self._decoder.logits([Query(self._context, path[:-1], 0) for path in paths] + [Query(self._context, ())])
        return self._seconds([Query(self._context, path, 1, spans) for path in paths], ())

    def _seconds(self, queries: list[Query[Any]], accepted: Tokens) -> float:
        started = time.perf_counter()
        self._decoder.logits(queries)
        self._context.commit(accepted)
        return time.perf_counter() - started


def _compare(name: str, own: Timed, other_name: str, other: Timed, turns: int) -> str:
    _, *pairs = [(own(), other()) for _ in range(1 + turns)]
    own_time, other_time = (1e3 * statistics.median(each) for each in zip(*pairs, strict=True))
    low, ratio, high = statistics.quantiles((first / second for first, second in pairs), method="inclusive")
    return f"{name}: {own_time:.1f} ms; {other_name}: {other_time:.1f} ms; ratio {ratio:.2f} ({low:.2f} to {high:.2f})"


def _floor_lines(target: _Model, cores: Cores, turns: int) -> Iterator[str]:
    memory = Memory(target.weights, target.weights, len(cores.all))
    yield _compare("a token", target.token, f"reading {target.weights / 1e9:.2f} GB", memory.read_seconds, turns)


def _dense_lines(target: _Model, dense: _Model, turns: int) -> Iterator[str]:
    name = f"a dense model of {dense.weights / 1e9:.2f} GB"
    yield _compare(f"a prefill of {_PROMPT} tokens", target.prefill, name, dense.prefill, turns)
    yield _compare("a token", target.token, name, dense.token, 4 * turns)
    yield _compare("a tree of 16 rows", target.tree, name, dense.tree, 4 * turns)


def _draft_lines(target: _Model, draft: _Model, turns: int) -> Iterator[str]:
    for branches, depth in _DRAFT_STEPS:
        name, step = f"a draft's step of {branches} at depth {depth}", partial(draft.draft_step, branches, depth)
        yield _compare(name, step, "the target's token", target.token, 2 * turns)


def measure(target_sizes: Sizes, draft_sizes: Sizes, cores: Cores, turns: int) -> Iterator[str]:
    """No more than two models are in memory at a time."""
    target = _Model(_hybrid(target_sizes), cores)
    yield from _floor_lines(target, cores, turns)
    yield from _dense_lines(target, _Model(_dense(target_sizes), cores), turns)
    yield from _draft_lines(target, _Model(_hybrid(draft_sizes), cores), turns)


def main(turns: int = 7) -> None:
    cores = Machine.detect().place(Device("cpu"), None, has_draft=False)[0].cores
    print(f"{len(cores.all)} cores, {instruction_sets()[0]}, int8. Medians, and the quartiles of each ratio.")
    for line in measure(_TARGET, _DRAFT, cores, turns):
        print(line, flush=True)


if __name__ == "__main__":
    typer.run(main)
