"""The tree, its scores, the selection and the draft's growth, each against a slow and plain oracle."""

from itertools import count, islice, pairwise, takewhile
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_ssd.sampling.acceptance import Draw, Expansion
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation import selection as selection_module
from triton_ssd.speculation.config import Eviction, Mode, SpeculationConfig, Spread
from triton_ssd.speculation.costs import Curve
from triton_ssd.speculation.growth import grow
from triton_ssd.speculation.guesses import Guesses
from triton_ssd.speculation.limits import Controls
from triton_ssd.speculation.messages import Budget, DraftRequest, Frontier
from triton_ssd.speculation.paths import Bounds, Node, count_nodes, leaves
from triton_ssd.speculation.prices import Prices
from triton_ssd.speculation.selection import RoundState, draft_while_waiting, gain, select
from triton_ssd.speculation.sources import DRAFT, EXACT, Calibration, Suggestion, Weights
from triton_ssd.speculation.stop_flag import STOP_FLAG_BYTES, StopFlag
from triton_ssd.speculation.tree import Tree

AT_ITS_WORD = Calibration({DRAFT: EXACT})
ALL = Bounds(depth=9)

paths = st.lists(st.integers(0, 2), max_size=3).map(tuple)
expansions = st.dictionaries(st.integers(0, 2), st.floats(0.05, 0.33), min_size=1).map(Expansion)
trees = st.dictionaries(paths, expansions, min_size=8).map(lambda each: Tree(each, AT_ITS_WORD))


def tree_of(candidates):
    return Tree({path: Expansion(each) for path, each in candidates.items()}, AT_ITS_WORD)


def scores(tree, path=(), score=1.0):
    children = tree.expansions[path].candidates.items() if path in tree.expansions else ()
    below = (scores(tree, (*path, token), score * probability).items() for token, probability in children)
    return {path: score} | {path: score for each in below for path, score in each}


class Quoting(NamedTuple):
    """A source in the place of lookup, which suggests one path."""

    tokens: tuple
    share: float = 0.8

    def suggest(self, path, earlier):
        if path == self.tokens[: len(path)] != self.tokens:
            return Suggestion(
                f"quote {len(self.tokens) - len(path)}", {self.tokens[len(path)]: 1.0}, Weights(self.share, 0, 0)
            )
        return None


def state_of(tree, mode=Mode.SSD):
    controls = Controls(SpeculationConfig(), 9, 9, Eviction.PROBABILITY, frozenset(), rejects=False)
    limits = controls.limits(mode, tree, misses=0, room=99, decoding=True, verifies_trees=True)
    return RoundState(tree, limits._replace(proposal=ALL), decoding=True)


def prices_of(row_seconds=0.0, step_seconds=0.1, call_seconds=0.0):
    """At one token a second, so seconds are prices."""
    rows, step = Curve((0, 1000), (1, 1 + 1000 * row_seconds)), Curve((0, 1000), (step_seconds,) * 2)
    return Prices(1, 0, rows, step, step, call_seconds, call_seconds, step_width=64)


@given(trees)
def test_best_first_gives_every_node_once_by_falling_score_and_after_its_parent(tree):
    nodes = list(tree.best_first(ALL))
    assert {node.path: node.score for node in nodes} == pytest.approx(scores(tree))
    assert all(before.score >= after.score for before, after in pairwise(nodes))
    assert all(node.path[:-1] in [each.path for each in nodes[:at]] for at, node in enumerate(nodes) if at)


@given(trees, st.integers(0, 3), st.floats(0, 0.3), st.integers(0, 3))
def test_bounds_leave_out_just_what_they_name(tree, depth, least, end):
    expected = {
        path for path, score in scores(tree).items() if len(path) <= depth and score > least and end not in path
    }
    assert {node.path for node in tree.best_first(Bounds(depth, least, frozenset({end})))} == expected


@given(trees, paths.filter(bool))
def test_advancing_keeps_the_whole_subtree_and_nothing_else(tree, tokens):
    kept = tree.advance(tokens)
    assert {tokens + path: each for path, each in kept.expansions.items()} == {
        path: each for path, each in tree.expansions.items() if path[: len(tokens)] == tokens
    }
    assert kept.hit == (tokens in tree.expansions)


