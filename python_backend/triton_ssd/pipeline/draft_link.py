"""The speculator's line to the draft. A draft that fails proposes nothing: correctness never depends on it."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Iterable

from triton_ssd.pipeline.callee import Callee
from triton_ssd.pipeline.sequence import Sequence
from triton_ssd.speculation.mailbox import Mailbox
from triton_ssd.speculation.messages import DraftCall, DraftReply, Proposal, SequenceId, Stem

logger = logging.getLogger(__name__)


class DraftLink:
    """At most one call is unanswered at a time."""

    def __init__(self, draft: Callee[DraftCall, DraftReply], mailbox: Mailbox) -> None:
        self._draft, self._mailbox = draft, mailbox
        self._number = secrets.randbits(62)  # unlike any that an earlier orchestrator left in the mailbox
        self._seen: dict[SequenceId, int] = {}  # how many tokens of each sequence the draft holds

    def call(self, running: list[Sequence], stems: list[Stem], target_idle: bool) -> Awaitable[list[Proposal]]:
        """Send the stems now, with the tokens that the draft lacks. It closes sequences that are not running."""
        named = {stem.sequence for stem in stems}
        updates = tuple(sequence.update(self._seen.get(sequence.id, 0)) for sequence in running if sequence.id in named)
        self._seen = {sequence.id: self._seen[sequence.id] for sequence in running if sequence.id in self._seen}
        self._seen |= {update.sequence: update.length for update in updates}
        self._number += 1
        call = DraftCall(self._number, tuple(self._seen), updates, tuple(stems), target_idle)
        return self._proposals(self._draft(call), len(stems))

    def keep_only(self, stems: Iterable[int]) -> None:
        """Tell the unanswered call which of its stems are still wanted."""
        self._mailbox.post(self._number, stems)

    async def release(self) -> None:
        if self._seen:
            await self.call([], [], target_idle=True)

    async def _proposals(self, pending: asyncio.Future[DraftReply], count: int) -> list[Proposal]:
        try:
            reply = await pending
        except Exception as error:
            logger.warning("the draft failed, so this round goes without it: %s", error)
            self._seen = {}
            return [Proposal()] * count
        for sequence in reply.lost:
            self._seen.pop(sequence, None)
        return list(reply.proposals)
