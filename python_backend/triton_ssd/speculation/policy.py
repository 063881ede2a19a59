"""The policy: of the tactics that a request's controls leave open, the one with the best forecast."""

from dataclasses import dataclass

from triton_ssd.speculation.controls import DEFAULT_BRANCHES, DEFAULT_LOOKAHEAD, Controls
from triton_ssd.speculation.evidence import Evidence
from triton_ssd.speculation.fallback import FALLBACKS, Fallback
from triton_ssd.speculation.forecast import Forecast
from triton_ssd.speculation.messages import Mode
from triton_ssd.speculation.ngram import LONGEST_MATCH, SHORTEST_MATCH
from triton_ssd.speculation.spread import Spread
from triton_ssd.speculation.tactic import Tactic

_LOOKAHEADS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16)
_BRANCHES = (1, 2, 4, 8, 12, 16, 24, 32, 48)
_PATIENCE = 0.25  # seconds of verification for which a choice stands, since choosing takes a millisecond or two
_MARGIN = 1.02  # what a mode must gain over a simpler one


@dataclass(frozen=True)
class Choice:
    """A tactic, and why."""

    tactic: Tactic
    batch: int
    speeds: dict[Mode, float | None]  # in tokens a second, for each mode at its best. None if it is not measured.
    acceptance: float
    needs_match: bool  # an n-gram match: to propose it, or to learn whether that would pay

    def __str__(self) -> str:
        speeds = ", ".join(
            f"{mode} not measured" if speed is None else f"{mode} {speed:.1f}" for mode, speed in self.speeds.items()
        )
        return f"{self.tactic} (batch {self.batch}, acceptance {self.acceptance:.2f}; expected tokens/s: {speeds})"