@given(st.lists(paths))
def test_the_leaves_stand_for_all_the_nodes(some):
    nodes = {path[:depth] for path in some for depth in range(1, len(path) + 1)}
    assert leaves(some) == tuple(sorted(nodes - {path[:-1] for path in nodes}))
    assert count_nodes(leaves(some)) == len(nodes)


def test_a_node_keeps_its_first_draw_and_a_chain_follows_it():
    drawn = Expansion({1: 0.3, 2: 0.3}, Draw(1, {1: 0.5, 2: 0.5}))
    tree = Tree({(): drawn}, lookup=Quoting((2,))).add({(): Expansion({2: 1.0})})
    assert [node.path for node in tree.best_first(ALL._replace(chain=True))] == [(), (1,)]
    assert tree.draws((1,)) == (drawn.draw, None)


def test_a_later_source_takes_its_share_and_goes_on_below_the_drafts_nodes():
    tree = tree_of({(): {1: 0.6, 2: 0.2}})._replace(lookup=Quoting((2, 7), share=0.5))
    expected = {(): 1, (2,): 0.6, (2, 7): 0.3, (1,): 0.3}
    assert {node.path: node.score for node in tree.best_first(ALL)} == pytest.approx(expected)


@pytest.mark.parametrize("holds", [True, False])
def test_a_source_is_judged_by_the_text_up_to_where_it_fails(holds):
    tree, calibration = Tree({}, lookup=Quoting((1, 2, 3))), Calibration()
    for _ in range(100):
        calibration = calibration.learn(tree.picks((1, 2 if holds else 9, 3)))
    rates = {kind: round(weights.certain) for kind, weights in calibration.weights.items()}
    assert rates == ({"quote 3": 1, "quote 2": 1, "quote 1": 1} if holds else {"quote 3": 1, "quote 2": 0})


@pytest.mark.parametrize(
    ("spread", "expected"), [(Spread.GEOMETRIC, [4, 3, 3, 3, 3, 2, 2, 4]), (Spread.UNIFORM, [3] * 8)]
)
def test_the_papers_spreads_fan_out_as_its_formulas_do(spread, expected):
    """For 24 outcomes of a chain of 7 at an acceptance of 0.8, Theorem 12 gives these, but for rounding."""
    chain = {(0,) * depth: Expansion(dict.fromkeys(range(8), 0.1)) for depth in range(8)}
    outcomes = [node.path for node in islice(Tree(chain, by_rank=spread.by_rank(0.8)).frontier(ALL), 24)]
    assert [sum(len(path) == accepted + 1 for path in outcomes) for accepted in range(8)] == pytest.approx(
        expected, abs=1
    )


@given(st.lists(trees, min_size=1, max_size=3), st.floats(0, 0.3), st.integers(0, 20))
def test_the_proposals_are_the_best_nodes_of_all_trees_that_pay_for_their_rows(some, price, most):
    selection = select({str(index): state_of(tree) for index, tree in enumerate(some)}, prices_of(price), most)
    ranked = sorted((score for tree in some for path, score in scores(tree).items() if path), reverse=True)
    taken = sorted((node.score for nodes in selection.nodes.values() for node in nodes), reverse=True)
    assert taken == pytest.approx(ranked[: len(taken)])
    assert selection.cutoff == pytest.approx([*ranked, 0][len(taken)])
    assert min(taken, default=1) >= price
    assert len(taken) == most or (len(taken) < most and selection.cutoff <= 1.2 * price)


@pytest.mark.parametrize(
    ("mode", "candidates", "costs", "waits"),
    [
        (Mode.SSD, {}, {}, True),
        (Mode.SSD, {}, {"step_seconds": 1.4}, False),
        (Mode.SSD, {}, {"call_seconds": 4}, False),
        (Mode.SSD, {(): {1: 0.9}}, {}, False),
        (Mode.SD, {(): {1: 0.9}}, {}, True),
        (Mode.SD, {(): {1: 0.07}}, {}, False),
        (Mode.AR, {}, {}, False),
    ],
)
def test_the_target_waits_where_the_tokens_are_worth_the_time(mode, candidates, costs, waits):
    states, prices = {"a": state_of(tree_of(candidates), mode)}, prices_of(**costs)
    assert bool(draft_while_waiting(states, select(states, prices, 99), prices)) == waits


