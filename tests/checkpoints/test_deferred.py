"""Tensors that are made of the rows or columns of a deferred one."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from triton_ssd.checkpoints.tensors.deferred import (
    Deferred,
    chosen_rows,
    concatenated,
    in_memory,
    split_rows,
    transposed,
)


def deferred(tensor, reads):
    def read(rows):
        reads.append(rows.stop - rows.start)
        return tensor[rows]

    return Deferred.of(tensor.shape, tensor.dtype, read)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(1, 5), st.data())
def test_any_rows_of_the_parts_are_those_of_their_groups(shares, groups, data):
    whole, reads = torch.arange(groups * sum(shares) * 3).view(-1, 3), []
    expected = torch.cat([part.flatten(0, 1) for part in whole.view(groups, -1, 3).split(shares, dim=1)])
    sizes = [share * groups for share in shares]
    joined = concatenated(split_rows(deferred(whole, reads), sizes, groups))
    assert not reads
    start = data.draw(st.integers(0, len(whole) - 1))
    stop = data.draw(st.integers(start + 1, len(whole)))
    assert torch.equal(in_memory(joined[start:stop]), expected[start:stop])
    assert sum(reads) <= (stop - start) * sum(shares)  # A row costs at most its group.
    assert torch.equal(concatenated(split_rows(whole, sizes, groups)), expected)


def test_the_rows_of_a_transposed_matrix_are_its_columns():
    whole, reads = torch.arange(35).view(7, 5), []
    assert torch.equal(in_memory(transposed(deferred(whole, reads))[1:4]), whole.T[1:4])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 22), min_size=1, max_size=6))
def test_chosen_rows_cost_only_the_blocks_that_hold_them(indices):
    whole, starts = torch.arange(23 * 3).view(23, 3), []
    tensor = Deferred.of(whole.shape, whole.dtype, lambda rows: starts.append(rows.start) or whole[rows], block_rows=4)
    assert torch.equal(chosen_rows(tensor, torch.tensor(indices)), whole[indices])
    assert starts == sorted({index // 4 * 4 for index in indices})
