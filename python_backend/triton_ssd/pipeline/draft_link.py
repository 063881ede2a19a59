"""Turns stems into calls to the draft. A draft that is down proposes nothing, and nobody waits for it."""

import secrets
from collections.abc import Awaitable, Iterable

from triton_ssd.errors import GenerationError
from triton_ssd.pipeline.caller import PROBE, Caller
from triton_ssd.pipeline.sequence import Sequence
from triton_ssd.pipeline.timeline import Span
from triton_ssd.speculation.evidence import Evidence
from triton_ssd.speculation.mailbox import Mailbox
from triton_ssd.speculation.messages import DraftCall, DraftReply, Proposal, SequenceId, Stem, Update


class DraftLink:
    def __init__(self, caller: Caller[DraftCall, DraftReply], mailbox: Mailbox, evidence: Evidence) -> None:
        self.state = caller.state
        self._caller, self._mailbox, self._evidence = caller, mailbox, evidence
        self._number = secrets.randbits(62)  # unlike any that an earlier orchestrator left in the mailbox
        self._seen: dict[SequenceId, int] = {}  # how many tokens of each sequence the draft holds

    def call(self, running: list[Sequence], stems: list[Stem], target_idle: bool) -> Awaitable[list[Proposal]]:
        """Send the stems now, with the tokens that the draft lacks. It closes sequences that are not running."""
        self._seen = {sequence.id: self._seen[sequence.id] for sequence in running if sequence.id in self._seen}
        if self.state.down:
            return _nothing(stems)
        named = {stem.sequence for stem in stems}
        updates = [sequence.update(self._seen.get(sequence.id, 0)) for sequence in running if sequence.id in named]
        self._seen |= {update.sequence: update.length for update in updates}
        spans = [
            timeline.drafting(each.decoding, target_idle, [stem for stem in stems if stem.sequence == each.id])
            for each in running
            if (timeline := each.record.timeline) and each.id in named
        ]
        typical = target_idle or all(sequence.decoding for sequence in running)  # A prefill's time is no evidence.
        pending = self._send(self._seen, updates, stems, target_idle, spans)
        return self._proposals(pending, stems, typical, overlapped=not target_idle)

    def holds_more_than(self, running: list[Sequence]) -> bool:
        return bool(self._seen.keys() - {sequence.id for sequence in running})

    def keep_only(self, stems: Iterable[int]) -> None:
        """Tell the unanswered call which of its stems are still wanted."""
        self._mailbox.post(self._number, stems)

    def _send(
        self,
        live: Iterable[SequenceId],
        updates: list[Update],
        stems: list[Stem],
        target_idle: bool = False,
        spans: Iterable[Span] = (),
    ) -> Awaitable[DraftReply]:
        self._number += 1
        call = DraftCall(self._number, tuple(live), tuple(updates), tuple(stems), target_idle)
        return self._caller.send(call, tuple(spans))

    async def _proposals(
        self, pending: Awaitable[DraftReply], stems: list[Stem], typical: bool, overlapped: bool
    ) -> list[Proposal]:
        try:
            reply = _checked(await pending, stems)
        except Exception as error:
            # A slow draft keeps what it has read, or it might never get through a long prompt.
            if not self._caller.unanswered:
                self._seen = {}
            self._caller.mark_down(error, "requests go on without speculation", self._probe)
            return await _nothing(stems)
        for sequence in reply.lost:
            self._seen.pop(sequence, None)
        if typical:
            self._evidence.drafted(stems, reply, self.state.latest_seconds, overlapped)
        return list(reply.proposals)

    async def _probe(self) -> None:
        if not self._seen:
            stems = [Stem(PROBE.sequence, (), steps=1, top_n=1)]
            _checked(await self._send([PROBE.sequence], [PROBE], stems), stems)
        live = None
        while live != self._seen.keys():  # A sequence may end during the call, and no other call would close it.
            live = set(self._seen)
            _checked(await self._send(live, [], []), [])


async def _nothing(stems: list[Stem]) -> list[Proposal]:
    return [Proposal()] * len(stems)


def _checked(reply: DraftReply, stems: list[Stem]) -> DraftReply:
    """Any tokens will do, as the target checks them. The shape must be right, as prediction relies on it."""
    if len(reply.proposals) != len(stems) or not all(map(_fits, reply.proposals, stems)):
        raise GenerationError("its reply does not fit the call")
    return reply


def _fits(proposal: Proposal, stem: Stem) -> bool:
    if not all(draw.plausible for draw in proposal.draws):
        return False
    return len(proposal.candidates) <= len(proposal.tokens) <= stem.steps and all(
        candidates and all(0 <= chance <= 1 for chance in candidates.values()) for candidates in proposal.candidates
    )
