"""What lookup does beside the rounds: it indexes prompts and predictions, and keeps the answers that have ended."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing

from triton_ssd.pipeline.request import MAX_LABEL_CHARS, Request
from triton_ssd.speculation.lookup.answers import AnswerStore
from triton_ssd.speculation.lookup.ngrams import SLICE
from triton_ssd.speculation.lookup.search import Search
from triton_ssd.speculation.lookup.source import Lookup
from triton_ssd.speculation.paths import Tokens

# Without this pause between two slices, the threads that call the models would have to wait for the GIL.
_PAUSE_SECONDS = 0.001


class Indexer:
    """Runs jobs on the event loop, a slice at a time. A job yields each step's work in tokens.

    The jobs take turns, so a long prompt holds up nobody else's. All ended answers together are one job.
    """

    def __init__(self, memory: int) -> None:
        self.answers = AnswerStore(memory)
        self._jobs = deque[Iterator[int]]()
        self._ended = deque[Iterator[int]]()  # The store takes one answer at a time.

    def add(self, job: Iterator[int]) -> None:
        if not self._jobs:
            asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._work)
        self._jobs.append(job)

    def keep(self, tenant: str, salt: str, answer: Sequence[int]) -> None:
        if not self._ended:
            self.add(self._keeping())
        self._ended.append(self.answers.add(tenant, salt, answer))

    def _keeping(self) -> Iterator[int]:
        try:
            while self._ended:
                yield from self._ended[0]
                self._ended.popleft()
        finally:
            self._ended.clear()  # After a failure, the next answer starts this job again.

    def _work(self) -> None:
        done = 0
        try:
            while self._jobs and done < SLICE:
                if (work := next(self._jobs[0], None)) is None:
                    self._jobs.popleft()
                else:
                    done += work
                    self._jobs.rotate(-1)
        finally:  # A job that has raised counts as finished in the next slice, and the others go on.
            if self._jobs:
                asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._work)


class RequestLookup:
    """One request's lookup. It takes no memory until its first round, and none once `on_end` has closed."""

    def __init__(
        self, indexer: Indexer, request: Request, tokens: Sequence[int], max_length: int, on_end: ExitStack
    ) -> None:
        self._indexer, self._request, self._tokens, self._max_length = indexer, request, tokens, max_length
        # Without the front door, a tenant's name may have any length. The salt has a hash of all of it.
        self._owner = request.tenant[:MAX_LABEL_CHARS], request.sampling.cache_salt
        self._search: Search | None = None
        self._on_end = on_end
        on_end.callback(self._end)

    def find(self, count: int, shortest: int, forced: Tokens) -> Lookup | None:
        """See `Search.lookup`. A call during the prefill finds nothing, but starts the indexing."""
        if not shortest:
            return None
        request, indexer = self._request, self._indexer
        if self._search is None:
            self._search = Search(self._tokens, len(request.prompt), self._max_length, request.prediction)
            indexer.add(self._on_end.enter_context(closing(self._search.indexing())))
        answers = indexer.answers.segments(*self._owner) if request.lookup_answers else ()
        return self._search.lookup(count, shortest, forced, answers)

    def _end(self) -> None:
        self._search = None
        answer = self._tokens[len(self._request.prompt) :]
        if self._request.lookup_answers and len(answer) > 1:  # A first token comes from the prefill, with no lookup.
            self._indexer.keep(*self._owner, answer)
