"""Finds a request's matches: in its own text, in its prediction, and in the earlier answers of its tenant and salt.

A search looks at a bounded number of places, so its time depends neither on the context nor on the store.
"""

from collections.abc import Generator, Iterable, Sequence
from itertools import cycle, islice
from typing import NamedTuple

from triton_ssd.speculation.lookup.ngrams import BOUNDARY, LONGEST_MATCH, MOST_SLOTS, ORDERS, SLICE, Context, NgramIndex
from triton_ssd.speculation.lookup.source import Lookup, Match
from triton_ssd.speculation.paths import Tokens

# From the recorded dialogues of `benchmarks/rounds/dialogues.py`, in trial 1.
_MATCHES = 8  # from each kind of text. With 4 a round has 3% fewer tokens, and with 16 it has 1% more.
_RANK_DECAY = 0.84  # Each match of a text weighs so much of the one before it. This is the most likely value.

# From edits to this project's files, and to the JSON of those dialogues. Half or twice any of them changes about 2%.
_PREDICTION_WEIGHT, _PREDICTION_DECAY = 4.0, 0.25
_FOLLOWED = 8  # The answer counts as following the prediction where a match is this long.
_RESUME_TOKENS = 64  # It goes on within so many tokens of there. To look at those adds 6% for JSON, and 1% for code.

_RECENT_TOKENS = 4096  # of a prompt. They are indexed first, so that the first rounds after a cached prefix have them.
_RECENT_SLOTS = 2**15  # for those and the answer. A search then reaches about 250,000 tokens back.


class _Hit(NamedTuple):
    length: int
    place: int
    text: NgramIndex


class Search:
    """For one request. `tokens` is its own list, which holds the prompt and then grows by the answer."""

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
        tokens, last = self._tokens, max(0, len(self._tokens) - LONGEST_MATCH)
        matches = self._in_own_text(Context((*tokens[last:], *forced)), count, shortest, forced)
        if answers or self._prediction:
            answer = Context((BOUNDARY, *tokens[max(last, self._prompt_length) :], *forced))
            matches += _ranked((hit.length, _following(hit, count)) for hit in _longest(answers, answer, shortest))
            matches += self._in_prediction(answer, count, shortest)
        return Lookup(tuple(matches), len(forced)) if matches else None

    def _catch_up(self) -> int:
        start = self._recent_start + len(self._recent)
        self._recent.extend(new := self._tokens[start : start + SLICE])
        return len(new)

    def _in_own_text(self, context: Context, count: int, shortest: int, forced: Tokens) -> list[Match]:
        recent, length = self._recent, len(self._recent)
        is_whole = self._recent_start + length == len(self._tokens)
        if is_whole and forced:
            recent.extend(forced)
        found = []
        for hit in _longest(self._own, context, shortest):
            tokens = _following(hit, count)
            if len(tokens) < count and is_whole and hit.text is recent:
                tokens = tuple(islice(cycle(tokens), count))  # A match close to the end means a loop: go round it.
            found.append((hit.length, tokens))
        if is_whole and forced:
            recent.truncate(length)
        return _ranked(found)

    def _in_prediction(self, context: Context, count: int, shortest: int) -> list[Match]:
        """Of equally long matches, the next after the cursor is the likeliest."""
        index, cursor = self._predicted, self._cursor
        places = {hit.place for hit in _longest([index], context, shortest)}
        places.update(islice(index.places_within(context, cursor, cursor + _RESUME_TOKENS), _MATCHES))
        hits = [_Hit(index.match_length(context, place), place, index) for place in places]
        hits = [hit for hit in hits if hit.length >= shortest]
        hits.sort(key=lambda hit: (-hit.length, hit.place < cursor, abs(hit.place - cursor)))
        if hits and hits[0].length >= _FOLLOWED:
            self._cursor = hits[0].place
        matches = _ranked(((hit.length, _following(hit, count)) for hit in hits[:_MATCHES]), _PREDICTION_DECAY)
        return [match._replace(weight=_PREDICTION_WEIGHT * match.weight, predicted=True) for match in matches]


def _longest(indexes: Sequence[NgramIndex], context: Context, shortest: int) -> list[_Hit]:
    """The longest matches come first, and of those the latest. Long n-grams are tried first, until there are enough."""
    hits: dict[tuple[NgramIndex, int], _Hit] = {}
    for order in ORDERS:
        least = max(order, shortest)  # A place with a shorter match only hashes alike.
        for index in indexes:
            for place in index.places(context, order, _MATCHES):
                if (index, place) not in hits and (length := index.match_length(context, place)) >= least:
                    hits[index, place] = _Hit(length, place, index)
            if len(hits) >= _MATCHES:
                break
        if len(hits) >= _MATCHES or order <= shortest:
            break
    return sorted(hits.values(), key=lambda hit: -hit.length)[:_MATCHES]


def _following(hit: _Hit, count: int) -> Tokens:
    return hit.text.following(hit.place, count)


def _ranked(found: Iterable[tuple[int, Tokens]], decay: float = _RANK_DECAY) -> list[Match]:
    """Equal matches become one."""
    weights: dict[tuple[int, Tokens], float] = {}
    for rank, match in enumerate(found):
        weights[match] = weights.get(match, 0.0) + decay**rank
    return [Match(length, tokens, weight) for (length, tokens), weight in weights.items() if tokens]
