"""What a pass of the native engine costs on a GPU: `python -m benchmarks.passes`.

The weights are random and have the shapes of real models, so it needs no network. Each figure is the median of 20
calls of the engine in bfloat16, by the wall clock, with the host's work and the sampling in it. The 8B's pass of 8 rows
and the 1B's step of 24 branches are the two times that `bench --simulate` takes.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, DynamicCache

from triton_ssd.engines.local.decoder import Query
from triton_ssd.engines.local.draft import LocalDraft
from triton_ssd.engines.local.target import LocalTarget
from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cuda.decoder import GraphDecoder
from triton_ssd.engines.native.cuda.queue import Queue
from triton_ssd.engines.native.decoder import new_pool
from triton_ssd.engines.native.reader import arrange_tensors
from triton_ssd.engines.planning.capacity import StoreSizes
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.config import Spread
from triton_ssd.speculation.lookup.source import Lookup, Match
from triton_ssd.speculation.messages import Budget, DraftRequest, Frontier
from triton_ssd.speculation.paths import MAX_DEPTH, Bounds, Node, Tokens, leaves

_LLAMA_3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
_SMALL = {**_LLAMA_3, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}  # Llama-3.2-1B
_LARGE = {**_LLAMA_3, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}  # Llama-3.1-8B
_QWEN_3_5 = {"vocab_size": 248320, "head_dim": 256, "linear_num_key_heads": 16, "max_position_embeddings": 2048}
_SMALL_HYBRID = {  # Qwen3.5-0.8B
    **_QWEN_3_5,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
}
_LARGE_HYBRID = {  # 8 of the 64 layers of Qwen3.5-27B, so that they fit beside their reference in float32
    **_QWEN_3_5,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 8,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 48,
}
_HYBRID_TYPE, _STATES = "qwen3_5_text", 8
_TREE = (6, 5, 4, 3, 1)  # the lengths of the paths, which with their root are 20 rows
_CONTEXTS = (512, 4096)
_SAMPLINGS = {"greedy": Sampling(), "temperature": Sampling(1.0), "top-p": Sampling(1.0, top_p=0.9)}
_BRANCHES, _LOOKAHEAD = 24, 7
_WARM_UPS, _REPEATS = 3, 20
_RANDOM = np.random.default_rng(0)

Work = Callable[[], object]


class _Model:
    """The same weights in Transformers and in the native engine."""

    def __init__(self, sizes: dict[str, Any], device: torch.device, model_type: str = "llama") -> None:
        config = AutoConfig.for_model(model_type, **sizes)
        with device:
            self.reference: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        stored = self.reference.state_dict()
        self.bytes_read = sum(tensor.nbytes for name, tensor in stored.items() if "embed_tokens" not in name)
        shape = Architecture.of(config.to_dict(), config.max_position_embeddings)
        torch.cuda.synchronize()  # The engine copies the weights on a stream of its own.
        tensors = arrange_tensors("random", stored, shape)
        slots, footprint = 2 * shape.max_context, shape.footprint
        stores = StoreSizes(slots, slots, _STATES) if footprint.state else StoreSizes(slots)
        self.decoder = GraphDecoder(shape, tensors, new_pool(footprint, stores), 2, torch.bfloat16, Queue(device))

    def distances(self) -> tuple[float, float]:
        """How far our logits, and those of Transformers in bfloat16, are from float32. It deletes the reference."""
        tokens = _tokens(600)
        context = self.decoder.open(tokens[:-8])
        (ours,) = self.decoder.logits([Query(context, tokens[-8:], 64)])
        context.close()
        inputs = torch.tensor([tokens], device=self.reference.device)
        theirs = self.reference(inputs, logits_to_keep=64).logits[0].float().cpu().numpy()
        exact = self.reference.float()(inputs, logits_to_keep=64).logits[0].cpu().numpy()
        del self.reference
        scale = np.linalg.norm(exact)
        return float(np.linalg.norm(ours - exact) / scale), float(np.linalg.norm(theirs - exact) / scale)


def _tokens(count: int) -> Tokens:
    return tuple(_RANDOM.integers(0, _LLAMA_3["vocab_size"], count).tolist())


def _milliseconds(work: Work) -> float:
    times = []
    for _ in range(_WARM_UPS + _REPEATS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return 1e3 * statistics.median(times[_WARM_UPS:])


def _read_milliseconds(size: int, device: torch.device) -> float:
    """The time to read so many bytes, by the faster of a sum and a copy, which moves each byte twice."""
    halves = torch.rand(2, size // 8, device=device)
    ways: list[Work] = [lambda: halves.sum().item(), lambda: halves[0].copy_(halves[1])[0].item()]
    return min(map(_milliseconds, ways))


@contextmanager
def _drafting(model: _Model, context: int, sampling: Sampling, branches: int) -> Iterator[Work]:
    """A round of `ssd`: the first nodes lie along one proposal, and then one of them is the outcome."""
    draft = LocalDraft(model.decoder)
    draft.open("", _tokens(context), sampling, model.decoder.max_context)

    def work() -> None:
        proposal, bonuses = _tokens(_LOOKAHEAD), _tokens(branches)
        paths = [(*proposal[: index % (_LOOKAHEAD + 1)], bonus) for index, bonus in enumerate(bonuses)]
        frontier = Frontier(
            tuple(Node(1.0, path) for path in paths), Bounds(MAX_DEPTH - 1), by_rank=Spread.GEOMETRIC.by_rank(0.75)
        )
        draft.grow(DraftRequest({"": frontier}, Budget(_LOOKAHEAD + 1, branches)), stopped=lambda: False)
        draft.extend("", paths[0])

    yield work
    draft.shutdown()


@contextmanager
def _guessing(model: _Model, context: int, sampling: Sampling) -> Iterator[Work]:
    """Each call starts at the same nodes, so that the guesses have an entry for every row that the device chooses."""
    draft = LocalDraft(model.decoder)
    draft.open("", _tokens(context), sampling, model.decoder.max_context)
    found = _tokens(2 * _LOOKAHEAD)
    nodes = tuple(Node(1.0, (token,)) for token in (found[0], *_tokens(_BRANCHES - 1)))
    lookup, by_rank = Lookup((Match(16, found),)), Spread.GEOMETRIC.by_rank(0.75)
    frontier = Frontier(nodes, Bounds(MAX_DEPTH - 1), by_rank=by_rank, lookup=lookup, guesses=True)
    yield lambda: draft.grow(DraftRequest({"": frontier}, Budget(_LOOKAHEAD + 1, _BRANCHES)), stopped=lambda: False)
    draft.shutdown()


@contextmanager
def _verifying(model: _Model, context: int, sampling: Sampling, *lengths: int) -> Iterator[Work]:
    """A proposal has a path of each length."""
    target = LocalTarget(model.decoder)
    target.open("", _tokens(context), sampling, model.decoder.max_context)
    yield lambda: target.verify({"": leaves(map(_tokens, lengths))})
    target.shutdown()


def _time(setup: AbstractContextManager[Work]) -> float:
    with setup as work:
        return _milliseconds(work)


def _reference_step(model: _Model, context: int, batch: int, rows: int) -> Work:
    """Transformers has no tree, so each branch has a copy of the KV. Making those is not timed."""
    cache, device = DynamicCache(), model.reference.device
    model.reference(torch.tensor([_tokens(context)], device=device), past_key_values=cache, logits_to_keep=1)
    cache.batch_repeat_interleave(batch)
    tokens = torch.tensor([_tokens(rows)] * batch, device=device)

    def work() -> None:
        model.reference(tokens, past_key_values=cache).logits.argmax(-1).tolist()
        cache.crop(-rows)  # A new length at each step would make cuDNN plan its attention anew, for tens of ms.

    return work


def _draft_lines(model: _Model) -> Iterator[str]:
    for context in _CONTEXTS:
        reference = _milliseconds(_reference_step(model, context, _BRANCHES, 1))
        yield f"1B step, {_BRANCHES} branches, {context} tokens, transformers, greedy: {reference:.2f} ms"
        for name, sampling in _SAMPLINGS.items():
            step = _time(_drafting(model, context, sampling, _BRANCHES)) / (_LOOKAHEAD + 1)
            yield f"1B step, {_BRANCHES} branches, {context} tokens, {name}: {step:.2f} ms, {reference / step:.1f}x"
    for name, sampling in _SAMPLINGS.items():
        step = _time(_guessing(model, _CONTEXTS[0], sampling)) / (_LOOKAHEAD + 1)
        yield f"1B step, {_BRANCHES} rows with guesses and lookup, {_CONTEXTS[0]} tokens, {name}: {step:.2f} ms"
    for branches in (1, 64):
        step = _time(_drafting(model, _CONTEXTS[0], Sampling(), branches)) / (_LOOKAHEAD + 1)
        yield f"1B step, {branches} branches, {_CONTEXTS[0]} tokens, greedy: {step:.2f} ms"


def _target_lines(model: _Model) -> Iterator[str]:
    floor, rows = _read_milliseconds(model.bytes_read, model.reference.device), _LOOKAHEAD + 1
    yield f"8B weights, {model.bytes_read / 1e9:.1f} GB, read once: {floor:.2f} ms"
    for context in _CONTEXTS:
        reference = _milliseconds(_reference_step(model, context, 1, rows))
        yield f"8B pass, {rows} rows, {context} tokens, transformers, greedy: {reference:.2f} ms"
        for name, sampling in _SAMPLINGS.items():
            taken = _time(_verifying(model, context, sampling, rows - 1))
            yield f"8B pass, {rows} rows, {context} tokens, {name}: {taken:.2f} ms, {taken / floor:.2f} reads"
    for rows in (1, 32, 512):
        taken = _time(_verifying(model, _CONTEXTS[0], Sampling(), rows - 1))
        yield f"8B pass, {rows} rows, {_CONTEXTS[0]} tokens, greedy: {taken:.2f} ms"


def _prefill_milliseconds(model: _Model, length: int) -> float:
    def work() -> None:
        context = model.decoder.open(_tokens(length))
        model.decoder.logits([Query(context, ())])
        context.close()

    return _milliseconds(work)


def _hybrid_lines(device: torch.device) -> Iterator[str]:
    context = _CONTEXTS[0]
    small = _Model(_SMALL_HYBRID, device, _HYBRID_TYPE)
    for branches in (1, _BRANCHES):
        step = _time(_drafting(small, context, Sampling(), branches)) / (_LOOKAHEAD + 1)
        yield f"hybrid 0.8B step, {branches} branches, {context} tokens, greedy: {step:.2f} ms"
    yield _distance_line("hybrid 0.8B", small)
    large, name = _Model(_LARGE_HYBRID, device, _HYBRID_TYPE), "8 layers of hybrid 27B"
    yield f"{name}, {large.bytes_read / 1e9:.1f} GB, read once: {_read_milliseconds(large.bytes_read, device):.2f} ms"
    for lengths in ((), _TREE):
        taken = _time(_verifying(large, context, Sampling(), *lengths))
        yield f"{name}, {1 + sum(lengths)} rows, {context} tokens, greedy: {taken:.2f} ms"
    yield f"{name}, a prompt of {context} tokens: {_prefill_milliseconds(large, context):.2f} ms"
    yield _distance_line(name, large)


def _distance_line(name: str, model: _Model) -> str:
    return "{} logits' distance from float32: {:.4f}, transformers {:.4f}".format(name, *model.distances())


def _overlap_line(small: _Model, large: _Model) -> str:
    def both(threads: int) -> float:
        context, rows = _CONTEXTS[0], _LOOKAHEAD + 1
        with (
            _drafting(small, context, Sampling(), _BRANCHES) as draft,
            _verifying(large, context, Sampling(), rows - 1) as verify,
            ThreadPoolExecutor(threads) as pool,
        ):
            return _milliseconds(lambda: list(pool.map(lambda call: call(), (verify, draft))))

    return f"a round's draft call and verification on one GPU: {both(1):.2f} ms in turn, {both(2):.2f} ms at once"


@torch.inference_mode()
def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("error: this benchmark needs a GPU, and torch finds none.")
    device = torch.device("cuda:0")
    print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}, bfloat16, median of {_REPEATS}")
    small, large = _Model(_SMALL, device), _Model(_LARGE, device)
    for line in (*_draft_lines(small), *_target_lines(large), _overlap_line(small, large)):
        print(line)
    for name, model in (("1B", small), ("8B", large)):
        print(_distance_line(name, model))
    del small, large, model
    for line in _hybrid_lines(device) if _HYBRID_TYPE in CONFIG_MAPPING else ["This Transformers has no Qwen3.5."]:
        print(line)


if __name__ == "__main__":
    main()
