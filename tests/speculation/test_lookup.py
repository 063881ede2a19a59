"""The index, the search in a request's texts, and the vote of its matches."""

import random

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from triton_ssd.speculation.lookup.ngrams import BOUNDARY, LONGEST_MATCH, MOST_SLOTS, ORDERS, SLICE, Context, NgramIndex
from triton_ssd.speculation.lookup.search import Search
from triton_ssd.speculation.lookup.source import Lookup, Match
from triton_ssd.speculation.paths import shared_length
from triton_ssd.speculation.sources import DRAFT, DRAFT_PRIOR, Suggestion

texts = st.lists(st.integers(0, 2), min_size=1, max_size=40)
quick = settings(max_examples=100, deadline=None, database=None)


def searching(prompt, prediction=()):
    """The list that the answer is to be added to, and its search."""
    search = Search(tokens := list(prompt), len(tokens), len(tokens) + 1000, tuple(prediction))
    assert all(work <= SLICE for work in search.indexing())
    return tokens, search


def likeliest(lookup):
    path = ()
    while lookup and (suggestion := lookup.suggest(path, None)):
        path += (next(iter(suggestion.candidates)),)
    return path


def indexed(*answers):
    index = NgramIndex(256)
    for answer in answers:
        index.extend((BOUNDARY, *answer))
    return index


@seed(1)
@quick
@given(texts, texts, texts, st.integers(1, 64))
def test_an_index_finds_every_place_with_its_length_however_few_its_slots(text, taken_back, query, slots):
    index, context = NgramIndex(slots), Context(query)
    index.extend(text[:3])
    index.extend(taken_back)
    index.truncate(len(text[:3]))
    index.extend(text[3:])
    lengths = [min(shared_length(text[:end][::-1], query[::-1]), LONGEST_MATCH) for end in range(len(text))]
    for order in ORDERS:
        places = index.places(context, order, most=100)
        found = [(index.match_length(context, place), index.following(place, 100)) for place in places]
        expected = [(length, tuple(text[end:])) for end, length in enumerate(lengths) if length >= order]
        assert [each for each in found if each[0] >= order] == expected[::-1]


@pytest.mark.parametrize(
    ("tokens", "proposal"),
    [
        ([1, 2, 3, 4, 5, 9, 1, 2], (3, 4, 5)),
        ([0, 1, 2, 7, 7, 7, 5, 1, 2, 8, 8, 8, 0, 1, 2], (7, 7, 7)),  # the longer match beats the later one
        ([1, 2, 7, 0, 1, 2, 8, 9, 3, 1, 2], (8, 9, 3)),
        ([4, 5, 4, 5], (4, 5, 4)),
        ([1, 2, 3, 4, 1], ()),
        ([1], ()),
    ],
)
def test_lookup_suggests_what_followed_before(tokens, proposal):
    assert likeliest(searching(tokens)[1].lookup(3, 2, (), ())) == proposal
    growing, search = searching(tokens[:1])
    for token in tokens[1:]:
        search.lookup(3, 2, (), ())
        growing.append(token)
    assert likeliest(search.lookup(3, 2, (), ())) == proposal


@pytest.mark.parametrize(("repeated", "length"), [(1, 1), (2, 2), (9, 9), (16, 16), (25, 16)])
def test_a_match_tells_its_length_whatever_the_token_ids(repeated, length):
    text = [0xD800, 2**31 - 1, 0, *range(1, 30)]
    search = searching(text + text[:repeated])[1]
    assert search.lookup(1, length, (), ()).matches == (Match(length, (text[repeated],)),)
    assert search.lookup(1, length + 1, (), ()) is search.lookup(1, 0, (), ()) is None


@seed(1)
@quick
@given(texts, st.lists(st.integers(0, 2), max_size=6).map(tuple), texts)
def test_after_forced_tokens_it_suggests_what_it_would_once_they_are_committed(prompt, forced, earlier):
    def after(answer):
        tokens, search = searching(prompt)
        tokens += answer
        return search.lookup(5, 1, (), answers)

    answers, (tokens, search) = [indexed(earlier)], searching(prompt)
    now, later = search.lookup(len(forced) + 5, 1, forced, answers), after(forced)
    assert (now and now.suggest(forced, None)) == (later and later.suggest((), None))
    assert (now and now.matches) == (later and later.matches)
    tokens += [1, 1]  # The forced tokens were wrong after all.
    assert search.lookup(5, 1, (), answers) == after([1, 1])


