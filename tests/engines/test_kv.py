"""The bookkeeping of the native engine's KV store."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_ssd.engines.native.kv import PagedContext
from triton_ssd.engines.native.pool import PAGE_TOKENS, SlotPool
from triton_ssd.errors import GenerationError
from triton_ssd.speculation.messages import KvUsage

PAGE = PAGE_TOKENS


def stored(pool, tokens, salt=""):
    context = PagedContext(pool, tokens, 1000, salt)
    context.place(())
    context.commit(())
    return context


def reusable_prefix(pool, tokens, salt=""):
    context = PagedContext(pool, (), 1000, salt)
    reused = context.reuse(tokens)
    context.close()
    return reused


def test_a_winning_branch_keeps_its_kv_and_the_losers_slots_are_used_again():
    context = PagedContext(SlotPool(8), (1, 2), 50)
    loser, _ = context.place((3, 7, 7))
    winner, old = context.place((3, 4, 5))
    assert (winner[0], old) == (loser[0], 3)
    context.commit((3, 4))
    assert context.place((5, 6, 6)) == ([winner[2], *loser[1:]], 5)


def test_a_full_store_says_so_and_loses_nothing():
    pool = SlotPool(PAGE)
    context = PagedContext(pool, (0,) * (PAGE + 1), 50)
    with pytest.raises(GenerationError, match="KV store is full"):
        context.place(())
    context.close()
    assert pool.usage() == KvUsage(PAGE)


def test_sequences_with_one_prefix_hold_it_once():
    pool, prefix = SlotPool(10 * PAGE), tuple(range(2 * PAGE))
    contexts = [stored(pool, (*prefix, last)) for last in range(3)]
    assert pool.usage() == KvUsage(10 * PAGE, in_use=2 * PAGE + 3)
    for context in contexts:
        context.close()
    assert pool.usage() == KvUsage(10 * PAGE, reusable=2 * PAGE)


def test_a_page_is_shared_only_after_the_same_tokens_and_salt():
    pool, first, second = SlotPool(10 * PAGE), (1,) * PAGE, (2,) * PAGE
    stored(pool, first + second, "ours").close()
    assert reusable_prefix(pool, first + second + first, "ours") == 2 * PAGE
    assert reusable_prefix(pool, first + first, "ours") == PAGE
    assert reusable_prefix(pool, second + second, "ours") == 0
    assert reusable_prefix(pool, first + second, "theirs") == 0


def test_what_a_broken_pass_wrote_is_not_shared():
    pool = SlotPool(10 * PAGE)
    context = PagedContext(pool, (1,) * PAGE, 50)
    context.place(())
    context.close()
    assert pool.usage() == KvUsage(10 * PAGE)


def test_the_end_of_the_longest_unused_sequence_gives_way_first():
    pool, old, recent = SlotPool(4 * PAGE), (1,) * (2 * PAGE), (2,) * (2 * PAGE)
    for tokens in (recent, old):
        stored(pool, tokens).close()
    reusable_prefix(pool, recent)
    stored(pool, (3,))
    assert (reusable_prefix(pool, old), reusable_prefix(pool, recent)) == (PAGE, 2 * PAGE)


_RUNS = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 2, PAGE - 1, PAGE, 2 * PAGE])), max_size=3)
_TOKENS = _RUNS.map(lambda runs: tuple(token for token, count in runs for _ in range(count)))
_ACTIONS = st.sampled_from(["place", "place", "commit", "commit", "reuse", "graft", "prune", "close"])


@given(st.lists(st.tuples(st.integers(0, 2), _ACTIONS, _TOKENS), min_size=10, max_size=40))
def test_a_slot_that_is_said_to_be_stored_holds_that_very_prefix(steps):
    pool, contents = SlotPool(300), {}
    contexts = [PagedContext(pool, (), 5000) for _ in range(3)]

    def run(context, suffix):
        path = (*context.tokens, *suffix)
        suffix, old = context.place(suffix)
        slots = [*context.prefix, *suffix]
        contents.update({slots[position]: path[: position + 1] for position in range(old, len(path))})
        assert [contents[slot] for slot in slots] == [path[: position + 1] for position in range(len(path))]

    def graft(context, tokens):
        run(context, ())
        for depth, slot in enumerate(pool.take(len(tokens)), start=1):
            contents[slot] = (*context.tokens, *tokens[:depth])
            context.graft(tokens[:depth], slot)

    actions = {"place": run, "graft": graft, "commit": PagedContext.commit, "reuse": PagedContext.reuse}
    actions["prune"] = lambda context, tokens: context.prune()
    for owner, action, tokens in steps:
        try:
            if action != "close":
                actions[action](contexts[owner], tokens)
                continue
        except GenerationError:
            pass
        contexts[owner].close()
        contexts[owner] = PagedContext(pool, (), 5000)
    for context in contexts:
        context.close()
    assert sorted(pool.take(pool.total)) == list(range(pool.total))
