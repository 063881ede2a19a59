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


def spelled(chunk: Chunk, spell: Callable[[int], bytes]) -> Chunk:
    """The orchestrator's share of the work, which spares postprocessing a tokenizer of its own."""
    if not chunk.logprobs:
        return chunk
    tokens = {*chunk.tokens, *(token for entry in chunk.logprobs for token, _ in entry.top)}
    return replace(chunk, spellings={token: spell(token) for token in tokens})


def public_outputs(chunk: Chunk) -> dict[str, NDArray[Any]]:
    values = {
        "text_output": [chunk.text.encode()],
        "output_ids": chunk.tokens,
        "num_output_tokens": [len(chunk.tokens)],
        "num_input_tokens": [chunk.prompt_length],
        "finish_reason": [(chunk.finish_reason or "").encode()],
        "stats": [msgspec.json.encode(chunk.stats) if chunk.stats else b""],
        "output_log_probs": [[entry.picked for entry in chunk.logprobs]],
        "logprobs": [msgspec.json.encode(_logprobs(chunk)) if chunk.logprobs else b""],
    }
    return {name: np.array([values[name]], triton_to_np_dtype(tensor.datatype)) for name, tensor in OUTPUTS.items()}


def _logprobs(chunk: Chunk) -> list[dict[str, Any]]:
    """As OpenAI's chat completions have them, with each token's id besides."""

    def describe(token: int, logprob: float) -> dict[str, Any]:
        spelling = chunk.spellings.get(token, b"")
        return {"id": token, "token": spelling.decode(errors="replace"), "bytes": list(spelling), "logprob": logprob}

    return [
        describe(token, entry.picked) | {"top_logprobs": [describe(*rival) for rival in entry.top]}
        for token, entry in zip(chunk.tokens, chunk.logprobs, strict=True)
    ]
