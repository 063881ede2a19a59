"""Finds a request's matches: in its own text, in its prediction, and in the earlier answers of its tenant and salt.

A search looks at a bounded number of places, so its time depends neither on the context nor on the store.
"""

from collections.abc import Generator, Iterable, Sequence
from itertools import cycle, islice
from typing import NamedTuple

from triton_ssd.speculation.lookup.ngrams import BOUNDARY, LONGEST_MATCH, MOST_SLOTS, ORDERS, SLICE, Context, NgramIndex
from triton_ssd.speculation.lookup.source import Lookup, Match
from triton_ssd.speculation.paths import Tokens

# These two are fitted to trial 1 of the dialogues in `benchmarks/rounds/dialogues.py`.
_MATCHES = 8  # from each kind of text. With 4 a round has 3% fewer tokens, and with 16 it has 1% more.
_RANK_DECAY = 0.84  # the weight of each match, relative to the next better one of its text

# These are fitted to edits of this project's files and of those dialogues' JSON. Half or twice any changes about 2%.
_PREDICTION_WEIGHT, _PREDICTION_DECAY = 4.0, 0.25
_FOLLOWED = 8  # A match of this length moves the cursor: the answer is following the prediction there.
_RESUME_TOKENS = 64  # After an edit, it likely resumes this close to the cursor. That gains 6% on JSON, 1% on code.

_RECENT_TOKENS = 4096  # The prompt's last tokens are indexed first, in time for the rounds after a cached prefix.
_RECENT_SLOTS = 2**15  # for those and the answer. A search then finds matches up to about 250,000 tokens back.


class _Occurrence(NamedTuple):
    """A place in an indexed text, before which stand the context's last `length` tokens."""

    length: int
    place: int
    text: NgramIndex

    def continuation(self, count: int) -> tuple[int, Tokens]:
        return self.length, self.text.following(self.place, count)


class Search:
    """One request's search. `tokens` is its own list, which holds the prompt and then grows by the answer."""

    def __init__(self, tokens: Sequence[int], prompt_length: int, max_length: int, prediction: Tokens = ()) -> None:
        self._tokens, self._prompt_length, self._prediction = tokens, prompt_length, prediction
        self._recent_start = max(0, prompt_length - _RECENT_TOKENS)
        self._recent = NgramIndex(min(max_length - self._recent_start, _RECENT_SLOTS))
        self._own = [self._recent]  # The newest segment comes first.
        self._predicted = NgramIndex(min(1 + len(prediction), MOST_SLOTS))
        self._predicted.extend((BOUNDARY, *prediction[:SLICE]))
        self._cursor = 0  # the place in the prediction that the answer has followed it to

    def indexing(self) -> Generator[int, None, None]:
        """Index the prompt and the prediction in short steps. Each yields its work, in tokens."""
        while self._recent_start + len(self._recent) < self._prompt_length:
            yield self._catch_up()
        yield from self._predicted.fill(self._prediction, SLICE)
        for end in range(self._recent_start, 0, -MOST_SLOTS):
            self._own.append(NgramIndex(min(end, MOST_SLOTS)))
            yield from self._own[-1].fill(self._tokens, max(0, end - MOST_SLOTS), end)

    def lookup(self, count: int, shortest: int, forced: Tokens, answers: Sequence[NgramIndex]) -> Lookup | None:
        """Matches of at least `shortest` tokens, for paths of `count` tokens. A `shortest` of 0 finds none.

        It goes by the text as it will be after the `forced` tokens.
        """
        if (count := count - len(forced)) <= 0 or not shortest:
            return None
        self._catch_up()
        start = max(0, len(self._tokens) - LONGEST_MATCH)
        matches = self._in_own_text(Context((*self._tokens[start:], *forced)), count, shortest, forced)
        if answers or self._prediction:  # Those texts have no prompt, so only the answer so far can match them.
            answer = Context((BOUNDARY, *self._tokens[max(start, self._prompt_length) :], *forced))
            matches += _weighted(each.continuation(count) for each in _longest(answers, answer, shortest))
            matches += self._in_prediction(answer, count, shortest)
        return Lookup(tuple(matches), len(forced)) if matches else None

    def _catch_up(self) -> int:
        start = self._recent_start + len(self._recent)
        tokens = self._tokens[start : start + SLICE]
        self._recent.extend(tokens)
        return len(tokens)

    def _in_own_text(self, context: Context, count: int, shortest: int, forced: Tokens) -> list[Match]:
        recent, indexed = self._recent, len(self._recent)
        up_to_date = self._recent_start + indexed == len(self._tokens)
        if up_to_date and forced:
            recent.extend(forced)
        found = []
        for each in _longest(self._own, context, shortest):
            length, tokens = each.continuation(count)
            if len(tokens) < count and up_to_date and each.text is recent:
                tokens = tuple(islice(cycle(tokens), count))  # A match close to the end means a loop: go round it.
            found.append((length, tokens))
        if up_to_date and forced:
            recent.truncate(indexed)
        return _weighted(found)

    def _in_prediction(self, context: Context, count: int, shortest: int) -> list[Match]:
        """Of equally long matches, the next after the cursor is the likeliest."""
        index, cursor = self._predicted, self._cursor
        places = {each.place for each in _longest([index], context, shortest)}
        places.update(islice(index.places_within(context, cursor, cursor + _RESUME_TOKENS), _MATCHES))
        found = [_Occurrence(index.match_length(context, place), place, index) for place in places]
        found = [each for each in found if each.length >= shortest]
        found.sort(key=lambda each: (-each.length, each.place < cursor, abs(each.place - cursor)))
        if found and found[0].length >= _FOLLOWED:
            self._cursor = found[0].place
        matches = _weighted((each.continuation(count) for each in found[:_MATCHES]), _PREDICTION_DECAY)
        return [match._replace(weight=_PREDICTION_WEIGHT * match.weight, predicted=True) for match in matches]


def _longest(indexes: Sequence[NgramIndex], context: Context, shortest: int) -> list[_Occurrence]:
    """The longest matches, and among equals the latest. Long n-grams are tried first, until there are enough."""
    found: dict[tuple[NgramIndex, int], _Occurrence] = {}
    for order in ORDERS:
        least = max(order, shortest)  # A match that is shorter than the n-gram is a hash collision.
        for index in indexes:
            for place in index.places(context, order, _MATCHES):
                if (index, place) not in found and (length := index.match_length(context, place)) >= least:
                    found[index, place] = _Occurrence(length, place, index)
            if len(found) >= _MATCHES:
                break
        if len(found) >= _MATCHES or order <= shortest:
            break
    return sorted(found.values(), key=lambda each: -each.length)[:_MATCHES]


def _weighted(found: Iterable[tuple[int, Tokens]], decay: float = _RANK_DECAY) -> list[Match]:
    """Weigh the continuations by their rank. Equal ones become one match."""
    weights: dict[tuple[int, Tokens], float] = {}
    for rank, match in enumerate(found):
        weights[match] = weights.get(match, 0.0) + decay**rank
    return [Match(length, tokens, weight) for (length, tokens), weight in weights.items() if tokens]
