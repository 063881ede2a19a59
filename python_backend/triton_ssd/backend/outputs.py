"""Shapes a chunk into the public model's outputs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from tritonclient.utils import triton_to_np_dtype

from triton_ssd.pipeline.request import Chunk
from triton_ssd_client.tensors import OUTPUTS

_DTYPES = {name: triton_to_np_dtype(tensor.datatype) for name, tensor in OUTPUTS.items()}


def spelled(chunk: Chunk, spell: Callable[[int], bytes]) -> Chunk:
    """The orchestrator's share of the work, which spares postprocessing a tokenizer of its own."""
    if not chunk.logprobs:
        return chunk
    tokens = {*chunk.tokens, *(token for entry in chunk.logprobs for token, _ in entry.top)}
    return replace(chunk, spellings={token: spell(token) for token in tokens})


def public_outputs(chunk: Chunk, logprob: float) -> dict[str, NDArray[Any]]:
    """Triton 2.51 drops a response that lacks one of the ensemble's outputs, so each has them all."""
    values = {
        "text_output": [chunk.text.encode()],
        "output_ids": chunk.tokens,
        "num_output_tokens": [len(chunk.tokens)],
        "num_input_tokens": [chunk.prompt_length],
        "finish_reason": [(chunk.finish_reason or "").encode()],
        "stats": [msgspec.json.encode(chunk.stats) if chunk.stats else b""],
        "output_log_probs": [[entry.picked for entry in chunk.logprobs]],
        "cum_log_probs": [logprob],
        "logprobs": [msgspec.json.encode(_logprobs(chunk)) if chunk.logprobs else b""],
        "batch_index": [0],
    }
    return {name: np.array([values[name]], dtype) for name, dtype in _DTYPES.items()}


def _logprobs(chunk: Chunk) -> list[dict[str, Any]]:
    """As OpenAI's chat completions have them, with each token's id besides."""

    def describe(token: int, logprob: float) -> dict[str, Any]:
        spelling = chunk.spellings.get(token, b"")
        return {"id": token, "token": spelling.decode(errors="replace"), "bytes": list(spelling), "logprob": logprob}

    return [
        describe(token, entry.picked) | {"top_logprobs": [describe(*rival) for rival in entry.top]}
        for token, entry in zip(chunk.tokens, chunk.logprobs, strict=True)
    ]
