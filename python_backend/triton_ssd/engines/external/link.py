"""The socket between us and the first rank of an engine's workers, and what crosses it."""

import os
import pickle
import select
import shutil
import socket
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client, Connection
from typing import NamedTuple

from triton_ssd.sampling.acceptance import Candidates
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import Logprobs, PromptLogprobs
from triton_ssd.speculation.paths import Tokens

_SILENCE_SECONDS = 600


class Job(NamedTuple):
    tokens: Tokens
    sampling: Sampling
    steps: int  # the most tokens that it adds
    wants_candidates: bool = False  # A draft needs the likeliest tokens beside each pick.
    skip_prefix_cache: bool = False  # A cached prefix may hold a NaN.


Order = tuple[int, Tokens]  # the length of a sequence, and the proposal that continues it


class Orders(NamedTuple):
    """The orders for the next step. Each message replaces the last, so one that comes late or twice does no harm."""

    issued: float  # A tag up to this number is closed, unless it is listed.
    open: Mapping[int, Order | None]

    def closes(self, tag: int) -> bool:
        return tag <= self.issued and tag not in self.open

    def awaits(self, tag: int, length: int) -> bool:
        """Whether the job's order is yet to come. After one for a greater length none will: the engine lost tokens."""
        order = self.open.get(tag)
        return not self.closes(tag) and (order is None or order[0] < length)

    def proposal(self, tag: int, length: int) -> Tokens:
        ordered_at, proposal = self.open.get(tag) or (None, ())
        return proposal if ordered_at == length else ()


class StepOutput(NamedTuple):
    """What one step did for one request. It has no object for each token, since those would slow every round."""

    length: int  # before the step
    picks: Tokens | None  # None during the prefill, and empty if the next row was unusable
    cached: int = 0  # tokens of the prompt that came from the prefix cache
    logprobs: tuple[Logprobs, ...] = ()  # for each pick, if the request asks
    candidates: tuple[Candidates, ...] = ()  # for each pick, if the job asks
    forced: Tokens = ()  # what must follow the last pick. Only a target's step tells.
    dead_end: str = ""  # why the next row allowed no token, if the request's own settings are the cause
    error: str = ""  # Our part of the step failed, so every request in it has this.
    scores: PromptLogprobs | None = None  # of the prompt. They come with the first picks, if the request asks.

    @property
    def tokens(self) -> Tokens:
        return self.picks or ()


Report = dict[int, StepOutput]  # by tag. An empty one tells of a step in which no request could run.


class Ended(NamedTuple):
    tag: int
    error: str


class Link:
    """The session's end of the socket. Messages are pickled, so it is in a folder that only this user can enter."""

    def __init__(self, engine: str, within: str | None = None) -> None:
        self.folder = tempfile.mkdtemp(prefix="triton-ssd-link-", dir=within)
        self._engine = engine
        self._listener = socket.socket(socket.AF_UNIX)
        with _address(self.folder) as address:
            self._listener.bind(address)
        self._listener.listen(1)
        self._worker: Connection | None = None

    def send(self, orders: Orders) -> None:
        if self._worker:
            with suppress(OSError):  # `receive` tells of a dead worker.
                self._worker.send(orders)

    def receive(self, unless: Connection) -> Report | None:
        """The next report, or None if `unless` has a message first. A report that was sent earlier always wins."""
        source = self._worker or self._listener
        if not (ready := _readable([source, unless], _SILENCE_SECONDS)):
            raise TimeoutError(f"{self._engine} has not made a step for {_SILENCE_SECONDS} s")
        if source.fileno() not in ready and not _readable([source], 0):
            return None
        if self._worker is None:
            self._worker = Connection(self._listener.accept()[0].detach())
            self._stop_listening()
        try:
            plain = self._worker.recv()
        except (EOFError, OSError) as error:
            raise ConnectionError(f"{self._engine}'s worker has died") from error
        return {tag: StepOutput._make(fields) for tag, fields in plain.items()}

    def close(self) -> None:
        self._stop_listening()
        if self._worker:
            self._worker.close()

    def _stop_listening(self) -> None:
        self._listener.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def connect(folder: str) -> Connection:
    with _address(folder) as address:
        return Client(address)


def send_plain(connection: Connection, message: object) -> None:
    """Sends one of the messages of every round, which should be made of built-in types.

    After a step the CPU's caches are cold. Named tuples and the connection's own pickler then take twice as long.
    """
    connection.send_bytes(pickle.dumps(message))


def _readable(sources: Iterable[Connection | socket.socket], seconds: float) -> set[int]:
    """The descriptors that can be read. The `wait` of `multiprocessing` takes five times as long."""
    poll = select.poll()
    for source in sources:
        poll.register(source, select.POLLIN)
    return {descriptor for descriptor, _ in poll.poll(1000 * seconds)}


@contextmanager
def _address(folder: str) -> Iterator[str]:
    """A socket's path can have 107 bytes, and TMPDIR alone may have more."""
    descriptor = os.open(folder, os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)
