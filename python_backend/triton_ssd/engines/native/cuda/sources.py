"""The sources of `speculation/` on the device: the draft's candidates, guesses, and lookup.

A node's children are a vector of *lanes*. The first half has the draft's or a guess's, and the second has lookup's.
`listing.py` lists lookup's nodes for each call. The guesses are a table for each sequence, which stays on the device.
It takes 152 KiB, and lacks what the draft said in calls for which the host chose all rows.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from triton_ssd.engines.native.cuda.sampler import NO_TOKEN
from triton_ssd.engines.native.cuda.scores import noise
from triton_ssd.sampling.acceptance import CHILDREN
from triton_ssd.speculation.guesses import LONGEST_KEY, PRIORS
from triton_ssd.speculation.paths import Tokens
from triton_ssd.speculation.sources import Weights

LANES = tl.constexpr(2 * CHILDREN)
AGREEMENTS = tl.constexpr(5)  # Lookup is alone, or agrees or disagrees with the draft, or does so with a guess.
NO_LINK = 0  # A *link* is the number of a listed node of lookup. This one has no children.

_RECORDS = tl.constexpr(2048)  # A table has the results of so many rows. It is a ring, and is searched as a whole.
_RECORD = tl.constexpr(1 + 2 * CHILDREN)  # the sum of the probabilities, the tokens, and their logits without noise
_KEY_LENGTHS = tl.constexpr(sum(1 << length for length in PRIORS))  # as a set of bits
_LONGEST_KEY, _KEY_BITS = tl.constexpr(LONGEST_KEY), tl.constexpr(63 // LONGEST_KEY)  # A token has so many bits.
_KEY_TOKENS = tl.constexpr(2**_KEY_BITS.value - 1)  # A larger id shares its bits, which can only spoil a guess.
_HALF, _NO_TOKEN = tl.constexpr(CHILDREN), tl.constexpr(NO_TOKEN)
_WEIGHTS = tl.constexpr(len(Weights._fields))


class Sources(NamedTuple):
    """Arrays on the host, and then tensors on the device."""

    weights: Any  # [sequence, kind, weight]. The draft's kind is 0, and a guess's is the length of its key.
    by_rank: Any  # [sequence, lane]. Where it is negative, the draft's own probability counts.
    chains: Any  # [sequence]: whether only the first child counts
    tables: Any  # [sequence]: the address of its guesses, or 0
    temperatures: Any  # [sequence]
    seeds: Any  # [sequence]
    lookup_tokens: Any  # [link, lane]
    lookup_shares: Any  # [link, lane]: lookup's own probabilities
    lookup_links: Any  # [link, lane]
    lookup_weights: Any  # [link, agreement, weight]


def new_table(device: torch.device) -> torch.Tensor:
    """A table has the keys, then the count of all records so far, and then the records in float32."""
    return torch.zeros(_RECORDS.value + 1 + _RECORDS.value * _RECORD.value // 2, dtype=torch.int64, device=device)


def key_of(tokens: Tokens) -> int:
    """The last token is in the lowest bits. No token has only zeros there, so an empty record matches nothing."""
    key = 0
    for token in tokens[-LONGEST_KEY:]:
        key = key << _KEY_BITS.value | token % _KEY_TOKENS.value + 1
    return key


@triton.jit
def next_key(key, token):
    return key << _KEY_BITS | token.to(tl.int64) % _KEY_TOKENS + 1


@triton.jit
def load_results(results):
    """The tokens and the probabilities in a row of the sampler's results, and whether that row is usable."""
    lane, usable = tl.arange(0, LANES), tl.load(results) != _NO_TOKEN
    filled = lane < tl.where(usable, _HALF, 0)
    return tl.load(results + 1 + lane, filled, 0).to(tl.int32), tl.load(results + 1 + _HALF + lane, filled, 0), usable


@triton.jit
def drafted_children(sources, sequence, tokens, probs, link):
    by_rank = tl.load(sources.by_rank + sequence * LANES + tl.arange(0, LANES))
    return _merge(sources, sequence, 0, tokens, tl.where((by_rank < 0) | (probs == 0), probs, by_rank), 0, link)


@triton.jit
def guessed_children(sources, sequence, table, key, position, link):
    """`Guesses.suggest`, for the token at this position. The longest key wins, and then the latest record."""
    address, keys, count = table
    differences, lengths = keys ^ key, tl.zeros([_RECORDS], tl.int32)
    for each in tl.static_range(1, _LONGEST_KEY + 1):
        if _KEY_LENGTHS >> each & 1:
            lengths = tl.where(differences << (64 - each * _KEY_BITS) == 0, each, lengths)
    best = tl.max(lengths * _RECORDS + ((tl.arange(0, _RECORDS) - count) & (_RECORDS - 1)))
    length, record = best // _RECORDS, _record(address, best + count)

    lane = tl.arange(0, LANES)
    tokens, probs, first = tl.zeros([LANES], tl.int32), tl.zeros([LANES], tl.float32), 0
    if length > 0:
        tokens = tl.load(record + 1 + lane, lane < _HALF, 0).to(tl.int32)
        logits = tl.load(record + 1 + _HALF + lane, lane < _HALF, -float("inf"))
        logits += _noise(sources, sequence, position, tokens)
        peak, first = tl.max(logits, 0, return_indices=True)
        probs = tl.exp(logits - peak)
        probs *= tl.load(record) / tl.sum(probs)
    return _merge(sources, sequence, length, tokens, probs, first, link)


