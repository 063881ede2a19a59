"""The choices of one answer differ in little but their seeds, so their request is made once."""

import hashlib
import secrets
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace

import msgspec

from triton_ssd.pipeline.request import Request

KEPT_BYTES = 2**25
_OWN = ("seed", "return_admission")  # the inputs in which choices may differ


class Choices:
    """Keeps the latest requests that have further choices, encoded, so that their memory is known."""

    def __init__(self) -> None:
        self._kept: dict[bytes, bytes] = {}  # the one that was used longest ago first
        self._size = 0
        self._lock = threading.Lock()

    def request(self, answer: str, values: Mapping[str, object], make: Callable[[], Request]) -> Request:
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


def _with_own(request: Request, values: Mapping[str, object]) -> Request:
    sampling, seed = request.sampling, values.get("seed")
    if not sampling.greedy:
        sampling = replace(sampling, seed=seed if isinstance(seed, int) else secrets.randbits(64))
    return replace(request, sampling=sampling, return_admission=bool(values.get("return_admission")))
