import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packing import PackingError, layout
from tests.support.naive import round_up

pytestmark = pytest.mark.planners


@given(
    st.lists(st.integers(0, 20), max_size=8),
    st.integers(1, 5),
    st.integers(1, 16),
    st.integers(1, 3),
)
def test_against_a_row_built_token_by_token(lengths, align, multiple, cp):
    unit = 2 * cp if cp > 1 else 1
    widths = [round_up(length, math.lcm(align, unit)) for length in lengths]
    tail = -sum(widths) % math.lcm(multiple, unit)
    sequences = [*zip(lengths, widths, strict=True), *[(0, tail)] * (tail > 0)]
    tokens = [
        (s, at, real, width) for s, (real, width) in enumerate(sequences) for at in range(width)
    ]

    row = layout(lengths, align=align, pad_to_multiple=multiple, cp=cp)
    assert np.diff(row.cu_seqlens).tolist() == [real for real, _ in sequences]
    assert np.diff(row.cu_seqlens_padded).tolist() == [width for _, width in sequences]
    assert row.seq_idx.tolist() == [s for s, *_ in tokens]
    assert row.position_ids.tolist() == [at for _, at, *_ in tokens]
    assert row.token_indices.tolist() == [
        i for i, (_, at, real, _) in enumerate(tokens) if at < real
    ]
    assert row.max_seqlen == max([0, *widths, tail])
    for rank in range(cp):
        chunks = (rank, 2 * cp - 1 - rank)
        expected = [
            i for i, (_, at, _, width) in enumerate(tokens) if at * 2 * cp // width in chunks
        ]
        assert row.cp_indices(rank).tolist() == expected


def test_small_cases():
    assert layout([2, 1, 1, 3]).cu_seqlens.tolist() == [0, 2, 3, 4, 7]
    row = layout([5, 3], cp=2)
    assert (row.cu_seqlens.tolist(), row.cu_seqlens_padded.tolist()) == ([0, 5, 8], [0, 8, 12])
    assert row.cu_seqlens.dtype == row.cu_seqlens_padded.dtype == row.seq_idx.dtype == np.int32
    assert repr(layout([4, 9]).max_seqlen) == "9"


def test_refusals():
    assert layout([2**31 - 1]).cu_seqlens[-1] == 2**31 - 1
    for lengths, options in (
        ([2**30] * 2, {}),
        ([2**31 - 1], {"pad_to_multiple": 2}),
        ([2**48], {}),
    ):
        with pytest.raises(PackingError, match="past the int32 limit"):
            layout(lengths, **options)
    with pytest.raises(PackingError, match="cp_rank is 2"):
        layout([4], cp=2).cp_indices(2)
    with pytest.raises(PackingError, match="cp is 0"):
        layout([4], cp=0)
