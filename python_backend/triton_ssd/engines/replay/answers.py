"""What the real draft says at any node of a recorded prompt. It runs only for a node that no earlier run has had.

A recording's answers are a cache, in an SQLite file that several simulations may use at once. A node's key is a hash
of all its tokens after the prompt, so it is the same whichever of them have been committed.
"""

import hashlib
import logging
import os
import sqlite3
import struct
from array import array
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from triton_ssd.engines.interface import DraftEngine
from triton_ssd.engines.loading import load_draft
from triton_ssd.engines.planning.devices import other_model
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.engines.replay.recording import Recording
from triton_ssd.sampling.acceptance import Candidates, Expansion
from triton_ssd.speculation.growth import expand_once
from triton_ssd.speculation.messages import SequenceId
from triton_ssd.speculation.paths import Tokens

logger = logging.getLogger(__name__)

Row = tuple[SequenceId, Tokens]  # a node of a sequence, by its path

_KEY_BYTES = 12
_CANDIDATE = struct.Struct("<id")  # a token and its probability
_MOST_ANSWERS = 100_000  # A file holds no more than this, since every request reads the whole of its file.


class _Answers:
    """The answers of one recording. They stay packed, which keeps them small and away from the garbage collector."""

    def __init__(self, file: bytes) -> None:
        self.packed: dict[bytes, bytes] = {}
        self._file = file
        try:
            with closing(self._connect()) as database:
                self.packed = dict(database.execute("SELECT key, candidates FROM answers"))
            os.utime(file)  # The files that were used longest ago are the first to be deleted.
        except (sqlite3.Error, OSError):
            with suppress(OSError):  # A damaged file is started again.
                Path(os.fsdecode(file)).unlink()

    def add(self, answers: dict[bytes, Candidates]) -> None:
        packed = {key: b"".join(_CANDIDATE.pack(*each) for each in own.items()) for key, own in answers.items()}
        self.packed |= packed
        if not self._file or len(self.packed) > _MOST_ANSWERS:
            return
        try:
            with closing(self._connect()) as database, database:
                database.executemany("INSERT OR IGNORE INTO answers VALUES (?, ?)", packed.items())
        except sqlite3.Error as error:
            logger.warning("cannot keep the draft's answers, so the next run computes them again: %s", error)
            self._file = b""

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._file)
        database.execute("PRAGMA synchronous = OFF")
        database.execute("CREATE TABLE IF NOT EXISTS answers (key BLOB PRIMARY KEY, candidates BLOB) WITHOUT ROWID")
        return database


class _Sequence:
    def __init__(self, recording: Recording, tokens: Tokens, max_length: int) -> None:
        self.recording, self.tokens, self.max_length = recording, tokens, max_length
        self.answers: _Answers | None = None  # They are read from disk at the first miss.
        self._hash = hashlib.blake2b(array("i", tokens[len(recording.prompt) :]), digest_size=_KEY_BYTES)

    def extend(self, tokens: Tokens) -> None:
        self.tokens += tokens
        self._hash.update(array("i", tokens))

    def key(self, path: Tokens) -> bytes:
        node = self._hash.copy()
        node.update(array("i", path))
        return node.digest()

    def recall(self, path: Tokens) -> Expansion | None:
        packed = self.answers and self.answers.packed.get(self.key(path))
        return Expansion(dict(_CANDIDATE.iter_unpack(packed))) if packed else None


class DraftAnswers:
    """Only `compute` touches the real draft or the disk, so only it needs the clock to be paused."""

    def __init__(self, draft: DraftEngine) -> None:
        self._draft = draft
        self._open: dict[SequenceId, _Sequence] = {}
        self._in_draft: dict[SequenceId, int] = {}  # how many tokens of each sequence the real draft holds
        self._closed: list[tuple[SequenceId, _Sequence]] = []  # Freeing these takes time, so `compute` does it.

    def open(self, sequence: SequenceId, recording: Recording, tokens: Tokens, max_length: int) -> None:
        self._open[sequence] = _Sequence(recording, tokens, max_length)

    def extend(self, sequence: SequenceId, tokens: Tokens) -> None:
        self._open[sequence].extend(tokens)

    def close(self, sequence: SequenceId) -> None:
        if (held := self._open.pop(sequence)).answers:
            self._closed.append((sequence, held))

    def shutdown(self) -> None:
        self._draft.shutdown()

    def recall(self, rows: Iterable[Row]) -> list[Expansion | None]:
        """None stands for a row that is not in memory."""
        return [self._open[sequence].recall(path) for sequence, path in rows]

    def compute(self, rows: Sequence[Row]) -> list[Expansion | None]:
        """None stands for a row that the real draft cannot run either, such as one past its context."""
        for sequence, _ in self._closed:
            if self._in_draft.pop(sequence, None):
                self._draft.close(sequence)
        self._closed.clear()
        for sequence, _ in rows:
            held = self._open[sequence]
            held.answers = held.answers or _Answers(held.recording.answers_file)
        # A draft that is short of KV runs only some of the rows in a call.
        while (missing := self._missing(rows)) and self._run(missing):
            pass
        return self.recall(rows)

    def _missing(self, rows: Sequence[Row]) -> dict[SequenceId, list[Tokens]]:
        paths: dict[SequenceId, list[Tokens]] = {}
        for (sequence, path), expansion in zip(rows, self.recall(rows), strict=True):
            if expansion is None:
                paths.setdefault(sequence, []).append(path)
        return paths

    def _run(self, paths: dict[SequenceId, list[Tokens]]) -> bool:
        """Says whether the real draft has answered any of them."""
        for sequence in paths:
            self._catch_up(sequence)
        with other_model(idle=True):  # The simulated target only sleeps, so the real draft gets its cores too.
            result = self._draft.grow(expand_once(paths), stopped=lambda: False)
        for sequence, expansions in result.expansions.items():
            held = self._open[sequence]
            assert held.answers is not None  # `compute` has read them.
            held.answers.add({held.key(path): expansion.candidates for path, expansion in expansions.items()})
        return any(path in result.expansions.get(sequence, ()) for sequence, own in paths.items() for path in own)

    def _catch_up(self, sequence: SequenceId) -> None:
        held = self._open[sequence]
        if sequence not in self._in_draft:
            self._draft.open(sequence, held.tokens, held.recording.sampling, held.max_length)
        elif new_tokens := held.tokens[self._in_draft[sequence] :]:
            self._draft.extend(sequence, new_tokens)
        self._in_draft[sequence] = len(held.tokens)


def load_answers(plan: EnginePlan) -> DraftAnswers:
    """The real draft has no shortlist, as on a GPU, and catches up with any number of tokens in one call."""
    return DraftAnswers(load_draft(replace(plan.with_capacity(prefill_chunk=None), shortlists=False)))