def test_matches_vote_on_each_node_that_they_pass_through():
    lookup = Lookup((Match(4, (1, 2, 3)), Match(4, (7, 8)), Match(4, (1, 5)), Match(2, (1, 2))))
    children = {path: list(lookup.suggest(path, None).candidates) for path in [(), (1,), (7,), (1, 2)]}
    assert children == {(): [1, 7], (1,): [2, 5], (7,): [8], (1, 2): [3]}
    assert lookup.suggest((2,), None) is lookup.suggest((7, 8), None) is None
    drafted = [Suggestion(DRAFT, {token: 0.9}, DRAFT_PRIOR) for token in (1, 7)]
    assert len({lookup.suggest((), earlier).kind for earlier in (None, *drafted)}) == 3


@seed(1)
@quick
@given(texts, texts, texts, texts, st.lists(st.integers(0, 2), max_size=3).map(tuple))
def test_a_suggestion_has_real_tokens_and_falling_probabilities_that_leave_room(
    prompt, answer, earlier, predicted, path
):
    tokens, search = searching(prompt, predicted)
    tokens += answer
    lookup = search.lookup(4, 1, (), [indexed(earlier, earlier[::-1])])
    if suggestion := lookup and lookup.suggest(path, None):
        probabilities = list(suggestion.candidates.values())
        assert probabilities == sorted(probabilities, reverse=True) and 0 < sum(probabilities) < 1
        assert suggestion.candidates.keys() <= {0, 1, 2}


def test_earlier_answers_offer_several_continuations_and_none_runs_into_the_next_answer():
    tokens, search = searching([50])
    tokens += [1, 2]
    lookup = search.lookup(8, 1, (), [indexed((9, 1, 2, 5, 6), (7,)), indexed((1, 2, 3, 4), (8,))])
    assert [(each.length, each.tokens) for each in lookup.matches] == [(3, (3, 4)), (2, (5, 6))]  # A start counts.


def test_a_prediction_counts_from_the_first_token_and_goes_on_after_an_edit_where_it_was_left():
    first, second, third = ([*range(start, start + 10), 7] for start in (100, 200, 300))
    tokens, search = searching([50], [*first, *second, *third, *first[:1], 7] * 2)
    for answer, following in ((first[:1], first[1:4]), (first[1:6], first[6:9]), ([60, 61, 7], second[:3])):
        tokens += answer
        assert list(likeliest(search.lookup(3, 1, (), ()))) == following


def test_every_part_of_a_long_prompt_and_of_a_long_prediction_is_found():
    text = random.Random(0).sample(range(10**6), MOST_SLOTS + 6000)
    tokens, search = searching(text, [token + 10**6 for token in text[:2000]])
    for start in (0, 3000, 40_000, len(text) - 50):
        tokens += text[start : start + 4]
        assert list(likeliest(search.lookup(4, 1, (), ()))) == text[start + 4 : start + 8]
    tokens += [token + 10**6 for token in text[1900:1904]]
    assert likeliest(search.lookup(1, 1, (), ())) == (text[1904] + 10**6,)


@pytest.mark.parametrize("vocabulary", [1, 2, 1000])
def test_a_search_looks_at_few_places_and_indexes_one_slice_however_long_the_text(vocabulary, monkeypatch):
    text, looked, match_length = random.Random(0).choices(range(vocabulary), k=20_000), [], NgramIndex.match_length
    (_, search), unindexed = searching(text), Search(text, len(text), 30_000)
    monkeypatch.setattr(NgramIndex, "match_length", lambda *given: looked.append(given[0]) or match_length(*given))
    assert search.lookup(16, 1, (), ()) and len(looked) <= 64
    looked.clear()
    unindexed.lookup(16, 1, (), ())
    assert all(len(index) <= SLICE for index in looked)
