"""The kernel between two draft steps. A program for each sequence takes in the results, and chooses the next rows.

Each row becomes a *node*, with a lane for each child. A child has a score there only until it gets a row itself, so
the best of all lanes is the next row. Until a node has run, its children are those that guesses and lookup suggest.

Both loops take one row at a time, and their threads share the nodes through memory. So barriers part reads from writes.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from triton_ssd.engines.native.cuda.sources import (
    LANES,
    drafted_children,
    guessed_children,
    load_results,
    load_table,
    next_key,
    remember,
    reserve_records,
)
from triton_ssd.sampling.acceptance import CHILDREN
from triton_ssd.speculation.paths import MAX_DEPTH

_DEPTH, _LEVELS = tl.constexpr(MAX_DEPTH), tl.constexpr(triton.next_power_of_2(MAX_DEPTH))
_RESULT = tl.constexpr(1 + 2 * CHILDREN)
_BLOCK = tl.constexpr(512)  # of nodes or of rows


class Nodes(NamedTuple):
    """[sequence, node]. These are arrays on the host, and then tensors on the device."""

    parents: Any  # It counts only within a step, so -1 will do for any other.
    tokens: Any
    depths: Any
    keys: Any  # of its last tokens, for the guesses
    links: Any  # into lookup's nodes
    scores: Any  # A suggested row has none, but gets what its parent's real children give it.
    best: Any  # the highest of its `child_scores`
    child_scores: Any  # [sequence, node, lane], as are the next two
    child_tokens: Any
    child_links: Any
    slots: Any  # [sequence, node, store]: where a row that the device chooses is stored
    suffixes: Any  # [sequence, node, store, depth]: where its path is


class Sequences(NamedTuple):
    """[sequence]. The kernel moves the first three on with each step."""

    starts: Any  # The nodes of the latest step begin here,
    ends: Any  # and end here.
    first_rows: Any  # Their results begin here.
    lengths: Any  # of the committed tokens
    widths: Any  # This and the others are from its `Frontier`.
    least_steps: Any
    depths: Any
    least_scores: Any
    end_tokens: Any  # [sequence, end token]


# No size is a constant, since each new value would compile the kernel again while a request waits.
@triton.jit(do_not_specialize=["step", "rows", "size", "end_count"])
def choose_rows(
    nodes,
    sequences,
    sources,
    results,
    layout,
    positions,
    choices,
    floor,
    step,
    rows,
    size,
    end_count,
    STORES: tl.constexpr,
):
    """Fills in an idle `layout` with so many rows for each sequence, and the `positions` of the tokens that they pick.

    `choices` tells the host of them. It is [sequence, row], with the parent, the token, and the score or else 0.
    """
    sequence = tl.program_id(0)
    base, first_row, length = sequence * size, sequence * rows, tl.load(sequences.lengths + sequence)
    bounds = (
        tl.load(sequences.depths + sequence),
        tl.load(sequences.least_scores + sequence),
        sequences.end_tokens + sequence * end_count,
        end_count,
    )
    start = _add_results(nodes, sequences, sources, results, base, length, bounds)

    table, width = load_table(sources, sequence), tl.minimum(tl.load(sequences.widths + sequence), rows)
    score, parent = _best_parent(nodes, base, start)
    count, least = 0, tl.where(step < tl.load(sequences.least_steps + sequence), 0.0, floor)
    while (count < width) & (score > least):
        node, row, lanes = base + start + count, first_row + count, (base + parent) * LANES
        lane = tl.argmax(tl.load(nodes.child_scores + lanes + tl.arange(0, LANES)), 0)
        token, link = tl.load(nodes.child_tokens + lanes + lane), tl.load(nodes.child_links + lanes + lane)
        depth, key = tl.load(nodes.depths + base + parent) + 1, next_key(tl.load(nodes.keys + base + parent), token)
        children = guessed_children(sources, sequence, table, key, length + depth, link)
        _take_child(nodes, base + parent, token)
        _set_children(nodes, node, score, depth, children, bounds)
        _set_node(nodes, node, parent, token, depth, key, link, tl.where(parent < start, score, 0.0))
        _set_row(nodes, node, base + parent, depth, layout.table + row * (STORES * _DEPTH), STORES)
        _set_position(layout, positions, row, token, length + depth - 1, length + depth - 1, True)
        tl.store(choices + 3 * row, parent)
        tl.store(choices + 3 * row + 1, token)
        tl.store(choices + 3 * row + 2, score)
        tl.debug_barrier()
        count, least = count + 1, floor
        score, parent = _best_parent(nodes, base, start + count)

    for offset in range(count, rows, _BLOCK):
        idle = offset + tl.arange(0, _BLOCK)
        _set_position(layout, positions, first_row + idle, 0, length - 1, -1, idle < rows)
        tl.store(choices + 3 * (first_row + idle) + 2, 0.0, idle < rows)
    tl.store(sequences.starts + sequence, start)
    tl.store(sequences.ends + sequence, start + count)
    tl.store(sequences.first_rows + sequence, first_row)


@triton.jit
def _add_results(nodes, sequences, sources, results, base, length, bounds):
    """The latest step's nodes get their real children, the parents first. Returns where those nodes end."""
    sequence = tl.program_id(0)
    start, end = tl.load(sequences.starts + sequence), tl.load(sequences.ends + sequence)
    results += tl.load(sequences.first_rows + sequence) * _RESULT
    address, latest = reserve_records(sources, sequence, end - start)
    for row in range(end - start):
        node = base + start + row
        tokens, probs, usable = load_results(results + row * _RESULT)
        parent, depth, score = tl.load(nodes.parents + node), tl.load(nodes.depths + node), tl.load(nodes.scores + node)
        if parent >= start:
            score = tl.maximum(score, _take_child(nodes, base + parent, tl.load(nodes.tokens + node)))
        children = drafted_children(sources, sequence, tokens, probs, tl.load(nodes.links + node))
        _set_children(nodes, node, tl.where(usable, score, 0.0), depth, children, bounds)
        if address != 0:  # The likeliest row counts as the latest.
            key = tl.load(nodes.keys + node)
            remember(sources, sequence, address, latest - row, key, length + depth, tokens, probs)
        tl.debug_barrier()
    tl.debug_barrier()
    return end