class Policy:
    def __init__(self, ceiling: int, cache_capacity: int, has_draft: bool) -> None:
        self.evidence = Evidence()
        self._ceiling, self._cache_capacity, self._has_draft = ceiling, cache_capacity, has_draft
        self._choices: dict[tuple[Controls, int], Choice] = {}
        self._due = 0.0

    def choose(self, controls: Controls, batch: int) -> Choice:
        """For a sequence in a batch of that size. A choice is kept until there is enough new evidence."""
        too_many = len(self._choices) > 2 * batch + len(Mode)  # Each request may bring controls of its own.
        if self.evidence.seconds > self._due or too_many:
            self.evidence.fit()
            self._choices.clear()
            self._due = self.evidence.seconds + min(_PATIENCE, self.evidence.seconds / 8)  # Early rounds teach most.
        if (controls, batch) not in self._choices:
            self._choices[controls, batch] = self._choose(controls, batch)
        return self._choices[controls, batch]

    def _choose(self, controls: Controls, batch: int) -> Choice:
        """The best tactic of each mode, and then the best of those. Simpler modes come first."""
        forecast = Forecast(self.evidence, batch, self._cache_capacity)
        modes = [Mode.AR, Mode.SD, Mode.SSD] if controls.mode == Mode.AUTO else [controls.mode or Mode.AR]
        rivals = [self._best(mode, controls, forecast) for mode in (modes if self._has_draft else [Mode.AR])]
        rated = [self._with_copying(rival, controls, forecast) for rival in rivals]
        _, tactic = max((speed / _MARGIN**rank, rival) for rank, (rival, speed) in enumerate(rated))
        tactic = self._adaptive(tactic, controls, batch)
        speeds = {rival.mode: speed if forecast.is_measured(rival) else None for rival, speed in rated}
        learning = controls.mode == Mode.AUTO or controls.fallback == Fallback.AUTO
        needs_match = learning or any(tactic.copy_lengths) or tactic.copy_lookahead > 0
        return Choice(tactic, batch, speeds, self.evidence.acceptance.value, needs_match)

    def _best(self, mode: Mode, controls: Controls, forecast: Forecast) -> Tactic:
        """Improves one control at a time, twice over."""
        if mode == Mode.AR:
            return Tactic()
        options: dict[str, tuple[object, ...]] = {"lookahead": self._lookaheads(controls)}
        tactic = Tactic(mode, confidence=controls.confidence or 0.0, spread=controls.spread or Spread.BEST_FIRST)
        if mode == Mode.SSD:
            auto = controls.mode == Mode.AUTO
            tactic = tactic._replace(branches=controls.branches or DEFAULT_BRANCHES)
            fallback = controls.fallback or (Fallback.AUTO if auto else Fallback.REDRAFT)
            options["fallback"] = tuple(FALLBACKS) if fallback == Fallback.AUTO else (fallback,)
            options["branches"] = _BRANCHES if auto and not controls.branches else (tactic.branches,)
        for name, values in 2 * [*options.items()]:
            tactic = max((tactic._replace(**{name: value}) for value in values), key=forecast.speed)  # type: ignore[arg-type]
        return tactic

    def _lookaheads(self, controls: Controls) -> tuple[int, ...]:
        longest = controls.longest_proposal(self._ceiling)
        if controls.mode != Mode.AUTO or controls.lookahead:
            return (longest,)
        if not (self.evidence.alone.verification or self.evidence.overlapped.verification):
            return (min(longest, DEFAULT_LOOKAHEAD),)  # Nothing is known, so the longest would look free.
        return (*(lookahead for lookahead in _LOOKAHEADS if lookahead < longest), longest)

    def _adaptive(self, tactic: Tactic, controls: Controls, batch: int) -> Tactic:
        """If K tokens are best on average, a further one pays while the draft is as sure as it usually is after K."""
        left_open = controls.mode == Mode.AUTO and controls.lookahead is None and controls.confidence is None
        if not (left_open and tactic.mode == Mode.SD and self.evidence.draft_stops):
            return tactic
        # A whole batch waits for its longest proposal, so a large one gets little slack.
        lookahead = min(tactic.lookahead + 2 * tactic.lookahead // batch, self._ceiling)
        # There an early end saves a row but seldom a step, so it takes more doubt.
        confidence = self.evidence.sureness.value ** (tactic.lookahead + 1 - 1.5 / batch)
        return tactic._replace(lookahead=lookahead, confidence=confidence)

    def _with_copying(self, tactic: Tactic, controls: Controls, forecast: Forecast) -> tuple[Tactic, float]:
        """The tactic with its long matches, and its speed over text that has them as often as the recent text."""
        copies = [self._after_match(length, tactic, controls, forecast) for length in range(LONGEST_MATCH + 1)]
        shares = [share.value for share in self.evidence.match_shares]
        seconds = sum(share / speed for share, (_, speed) in zip(shares, copies, strict=True))
        return tactic._replace(copy_lengths=tuple(tokens for tokens, _ in copies)), 1 / seconds

    def _after_match(self, length: int, tactic: Tactic, controls: Controls, forecast: Forecast) -> tuple[int, float]:
        """How many tokens to copy in place of the draft's after a match of this length, and the speed there."""
        acceptance = self.evidence.after_match[length].value
        # Where copying is right, so is the draft.
        drafting = forecast.speed(tactic, max(acceptance, self.evidence.acceptance.value))
        if (long_match := self._long_match(controls)) is not None:
            longest = controls.longest_proposal(self._ceiling)
            return (longest, forecast.match_speed(acceptance, longest)) if 0 < long_match <= length else (0, drafting)
        if length < SHORTEST_MATCH or tactic.mode == Mode.SSD:  # There a hit is just as instant.
            return 0, drafting
        speed, lookahead = max((forecast.match_speed(acceptance, each), each) for each in self._lookaheads(controls))
        return (lookahead, speed) if speed > drafting else (0, drafting)

    def _long_match(self, controls: Controls) -> int | None:
        """As the user set it, or its default in a fixed mode. None leaves it to the forecast."""
        if controls.long_match is None and controls.mode != Mode.AUTO:
            return 0 if self._has_draft else SHORTEST_MATCH
        return controls.long_match