@given(trees, paths, paths)
def test_forced_tokens_are_a_certain_path_below_which_the_tree_goes_on(tree, forced, suggested):
    below = tree.advance(forced) if forced else tree
    expected = {forced[:depth]: 1.0 for depth in range(len(forced))}
    expected |= {forced + path: score for path, score in scores(below).items()}
    tree = tree.force(forced)
    assert {node.path: node.score for node in tree.best_first(ALL)} == pytest.approx(expected)
    assert (tree.forced, tree.hit) == (forced, below.hit)
    assert all(node.path[: len(forced)] == forced for node in tree.frontier(ALL))
    first = islice(tree._replace(lookup=Quoting(suggested)).best_first(ALL), len(forced) + 1)
    assert list(first) == [Node(1.0, forced[:depth]) for depth in range(len(forced) + 1)]


@given(trees, paths.filter(bool), paths, paths)
def test_forced_tokens_teach_nothing_and_those_after_them_as_much_as_ever(tree, forced, suggested, picked):
    below = tree.advance(forced)._replace(lookup=Quoting(suggested))
    tree = tree.force(forced)._replace(lookup=Quoting(forced + suggested))
    assert Calibration().learn(tree.picks(forced + picked)) == Calibration().learn(below.picks(picked))


def test_forced_tokens_get_rows_at_any_price_and_the_draft_starts_after_them():
    states = {"a": state_of(Tree({}).force((4, 5, 6)))}
    assert select(states, prices_of(row_seconds=50), 99).proposal("a") == ((4, 5, 6),)
    assert select(states, prices_of(), 2).proposal("a") == ((4, 5),)
    request = draft_while_waiting(states, select(states, prices_of(), 99), prices_of())
    assert request.frontiers["a"].nodes == (Node(1.0, (4, 5, 6)),)


def grown(models, budget, width=99, stopped=lambda: False):
    """From the roots. Also the nodes of each step."""
    steps, frontier = [], Frontier((Node(1.0, ()),), ALL, AT_ITS_WORD, width=width)

    def step(nodes):
        steps.append(nodes)
        return [models[sequence].expansions.get(path) for sequence, path in nodes]

    return grow(DraftRequest(dict.fromkeys(models, frontier), budget), step, stopped), steps


@given(trees, trees, st.integers(1, 4), st.integers(1, 3))
def test_each_step_expands_the_best_known_nodes_within_both_widths(first, second, width, own_width):
    models = {"a": first, "b": second}
    score = {(name, path): each for name, tree in models.items() for path, each in scores(tree).items()}
    result, steps = grown(models, Budget(5, width), own_width)
    done = set()
    for nodes in steps:
        known = [(name, path) for name, path in score.keys() - done if not path or (name, path[:-1]) in done]
        best = [sorted((score[node] for node in known if node[0] == name), reverse=True)[:own_width] for name in models]
        assert sorted(map(score.get, nodes)) == pytest.approx(sorted(best[0] + best[1])[-width:])
        done.update(nodes)
    assert {(name, path) for name, own in result.expansions.items() for path in own} == {
        (name, path) for name, path in done if path in models[name].expansions
    }


@pytest.mark.parametrize(
    ("budget", "stopped", "steps"),
    [(Budget(5), False, 5), (Budget(5), True, 1), (Budget(5, floor=0.2), False, 3), (Budget(5, 9, 0.1, 0.3), False, 2)],
)
def test_a_call_ends_at_its_budget_at_the_flag_or_where_a_step_does_not_pay(budget, stopped, steps):
    halving = tree_of({(0,) * depth: {0: 0.5} for depth in range(9)})
    assert grown({"a": halving}, budget, stopped=lambda: stopped)[0].steps == steps


@given(st.sets(st.integers(0, 8)), st.integers(1, 9), st.integers(0, 4), st.integers(1, 3))
def test_the_draft_reaches_every_node_and_runs_on_none_twice_or_within_forced_text(fixed, depth, suggested, width):
    """Token 0 is forced at the `fixed` depths. Lookup has `suggested` so many of the nodes."""

    def forced(sequence, path):
        return tuple(0 for _ in takewhile(fixed.__contains__, count(len(path))))

    def step(nodes):
        steps.append([len(path) for _, path in nodes])
        return [Expansion({0: 0.9})] * len(nodes)

    steps, lookup = [], Quoting((0,) * suggested, share=0.95)
    frontier = Frontier((Node(1.0, ()),), Bounds(depth), AT_ITS_WORD, lookup=lookup, width=width)
    expansions = grow(DraftRequest({"a": frontier}, Budget(99)), step, lambda: False, forced=forced).expansions["a"]
    assert {len(path): each.forced for path, each in expansions.items()} == {
        each: each in fixed - {depth} for each in range(depth + 1)
    }
    rows = [each for own in steps for each in own]
    assert len(rows) == len(set(rows))
    assert width > 1 or not set(rows) & (fixed - {depth})