@triton.jit
def _best_parent(nodes, base, count):
    """The score of the best child that has no row, and the node that has it."""
    score, parent = 0.0, 0
    for offset in range(0, count, _BLOCK):
        node = offset + tl.arange(0, _BLOCK)
        best, place = tl.max(tl.load(nodes.best + base + node, node < count, 0.0), 0, return_indices=True)
        score, parent = tl.maximum(score, best), tl.where(best > score, offset + place, parent)
    return score, parent


@triton.jit
def _take_child(nodes, node, token):
    """The child with this token has a row. Returns its score, which is 0 if the node has no such child."""
    lanes = node * LANES + tl.arange(0, LANES)
    scores, taken = tl.load(nodes.child_scores + lanes), tl.load(nodes.child_tokens + lanes) == token
    left = tl.where(taken, 0.0, scores)
    tl.debug_barrier()
    tl.store(nodes.child_scores + lanes, left)
    tl.store(nodes.best + node, tl.max(left))
    return tl.max(tl.where(taken, scores, 0.0))


@triton.jit
def _set_children(nodes, node, score, depth, children, bounds):
    tokens, probabilities, links = children
    most_depth, least_score, end_tokens, end_count = bounds
    scores = tl.where(depth < most_depth, score, 0.0) * probabilities
    scores = tl.where(scores > least_score, scores, 0.0)
    for index in range(end_count):
        scores = tl.where(tokens == tl.load(end_tokens + index), 0.0, scores)
    lanes = node * LANES + tl.arange(0, LANES)
    tl.store(nodes.child_scores + lanes, scores)
    tl.store(nodes.child_tokens + lanes, tokens)
    tl.store(nodes.child_links + lanes, links)
    tl.store(nodes.best + node, tl.max(scores))


@triton.jit
def _set_node(nodes, node, parent, token, depth, key, link, score):
    tl.store(nodes.parents + node, parent)
    tl.store(nodes.tokens + node, token)
    tl.store(nodes.depths + node, depth)
    tl.store(nodes.keys + node, key)
    tl.store(nodes.links + node, link)
    tl.store(nodes.scores + node, score)


@triton.jit
def _set_row(nodes, node, parent, depth, row_suffix, STORES: tl.constexpr):
    level = tl.arange(0, _LEVELS)
    for store in tl.static_range(STORES):
        above = tl.load(nodes.suffixes + (parent * STORES + store) * _DEPTH + level, level < depth - 1, 0)
        suffix = tl.where(level < depth - 1, above, tl.load(nodes.slots + node * STORES + store))
        tl.store(nodes.suffixes + (node * STORES + store) * _DEPTH + level, suffix, level < depth)
        tl.store(row_suffix + store * _DEPTH + level, suffix, level < depth)


@triton.jit
def _set_position(layout, positions, row, token, position, last, mask):
    tl.store(layout.tokens + row, token, mask)
    tl.store(layout.positions + row, position, mask)
    tl.store(layout.lasts + row, last, mask)
    tl.store(positions + row, position + 1, mask)
