"""The public model's outputs, and how a chunk of the pipeline's fills them. The fields of `stats` are in `Stats`."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from tritonclient.utils import triton_to_np_dtype

from triton_ssd.pipeline.request import Chunk
from triton_ssd.speculation.messages import Logprobs
from triton_ssd.speculation.paths import Tokens
from triton_ssd_client.tensors import Tensor

OUTPUTS = {
    "text_output": Tensor("BYTES", meaning="An unfinished character or a possible stop string is held back."),
    "output_ids": Tensor("INT32", length=-1, meaning="These include an end token, which the text does not."),
    "num_output_tokens": Tensor("INT32", meaning="The count of `output_ids`."),
    "num_input_tokens": Tensor("INT32", meaning="The prompt's length."),
    "finish_reason": Tensor("BYTES", meaning="In the last response: `stop`, `length` or `cancelled`."),
    "stats": Tensor("BYTES", meaning="In the last response: a JSON object."),
    "output_log_probs": Tensor(
        "FP32",
        length=-1,
        beam_axis=True,
        meaning="If asked for: each token's, before any bias, penalty or temperature.",
    ),
    "cum_log_probs": Tensor("FP32", meaning="Their sum over the answer so far, or 0."),
    "logprobs": Tensor(
        "BYTES",
        meaning="If asked for: a JSON list of each token's `id`, `token`, `bytes`, `logprob` and `top_logprobs`.",
    ),
    "batch_index": Tensor("INT32", meaning="Always 0, for the stock ensemble's scripts."),
    "prompt_ids": Tensor("INT32", length=-1, meaning="If asked for: the prompt's tokens, in the first response."),
    "prompt_logprobs": Tensor(
        "BYTES",
        meaning="If asked for: `logprobs` of the prompt, from the first response on. The first token's is null.",
    ),
    "parts": Tensor("BYTES", meaning="If asked for: a JSON list of the thought, content and calls in `text_output`."),
}
_DTYPES = {name: triton_to_np_dtype(tensor.datatype) for name, tensor in OUTPUTS.items()}
_large_lane = ThreadPoolExecutor(1, "spellings")
_PART_SCORES = 1024  # A reader converts so many in a few milliseconds.

Outputs = dict[str, NDArray[Any]]


async def spelled(chunk: Chunk, spell: Callable[[int], bytes]) -> Chunk:
    """Adds the bytes of the tokens in its logprobs. The orchestrator does it, as postprocessing has no tokenizer."""
    if not (chunk.logprobs or chunk.prompt_logprobs is not None):
        return chunk
    if chunk.is_large:
        return await asyncio.get_running_loop().run_in_executor(_large_lane, _spelled, chunk, spell)
    return _spelled(chunk, spell)


def _spelled(chunk: Chunk, spell: Callable[[int], bytes]) -> Chunk:
    tokens = {*chunk.prompt, *chunk.tokens, *(token for entry in chunk.logprobs for token, _ in entry.top)}
    if chunk.prompt_logprobs:
        tokens |= chunk.prompt_logprobs.likeliest_tokens()
    return replace(chunk, spellings={token: spell(token) for token in tokens})


def public_outputs(chunk: Chunk, logprob: float, split: bool = False) -> Iterator[Outputs]:
    """The outputs of one response. With `split`, further responses go ahead of it with a prompt's many logprobs.

    The first part has the text and the prompt's ids, so that a reader can place each token as it comes.
    """
    if (scores := chunk.prompt_logprobs) is None:
        yield _outputs(chunk, logprob, b"")
        return
    entries = _entries(chunk, chunk.prompt, chain([None], scores))
    step = _PART_SCORES // (1 + scores.top)
    left = len(chunk.prompt)
    while split and left > step:
        ahead = Chunk(chunk.text, (), chunk.prompt_length, prompt=chunk.prompt)
        yield _outputs(ahead, 0.0, _listed(islice(entries, step)))
        chunk = replace(chunk, text="", prompt=())
        left -= step
    yield _outputs(chunk, logprob, _listed(entries))


def _outputs(chunk: Chunk, logprob: float, prompt_logprobs: bytes) -> Outputs:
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
        "logprobs": [_listed(_entries(chunk, chunk.tokens, chunk.logprobs)) if chunk.logprobs else b""],
        "batch_index": [0],
        "prompt_ids": chunk.prompt,
        "prompt_logprobs": [prompt_logprobs],
        "parts": [b"" if chunk.parts is None else msgspec.json.encode(chunk.parts)],
    }
    return {name: np.array([values[name]], dtype) for name, dtype in _DTYPES.items()}


def _entries(chunk: Chunk, tokens: Tokens, entries: Iterable[Logprobs | None]) -> Iterator[bytes]:
    """The entries have the shape of OpenAI's chat completions, and each token's id besides."""

    def describe(token: int, logprob: float | None) -> dict[str, Any]:
        spelling = chunk.spellings.get(token, b"")
        return {"id": token, "token": spelling.decode(errors="replace"), "bytes": list(spelling), "logprob": logprob}

    def encode(token: int, entry: Logprobs | None) -> bytes:
        top = [describe(*each) for each in entry.top] if entry else []
        return msgspec.json.encode(describe(token, entry.picked if entry else None) | {"top_logprobs": top})

    return (encode(token, entry) for token, entry in zip(tokens, entries, strict=True))


def _listed(entries: Iterable[bytes]) -> bytes:
    """Each entry is encoded on its own, because one call for them all would keep the GIL throughout."""
    return b"[%b]" % b",".join(entries)
