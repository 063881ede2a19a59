"""Makes requests of inputs without letting a large one hold up the others, and within a bound on memory.

Tokenizing takes up to 220 bytes for each of a prompt's, or 440 MB for the longest, so large prompts take turns on one
thread. A new schema can take seconds to try, so requests that have one wait on threads of their own.
"""

import hashlib
import secrets
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import msgspec
import numpy as np

from triton_ssd.api.inputs import GRAMMAR_INPUTS
from triton_ssd.api.requests import RequestMaker
from triton_ssd.api.stock import own_inputs
from triton_ssd.pipeline.request import Request

Values = Mapping[str, object]  # by input. A list may still be an array, which is much smaller while it waits.

_LARGE_BYTES, _ELEMENT_BYTES = 2**15, 2**7
KEPT_BYTES = 2**25
_OWN = ("seed", "return_admission")  # the inputs in which choices may differ


class _Lane:
    """Its threads may all wait for schemas, but only one of their prompts is tokenized at a time."""

    def __init__(self, threads: int, name: str) -> None:
        self.requests = ThreadPoolExecutor(threads, name)
        self.prompts = ThreadPoolExecutor(1, f"prompts of {name}")


class _Choices:
    """The choices of one answer differ in little but their seeds, so their request is made once.

    The latest such requests are kept encoded, so that their memory is known.
    """

    def __init__(self) -> None:
        self._kept: dict[bytes, bytes] = {}  # the one that was used longest ago first
        self._size = 0
        self._lock = threading.Lock()

    def request(self, answer: str, values: Values, make: Callable[[], Request]) -> Request:
        """`answer` is a name that its choices share, and that no other client can guess. `values` are the inputs."""
        shared = {name: values[name] for name in sorted(values) if name not in _OWN}
        key = hashlib.blake2b(msgspec.msgpack.encode((answer, shared))).digest()
        if kept := self._kept.get(key):
            self._keep(key, kept)  # It is the latest again.
            return _with_own(msgspec.msgpack.decode(kept, type=Request), values)
        request = make()
        self._keep(key, msgspec.msgpack.encode(request))
        return request

    def _keep(self, key: bytes, data: bytes) -> None:
        with self._lock:
            self._size += len(data) - len(self._kept.pop(key, b""))
            self._kept[key] = data
            while self._size > KEPT_BYTES:
                self._size -= len(self._kept.pop(next(iter(self._kept))))


def _with_own(request: Request, values: Values) -> Request:
    sampling, seed = request.sampling, values.get("seed")
    if not sampling.greedy:
        sampling = replace(sampling, seed=seed if isinstance(seed, int) else secrets.randbits(64))
    return replace(request, sampling=sampling, return_admission=bool(values.get("return_admission")))


class Intake:
    def __init__(self, maker: RequestMaker) -> None:
        self._maker = maker
        self._choices = _Choices()
        self._large = _Lane(4, "large requests")
        self._guided = _Lane(32, "requests with schemas")

    def take(self, values: Values, answer: str, reply: Callable[[Callable[[], Request]], None]) -> None:
        """Calls `reply` on the right thread, with a function that makes the request or raises RequestError.

        `answer` names the answer that this is one choice of, if it has several.
        """
        lane = self._lane_for(values)

        def make() -> Request:
            plain = {name: each.tolist() if isinstance(each, np.ndarray) else each for name, each in values.items()}
            if not answer:
                return self._make(plain, lane)
            return self._choices.request(answer, plain, lambda: self._make(plain, lane))

        if lane:
            lane.requests.submit(reply, make)
        else:
            reply(make)

    def close(self) -> None:
        for lane in (self._large, self._guided):
            lane.requests.shutdown()
            lane.prompts.shutdown()

    def _lane_for(self, values: Values) -> _Lane | None:
        # A template takes its time over each message, however short it is. They are counted without being parsed.
        count = messages.count(b'"role"') if isinstance(messages := values.get("messages"), bytes) else 0
        if sum(map(_size, values.values())) + _ELEMENT_BYTES * count > _LARGE_BYTES:
            return self._large
        return self._guided if any(_size(values.get(name)) for name in GRAMMAR_INPUTS) else None

    def _make(self, values: Values, lane: _Lane | None) -> Request:
        with own_inputs(values) as inputs:
            tokenized = lane.prompts.submit(self._maker.tokenize, inputs).result() if lane else None
            return self._maker(inputs, tokenized)


def _size(value: object) -> int:
    """Estimates its bytes. An element counts for more, since each is checked and tokenized on its own."""
    if isinstance(value, np.ndarray):
        overhead = _ELEMENT_BYTES * len(value)
        return overhead if overhead > _LARGE_BYTES else overhead + sum(map(_size, value))
    return len(value) if isinstance(value, bytes | str) else 0