@triton.jit
def load_table(sources, sequence):
    """The table's address, its keys, and the count of its records. A sequence without guesses gets an empty one."""
    address = tl.load(sources.tables + sequence)
    keys, index = address.to(tl.pointer_type(tl.int64)), tl.arange(0, _RECORDS)
    count = tl.load(keys + _RECORDS, address != 0, 0).to(tl.int32)
    return address, tl.load(keys + index, index < tl.where(address != 0, _RECORDS, 0), 0), count


@triton.jit
def reserve_records(sources, sequence, rows):
    """Returns the table's address, and the number of the last of so many new records."""
    address = tl.load(sources.tables + sequence)
    counter = address.to(tl.pointer_type(tl.int64)) + _RECORDS
    count = tl.load(counter, address != 0, 0).to(tl.int32) + rows
    tl.debug_barrier()
    tl.store(counter, count & (_RECORDS - 1), address != 0)
    return address, count - 1


@triton.jit
def remember(sources, sequence, address, number, key, position, tokens, probs):
    """The draft has said this of the token at this position. Its noise is taken off, so that another's can be added."""
    lane, record, total = tl.arange(0, LANES), _record(address, number), tl.sum(probs)
    tl.store(address.to(tl.pointer_type(tl.int64)) + (number & (_RECORDS - 1)), tl.where(total > 0, key, 0))
    tl.store(record, total)
    tl.store(record + 1 + lane, tokens, lane < _HALF)
    tl.store(record + 1 + _HALF + lane, tl.log(probs) - _noise(sources, sequence, position, tokens), lane < _HALF)


@triton.jit
def _record(address, number):
    return (address + 8 * (_RECORDS + 1)).to(tl.pointer_type(tl.float32)) + (number & (_RECORDS - 1)) * _RECORD


@triton.jit
def _noise(sources, sequence, position, tokens):
    temperature, scaled = tl.load(sources.temperatures + sequence), tl.zeros([LANES], tl.float32)
    if temperature > 0:
        scaled = temperature * noise(tl.load(sources.seeds + sequence), position, tokens)
    return scaled


@triton.jit
def _merge(sources, sequence, kind, tokens, probs, first, link):
    """`Calibration.merge`, of candidates of this kind with lookup's. The best of those is in the lane `first`.

    Returns the children's tokens, probabilities and links. A token that both have counts in lookup's lane.
    """
    lane = tl.arange(0, LANES)
    shares = tl.load(sources.lookup_shares + link * LANES + lane)
    earlier = _weigh(sources.weights + (sequence * (1 + _LONGEST_KEY) + kind) * _WEIGHTS, probs, first)
    merged, is_first = earlier, lane == first
    if link != 0:
        looked_up, alone = tl.load(sources.lookup_tokens + link * LANES + lane), tl.max(probs) == 0
        same = (tokens[:, None] == looked_up[None, :]) & (probs > 0)[:, None] & (shares > 0)[None, :]
        leads = tl.sum(tl.where(is_first, tokens, 0) - tl.where(lane == _HALF, looked_up, 0))
        agreement = tl.where(alone, 0, tl.where(kind == 0, 1, 3) + (leads != 0).to(tl.int32))
        own = _weigh(sources.lookup_weights + (link * AGREEMENTS + agreement) * _WEIGHTS, shares, _HALF)
        moved = tl.where(same, earlier[:, None], 0.0)
        merged = own + tl.maximum(1 - tl.sum(own), 0.0) * (earlier - tl.sum(moved, 1) + tl.sum(moved, 0))
        tokens = tl.where(lane < _HALF, tokens, looked_up)
        is_first = lane == tl.where(alone, _HALF, tl.argmax(merged, 0))
    if tl.load(sources.chains + sequence) != 0:
        merged = tl.where(is_first, merged, 0.0)
    return tokens, merged, tl.load(sources.lookup_links + link * LANES + lane)


@triton.jit
def _weigh(weights, own, first):
    """`Weights.apply` on the device."""
    certain, uncertain, others = tl.load(weights), tl.load(weights + 1), tl.load(weights + 2)
    weighed = tl.where(tl.arange(0, LANES) == first, uncertain + (certain - uncertain) * own, others * own)
    return tl.where(own > 0, weighed, 0.0)
