"""Closes a thought that has had its budget of tokens.

What a row allows follows from the answer's tokens before it, and from nothing else. So no draft, mode or recompute
changes the text. A marker may be one token, several, or a part of one, so this follows the tokens' bytes.

A token counts if it has a byte between the thought's markers, or stands between them and has none.
"""

import codecs
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_ssd.sampling.settings import Place, ThoughtBudget
from triton_ssd.sampling.vocabulary import Tokens, Vocabulary

Mask = NDArray[np.bool_]  # [token]: those that are allowed


class _State(NamedTuple):
    place: Place
    counted: int = 0  # tokens of thought
    held: tuple[str, ...] = ()  # the text of the latest tokens, if it may end in the start of a marker
    unfinished: bytes = b""  # the first bytes of a character
    due: bytes = b""  # what the answer must go on with


class BudgetKeeper:
    """One sequence's place in its thought. A `suffix` continues the committed tokens for one row only."""

    def __init__(self, budget: ThoughtBudget, vocabulary: Vocabulary) -> None:
        self._budget, self._vocabulary = budget, vocabulary
        self._endings = budget.closings + budget.breaks
        self._markers = "\0".join((*budget.openings, *self._endings, *budget.reopenings)).encode()
        self._barred = tuple(each.encode() for each in budget.barred)
        self._states: dict[Tokens, _State] = {(): self._with_due(_State(budget.start))}  # by suffix

    @property
    def is_over(self) -> bool:
        """Whether it leaves all further rows alone."""
        state = self._states[()]
        return state.place is Place.TEXT and not (state.due or self._budget.reopenings)

    def is_near(self, ahead: int) -> bool:
        """Whether it is likely to act within `ahead` tokens."""
        state = self._states[()]
        return bool(state.due) or (state.place is not Place.TEXT and self._left(state) <= ahead)

    def extend(self, tokens: Tokens) -> None:
        state = self._states[()]
        for token in tokens:
            state = self._after(state, token)
        self._states = {(): state}

    def acts(self, suffix: Tokens) -> bool:
        """Whether it narrows the row after this suffix."""
        return self.closes(suffix) or self._at(suffix).place is Place.AFTER_CUT

    def closes(self, suffix: Tokens) -> bool:
        """Whether the next token must be part of the thought's ending."""
        state = self._at(suffix)
        return bool(state.due) or (state.place is Place.THOUGHT and self._left(state) <= 0)

    def narrowed(self, suffix: Tokens, possible: Mask) -> Mask:
        """The tokens that it allows in a row on which it `acts`. If none is possible, it allows all that are."""
        state, vocabulary = self._at(suffix), self._vocabulary
        if state.due:
            wanted = _among(vocabulary.starts_of(state.due), possible)[:1]
        elif state.place is Place.THOUGHT:
            wanted = _among(vocabulary.within_character(state.unfinished), possible)
        else:
            barred = vocabulary.completing("".join(state.held).encode(), self._barred)
            allowed = possible.copy()
            allowed[_among(barred, possible)] = False
            return allowed if allowed.any() else possible
        allowed = np.zeros_like(possible)
        allowed[wanted] = True
        return allowed if wanted else possible

    def forced(self, suffix: Tokens) -> Tokens:
        """What is left of the thought's ending, if that has begun and its usual tokens are possible."""
        due = self._at(suffix).due
        tokens = []
        while due and (starts := self._vocabulary.starts_of(due)):
            tokens.append(starts[0])
            due = due.removeprefix(self._vocabulary.spell(starts[0]))
        return tuple(tokens)

    def _at(self, suffix: Tokens) -> _State:
        """The state after a suffix. A proposal's rows share their paths, so each adds one token to a known state."""
        if suffix not in self._states:
            self._states[suffix] = self._after(self._at(suffix[:-1]), suffix[-1])
        return self._states[suffix]

    def _left(self, state: _State) -> int:
        return self._budget.tokens - state.counted - (len(state.held) if state.place is Place.THOUGHT else 0)

    def _after(self, state: _State, token: int) -> _State:
        spelt = self._vocabulary.spell(token)
        rest = state.due.removeprefix(spelt) if state.due.startswith(spelt) else b""
        if self._vocabulary.is_special(token) and spelt not in self._markers:
            spelt = b""  # The answer's text leaves it out.
        text, length = codecs.utf_8_decode(state.unfinished + spelt, "replace", False)
        unfinished = (state.unfinished + spelt)[length:]
        read = self._in_thought(state, text) if state.place is Place.THOUGHT else self._outside(state, text)
        return self._with_due(read._replace(unfinished=unfinished, due=rest))

    def _outside(self, state: _State, piece: str) -> _State:
        budget, text = self._budget, "".join(state.held) + piece
        if state.place is Place.TEXT:
            if found := _first(text, budget.reopenings):
                return self._opened(state, text[found.stop :])
            return state._replace(held=(text[_partial_start(text, budget.reopenings) :],))
        markers = budget.openings if state.place is Place.BEFORE else budget.barred
        text = text.lstrip()
        if state.place is Place.BEFORE and (found := _first(text, markers)) and found.start == 0:
            return self._opened(state, text[found.stop :])
        if any(each.startswith(text) for each in markers):
            return state._replace(held=(text,))
        return self._outside(state._replace(place=Place.TEXT, held=()), text)

    def _opened(self, state: _State, rest: str) -> _State:
        """`rest` is what the opening's last token has beyond it."""
        state = state._replace(place=Place.THOUGHT, held=())
        return self._in_thought(state, rest) if rest else state

    def _in_thought(self, state: _State, piece: str) -> _State:
        budget, pieces = self._budget, (*state.held, piece)
        text, ends = "".join(pieces), list(accumulate(map(len, pieces)))
        if found := _first(text, self._endings):
            counted = state.counted + sum(start < found.start for start in (0, *ends[:-1]))
            place = Place.AFTER_CUT if state.due else Place.TEXT
            if budget.reopenings:
                place = Place.BEFORE
            return self._outside(_State(place, counted), text[found.stop :])
        partial = _partial_start(text, self._endings)
        settled = sum(end <= partial for end in ends)
        return state._replace(counted=state.counted + settled, held=pieces[settled:])

    def _with_due(self, state: _State) -> _State:
        """Make the closing due once the budget is spent. A character or a closing that is begun is finished first."""
        if state.due or state.place is not Place.THOUGHT or (left := self._left(state)) > 1:
            return state
        if state.unfinished and self._vocabulary.within_character(state.unfinished):
            return state
        budget, text = self._budget, "".join(state.held)
        begun = text[_partial_start(text, budget.closings) :]
        if left == 1 and (begun or not budget.lead):
            return state
        closing = next(each for each in budget.closings if each.startswith(begun)).removeprefix(begun)
        return state._replace(due=f"{'' if begun else budget.lead}{closing}{budget.sequel}".encode())


def _among(tokens: Tokens, possible: Mask) -> list[int]:
    return [token for token in tokens if token < len(possible) and possible[token]]


def _first(text: str, markers: tuple[str, ...]) -> range | None:
    """The characters of the first marker in the text. Of two that start alike, the longer wins."""
    found = [range(start, start + len(each)) for each in markers if (start := text.find(each)) >= 0]
    return min(found, key=lambda each: (each.start, -each.stop), default=None)


def _partial_start(text: str, markers: tuple[str, ...]) -> int:
    """The first index from which the rest of the text is the start of a marker, or else the text's length."""
    starts = (at for at in range(len(text)) for each in markers if text[at] == each[0] and each.startswith(text[at:]))
    return next(starts, len(text))
