"""The socket between an engine and the first rank of its TensorRT-LLM worker, and what crosses it."""

import os
import shutil
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Client, Connection, wait
from typing import NamedTuple

from triton_ssd.sampling.acceptance import Candidates
from triton_ssd.speculation.messages import Logprobs
from triton_ssd.speculation.paths import Tokens

_SILENCE_SECONDS = 600


class Order(NamedTuple):
    length: int  # of the sequence that the proposal continues
    proposal: Tokens


class Orders(NamedTuple):
    """To the drafter. Each replaces the last, so one that comes late or twice does no harm."""

    issued: float  # A tag up to this number is closed, unless it is listed.
    open: Mapping[int, Order | None]

    def closes(self, tag: int) -> bool:
        return tag <= self.issued and tag not in self.open

    def proposal(self, tag: int, length: int) -> Tokens | None:
        """None if it is yet to come."""
        order = self.open.get(tag)
        return order.proposal if order and order.length == length else None


class Pick(NamedTuple):
    token: int
    logprobs: Logprobs | None = None
    candidates: Candidates | None = None
    forced: Tokens = ()  # what must follow it. Only the last pick of a target's step tells.


class Progress(NamedTuple):
    """What one step did for one request."""

    length: int  # before the step
    picks: tuple[Pick, ...] | None  # None while it reads the prompt. Empty if its next row was unusable.
    cached: int = 0


Report = dict[int, Progress]  # by tag


class Ended(NamedTuple):
    tag: int
    error: str


class Link:
    """The engine's end. Messages are pickled, so the socket is in a folder that only this user can enter."""

    def __init__(self) -> None:
        self.folder = tempfile.mkdtemp(prefix="triton-ssd-link-")
        self._listener = socket.socket(socket.AF_UNIX)
        with _address(self.folder) as address:
            self._listener.bind(address)
        self._listener.listen(1)
        self._worker: Connection | None = None
        self._endings, self._announcer = Pipe(duplex=False)
        self._announcing = threading.Lock()

    def send(self, orders: Orders) -> None:
        if self._worker:
            with suppress(OSError):  # `receive` tells of a dead worker.
                self._worker.send(orders)

    def announce(self, ended: Ended) -> None:
        """From any thread."""
        with self._announcing, suppress(OSError):
            self._announcer.send(ended)

    def receive(self) -> Report | Ended:
        """The worker reports a step before TensorRT-LLM responds, so a request's reports all come before its end."""
        source = self._worker or self._listener
        if not wait([source, self._endings], _SILENCE_SECONDS):
            raise TimeoutError(f"TensorRT-LLM has not made a step for {_SILENCE_SECONDS} s")
        if not wait([source], 0):
            ended: Ended = self._endings.recv()
            return ended
        if self._worker is None:
            self._worker = Connection(self._listener.accept()[0].detach())
            self._stop_listening()
        try:
            report: Report = self._worker.recv()
        except (EOFError, OSError) as error:
            raise RuntimeError("TensorRT-LLM's worker has died") from error
        return report

    def close(self) -> None:
        self._stop_listening()
        self._endings.close()
        with self._announcing:
            self._announcer.close()
        if self._worker:
            self._worker.close()

    def _stop_listening(self) -> None:
        self._listener.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def connect(folder: str) -> Connection:
    with _address(folder) as address:
        return Client(address)


@contextmanager
def _address(folder: str) -> Iterator[str]:
    """A socket's path can have 107 bytes, and TMPDIR alone may have more."""
    descriptor = os.open(folder, os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)
