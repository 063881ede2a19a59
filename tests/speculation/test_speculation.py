import pytest

from triton_ssd.speculation.cache import CacheKey, Eviction, SpeculationCache
from triton_ssd.speculation.controls import Controls
from triton_ssd.speculation.mailbox import MAILBOX_BYTES, Mailbox
from triton_ssd.speculation.messages import MAX_BRANCHES, Mode, Proposal
from triton_ssd.speculation.ngram import NgramLookup
from triton_ssd.speculation.policy import Policy
from triton_ssd.speculation.prediction import Calibration, guess_outcomes
from triton_ssd.speculation.spread import SPREADS, Budget, Spread, fan_out, geometric_shares

PROPOSAL = Proposal((1, 2), ({1: 0.9, 5: 0.1}, {2: 0.5, 6: 0.3, 7: 0.2}, {2: 0.8, 8: 0.2}))
AT_ITS_WORD = Calibration(doubt=1, rejections=1)


def test_an_outcome_scores_the_path_to_it_and_never_repeats_the_drafted_token():
    scores = {(guess.accepted, guess.bonus): guess.score for guess in guess_outcomes("a", PROPOSAL, AT_ITS_WORD)}
    assert scores == pytest.approx({(0, 5): 0.1, (1, 6): 0.27, (1, 7): 0.18, (2, 2): 0.36, (2, 8): 0.09})


def test_one_budget_goes_to_the_best_guesses_of_all_sequences():
    guesses = [
        *guess_outcomes("a", PROPOSAL, AT_ITS_WORD),
        *guess_outcomes("b", Proposal((), ({3: 0.7, 4: 0.05},)), AT_ITS_WORD),
    ]
    assert [guess[1:] for guess in SpeculationCache(3, Eviction.PROBABILITY).admit(guesses)] == [
        ("b", 0, 3),
        ("a", 2, 2),
        ("a", 1, 6),
    ]


@pytest.mark.parametrize(("accepted", "best"), [(3, (3, 1)), (0, (0, 2))])
def test_an_unsure_draft_is_trusted_as_far_as_it_has_been_right(accepted, best):
    unsure, calibration = Proposal((1, 1, 1), ({1: 0.2, 2: 0.19},) * 4), Calibration()
    for _ in range(5):
        calibration.learn(unsure, accepted)
    assert max(guess_outcomes("a", unsure, calibration))[2:] == best


def test_a_cut_proposal_keeps_the_candidates_for_its_bonus_token():
    assert PROPOSAL.cut(1) == Proposal((1,), PROPOSAL.candidates[:2])


def test_the_cache_answers_only_the_exact_outcome_of_the_exact_round():
    cache, key = SpeculationCache(8, Eviction.LRU), CacheKey("a", round=3, accepted=1, bonus=6)
    cache.store(key, PROPOSAL)
    cache.store(key._replace(bonus=7), Proposal())
    for change in ({"sequence": "b"}, {"round": 4}, {"accepted": 2}, {"bonus": 7}):
        assert cache.take(key._replace(**change)) is None
    assert (len(cache), cache.take(key), len(cache)) == (1, PROPOSAL, 0)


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
def test_ngrams_propose_what_followed_before(tokens, proposal):
    assert NgramLookup().match(tokens, 3).tokens == proposal
    growing = NgramLookup()
    assert [growing.match(tokens[:end], 3).tokens for end in range(1, len(tokens) + 1)][-1] == proposal


@pytest.mark.parametrize(("repeated", "length"), [(1, 0), (2, 2), (9, 9), (16, 16), (25, 16)])
def test_a_match_tells_its_length_whatever_the_token_ids(repeated, length):
    text = [0xD800, 2**31 - 1, 0, *range(1, 30)]
    assert NgramLookup().match(text + text[:repeated], 1) == (length, tuple(text[repeated:][: bool(length)]))


@pytest.mark.parametrize("spread", Spread)
@pytest.mark.parametrize("branches", [1, 3, 99])
def test_every_spread_keeps_some_of_the_guesses_within_its_budget(spread, branches):
    guesses = list(guess_outcomes("a", PROPOSAL, AT_ITS_WORD))
    kept = SPREADS[spread](iter(guesses), Budget(branches, len(PROPOSAL.tokens), acceptance=0.8))
    assert 0 < len(set(kept) & set(guesses)) == len(kept) <= branches


def test_the_geometric_spread_is_the_papers_formula():
    acceptance, lookahead, branches = 0.8, 7, 24
    ratio, last = acceptance**0.5, (1 - acceptance) ** -0.5
    first = branches / ((1 - ratio**lookahead) / (1 - ratio) + ratio**lookahead * last)
    shares = geometric_shares(Budget(branches, lookahead, acceptance))
    expected = [first * ratio**k for k in range(lookahead)] + [first * ratio**lookahead * last]
    assert [branches * share / sum(shares) for share in shares] == pytest.approx(expected)
    assert fan_out(branches, shares) == [4, 3, 3, 3, 3, 2, 2, 4]


def test_a_choice_stands_until_a_verification_has_been_timed():
    """None is while every round has a prefill in it, and choosing anew for each sequence would slow those rounds."""
    policy, controls = Policy(ceiling=16, cache_capacity=64, has_draft=True), Controls(Mode.AUTO)
    first = policy.choose(controls, batch=8)
    assert policy.choose(controls, batch=8) is first
    policy.evidence.verified(rows=8, seconds=0.015, overlapped=False)
    assert policy.choose(controls, batch=8) is not first


def test_the_mailbox_speaks_only_of_the_call_that_it_names():
    memory = bytearray(MAILBOX_BYTES)
    writer, reader = Mailbox(memoryview(memory)), Mailbox(memoryview(memory))
    assert reader.winners(7) is None
    writer.post(7, [0, MAX_BRANCHES - 1])
    assert (reader.winners(7), reader.winners(8)) == ({0, MAX_BRANCHES - 1}, None)
    writer.post(8, [])
    assert reader.winners(8) == set()