@pytest.mark.parametrize(("depth", "first", "further"), [(0, 0, 0.1), (1, 0.175, 0.5), (2, 0.175 + 0.375, 1.0)])
def test_a_wait_gains_only_what_the_suggested_children_leave_at_nodes_that_it_may_expand(depth, first, further):
    """At a rate of 0.75, the draft's picks would score 0.75, 0.675 and 0.375 where lookup's have 0.9, 0.5 and 0."""
    quoted = [Node(1.0, ()), Node(0.9, (1,)), Node(0.5, (1, 2))]
    expected = first + selection_module._FURTHER_NODES * 0.75 * further
    assert gain(quoted, Frontier((), Bounds(depth)), floor=0.0) == pytest.approx(expected)
    assert gain(quoted, Frontier((), Bounds(depth)), floor=1.0) == 0


def cycling(node):
    """What a draft says that goes round the tokens 0 to 3."""
    return Expansion({((node[-1] if node else 0) + 1) % 4: 0.95})


@pytest.mark.parametrize(("guessing", "depth"), [(False, 6), (True, 4 + 2 * 8)])
def test_right_guesses_deepen_the_tree_by_a_level_for_each_row(guessing, depth):
    """The first four steps each meet a new token. Then the draft has seen them all."""
    frontier = Frontier((Node(1.0, ()),), Bounds(99), guesses=guessing, width=8)
    request, guesses = DraftRequest({"a": frontier}, Budget(6)), {"a": Guesses(Sampling()).after((0,))}
    result = grow(request, lambda nodes: [cycling(path) for _, path in nodes], lambda: False, guesses)
    assert sorted(result.expansions["a"]) == [tuple((at + 1) % 4 for at in range(own)) for own in range(depth)]


@given(trees, trees, st.integers(1, 5))
def test_whatever_is_guessed_the_draft_reaches_every_node_and_runs_on_none_twice(model, misleading, width):
    guesses, rows = Guesses(Sampling()).after((0,)), []
    guesses.remember(misleading.expansions)

    def step(nodes):
        rows.extend(path for _, path in nodes)
        assert all(not path or path[:-1] in rows for _, path in nodes)
        return [model.expansions.get(path, Expansion({0: 0.5})) for _, path in nodes]

    frontier = Frontier((Node(1.0, ()),), Bounds(3), AT_ITS_WORD, guesses=True, width=width)
    result = grow(DraftRequest({"a": frontier}, Budget(99)), step, lambda: False, {"a": guesses})
    assert len(rows) == len(set(rows))
    assert not list(Tree(result.expansions["a"], AT_ITS_WORD).frontier(Bounds(3)))


def test_the_stop_flag_speaks_only_of_the_call_that_it_names():
    memory = bytearray(STOP_FLAG_BYTES)
    writer, reader = StopFlag(memoryview(memory)), StopFlag(memoryview(memory))
    writer.set(7)
    assert (reader.is_set(7), reader.is_set(8)) == (True, False)


@given(st.floats(0, 3), st.floats(0, 0.5), st.integers(1, 16))
def test_the_steps_ahead_fit_in_the_verification_if_three_can(seconds, call_seconds, batch):
    step = Curve((0, 100), (0.1, 0.3))
    steps, width = prices_of(call_seconds=call_seconds)._replace(step_ahead=step).steps_within(seconds, batch)
    assert steps >= 2 and 1 <= width <= 64
    assert call_seconds + steps * step(width) <= seconds + 1e-9 or call_seconds + 3 * step(1) > seconds - 1e-9


@pytest.mark.parametrize(("seconds_of_64_rows", "width"), [(1.1, 64), (64, 1)])
def test_a_draft_that_is_late_anyway_takes_the_rows_that_cost_it_little(seconds_of_64_rows, width):
    step = Curve((0, 1, 64), (0.99, 1, seconds_of_64_rows))
    assert prices_of()._replace(step_ahead=step).steps_within(1.0, batch=1) == (2, width)
