"""Cuts a run of tokens into chunks.

A round prefills one chunk, so that running requests keep moving. A decoder cuts the rows of a call again, into passes
that its buffers hold. A target that is one long request to vLLM or TensorRT-LLM is cut by their own schedulers.
"""

from collections.abc import Iterator


def next_chunk(start: int, stop: int, size: int | None) -> slice:
    """The first `size` of the tokens from `start` to `stop`. A size of None takes them all."""
    return slice(start, stop if size is None else min(stop, start + size))


def chunks(start: int, stop: int, size: int | None) -> Iterator[slice]:
    while start < stop:
        chunk = next_chunk(start, stop, size)
        yield chunk
        start = chunk.stop
