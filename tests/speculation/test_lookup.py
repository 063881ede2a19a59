import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_ssd.speculation.lookup import PromptLookup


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
    assert PromptLookup().match(tokens, 3).tokens == proposal
    growing = PromptLookup()
    assert [growing.match(tokens[:end], 3).tokens for end in range(1, len(tokens) + 1)][-1] == proposal


@pytest.mark.parametrize(("repeated", "length"), [(1, 0), (2, 2), (9, 9), (16, 16), (25, 16)])
def test_a_match_tells_its_length_whatever_the_token_ids(repeated, length):
    text = [0xD800, 2**31 - 1, 0, *range(1, 30)]
    assert PromptLookup().match(text + text[:repeated], 1) == (length, tuple(text[repeated:][: bool(length)]))


@given(st.lists(st.integers(0, 2), min_size=1, max_size=20), st.lists(st.integers(0, 2), max_size=6).map(tuple))
def test_after_forced_tokens_it_suggests_what_it_would_once_they_are_committed(tokens, forced):
    lookup, later = PromptLookup(), PromptLookup().match([*tokens, *forced], 5)
    match = lookup.match(tokens, len(forced) + 5, forced=forced)
    assert match.tokens == (later.tokens and forced + later.tokens)
    assert not later.tokens or match.length_at(len(forced)) == later.length
    assert lookup.match([*tokens, 1, 1], 5) == PromptLookup().match([*tokens, 1, 1], 5)
