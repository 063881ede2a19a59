"""The words of the algorithm, and the calls that carry them to the draft and the target.

A *proposal* is up to K drafted tokens, where K is the *lookahead*. A *round* verifies one proposal, and ends
in an *outcome*. A *branch* is a proposal drafted ahead for one guessed outcome, and grows from a *stem*: the tokens
that this outcome would add to its sequence.

One call carries all sequences, and only token ids and short top-N lists are in it, never a row of logits.
"""

from dataclasses import dataclass, field
from enum import StrEnum

from triton_ssd.sampling.acceptance import Draws
from triton_ssd.sampling.settings import Sampling

MAX_LOOKAHEAD = 32
MAX_BRANCHES = 256

SequenceId = str
Tokens = tuple[int, ...]
Candidates = dict[int, float]  # the draft's top-N at one position: token -> probability


class Mode(StrEnum):
    AUTO = "auto"  # whichever of the others the policy expects to be fastest, round by round
    AR = "ar"  # the target alone
    SD = "sd"  # draft and target take turns
    SSD = "ssd"  # the draft works on branches while the target verifies


@dataclass(frozen=True, slots=True)
class Proposal:
    """candidates[i] ranks the tokens that could follow tokens[:i]. `ssd` and an adaptive lookahead ask for them."""

    tokens: Tokens = ()
    candidates: tuple[Candidates, ...] = ()
    draws: Draws = ()  # under the rejection rule: each token with the q that it was drawn from

    def cut(self, length: int) -> "Proposal":
        # One more list of candidates than tokens: the last predicts the bonus token after full acceptance.
        # One more draw too, which decides that token. So a cut may look at the first token that it removes.
        return Proposal(self.tokens[:length], self.candidates[: length + 1], self.draws[: length + 1])

    def sure(self, confidence: float) -> int:
        """For how many tokens the draft stays that sure of being accepted. It never looks at which were drawn."""
        reach = 1.0
        for length, candidates in enumerate(self.candidates):
            reach *= max(candidates.values())
            if reach < confidence:
                return length
        return len(self.tokens)


@dataclass(frozen=True, slots=True)
class Logprobs:
    """The target's own log-probabilities at one position, before any sampling setting."""

    picked: float
    top: tuple[tuple[int, float], ...] = ()  # (token, log-probability), the likeliest first


@dataclass(frozen=True, slots=True)
class Outcome:
    """The target kept `accepted` drafted tokens, and then picked `bonus` itself."""

    accepted: int
    bonus: int
    ends: bool = False  # set by the orchestrator, which decides every stop
    logprobs: tuple[Logprobs, ...] = field(default=(), compare=False)  # for each token, if the request asks
    cached: int = field(default=0, compare=False)  # in the first outcome after an open: tokens whose KV was reused

    def tokens(self, proposal: Tokens) -> Tokens:
        return (*proposal[: self.accepted], self.bonus)


@dataclass(frozen=True, slots=True)
class Update:
    """Brings a callee's copy of a sequence up to date. The orchestrator's token list is the only truth."""

    sequence: SequenceId
    round: int
    length: int
    tail: Tokens  # the tokens that the callee has not seen
    sampling: Sampling | None  # needed only by an update that opens
    max_length: int

    @property
    def opens(self) -> bool:
        return len(self.tail) == self.length


@dataclass(frozen=True, slots=True)
class VerifyCall:
    """Every open sequence is in every call: the target closes those that are left out."""

    updates: tuple[Update, ...] = ()
    proposals: tuple[Tokens, ...] = ()  # one for each update
    draft_idle: bool = False  # the target may borrow the draft's cores
    draws: dict[SequenceId, Draws] = field(default_factory=dict)  # under the rejection rule


@dataclass(frozen=True, slots=True)
class Verdict:
    """If it says nothing at all, the target has lost the sequence and asks for a recompute."""

    sequence: SequenceId
    round: int
    outcome: Outcome | None = None
    error: str = ""
    reading: bool = False  # The target holds the sequence but has more of it to read, and ignored the proposal.
    spare_kv: int = 0  # while reading: tokens whose KV the next round will not store yet


@dataclass(frozen=True, slots=True)
class KvUsage:
    """In tokens. What is neither in use nor reusable is free."""

    total: int = 0  # The open sequences and their proposals must fit in this.
    in_use: int = 0
    reusable: int = 0  # of closed sequences, kept for requests with the same prefix
    page_tokens: int = field(default=0, compare=False)  # Stored prefixes are shared in pages of this size. 0: never.


@dataclass(frozen=True, slots=True)
class VerifyReply:
    verdicts: tuple[Verdict, ...]
    kv: KvUsage = KvUsage()
    pass_seconds: float = field(default=0.0, compare=False)  # of this call, spent in the model itself


@dataclass(frozen=True, slots=True)
class Stem:
    """Asks the draft for `steps` tokens after a sequence and `tokens`, with `top_n` candidates at each."""

    sequence: SequenceId
    tokens: Tokens
    steps: int
    top_n: int = 0
    confidence: float = 0.0  # An engine may stop after the first token that is not `Proposal.sure`.


@dataclass(frozen=True, slots=True)
class DraftCall:
    number: int  # names this call in the mailbox
    live: tuple[SequenceId, ...]  # the draft closes every other sequence
    updates: tuple[Update, ...] = ()
    stems: tuple[Stem, ...] = ()
    target_idle: bool = False  # the draft may borrow the target's cores


@dataclass(frozen=True, slots=True)
class DraftReply:
    proposals: tuple[Proposal, ...]  # one for each stem; any of them may be short or empty
    lost: tuple[SequenceId, ...] = ()  # sequences that need a recompute
    kv: KvUsage = KvUsage()
    pass_seconds: float = field(default=0.0, compare=False)  # of this call, spent in the model itself
