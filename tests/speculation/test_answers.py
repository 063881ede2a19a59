"""The store of earlier answers: who finds what, and who gives way."""

import random
import tracemalloc

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from triton_ssd.speculation.lookup.answers import AnswerStore
from triton_ssd.speculation.lookup.ngrams import SLICE
from triton_ssd.speculation.lookup.search import Search

MEMORY = 2**18


def add(store, tenant, salt, answer):
    assert all(work <= SLICE for work in store.add(tenant, salt, answer))


def found(store, tenant, salt, answer):
    """What a request gets that has written this much."""
    search = Search(tokens := [10**6], 1, 100)
    tokens += answer
    lookup = search.lookup(4, 1, (), store.segments(tenant, salt))
    return lookup.matches if lookup else ()


def test_only_the_same_tenant_and_salt_find_an_answer():
    store = AnswerStore(MEMORY)
    add(store, "one", "salt", [1, 2, 3])
    assert [each.tokens for each in found(store, "one", "salt", [1])] == [(2, 3)]
    for tenant, salt in [("two", "salt"), ("one", ""), ("", "salt")]:
        assert not found(store, tenant, salt, [1])


@pytest.mark.parametrize("memory", [0, 1, 30_000])
def test_without_memory_nothing_is_kept(memory):
    add(store := AnswerStore(memory), "", "", [1, 2, 3])
    assert (store.size, found(store, "", "", [1])) == (0, ())


@seed(1)
@settings(max_examples=30, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 5), st.integers(1, 3000)), max_size=12), st.randoms())
def test_no_flood_of_other_tenants_changes_what_one_within_its_share_finds(flood, rng):
    alone, shared, own = AnswerStore(MEMORY), AnswerStore(MEMORY), random.Random(rng.random())
    for tenant, salt, length in flood:
        answer = own.choices(range(4), k=80)
        add(alone, "quiet", "0", answer)
        add(shared, "quiet", "0", answer)
        add(shared, tenant, str(salt), own.choices(range(4), k=length))
        assert alone.size <= MEMORY / 3 and shared.size <= MEMORY
        for end in (1, 3, 20):
            assert found(shared, "quiet", "0", answer[:end]) == found(alone, "quiet", "0", answer[:end]) != ()


def test_a_tenants_oldest_answers_go_first_whatever_their_salt():
    store = AnswerStore(MEMORY)
    add(store, "", "idle", [1, 2, 3])
    for start in range(100, 20_000, 100):
        add(store, "", "in use", [start])
        add(store, "", "busy", range(start, start + 100))
        assert found(store, "", "busy", [start + 97, start + 98])
    assert [len(each) for each in store.segments("", "in use")] == [2 * 199]
    assert not found(store, "", "idle", [1]) and not found(store, "", "busy", [100])
    assert found(store, "", "busy", [17_000])


@pytest.mark.parametrize(("tenants", "salts", "length"), [(1, 1, 500), (1, 60, 2), (60, 1, 2), (2, 3, 700)])
def test_it_really_takes_no_more_than_its_memory(tenants, salts, length):
    answer = tuple(range(length))
    tracemalloc.start()
    try:
        store = AnswerStore(MEMORY)
        for number in range(max(tenants, salts, 16)):
            add(store, f"{number % tenants:64}", f"{number % salts:\N{SNOWMAN}>256}", answer)
        taken, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert MEMORY / 4 < taken <= store.size <= MEMORY
