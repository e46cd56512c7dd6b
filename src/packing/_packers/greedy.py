"""The seven greedy packers, behind one signature."""

from typing import Protocol

import numpy as np

from packing._inputs import MAX_LENGTH, MAX_TOTAL, as_int64, check_lengths, whole_number
from packing._kernels.bins import all_fit, group
from packing._packers.assemble import add_alone, assemble
from packing._packers.placement import GREEDY, Greedy
from packing._pieces import PLAIN, make_pieces, read_options
from packing._result import Packing
from packing._types import Labels, Numbers, Oversize

_OPTIONS = """
    Options:
        oversize: what becomes of an item over the capacity: "error", "alone" (a bin of its own),
            "drop", "truncate" or "split".
        align: each item occupies its length rounded up to this multiple.
        max_items: the most items in a bin.
        together: one label an item; items with one label share a bin.
    """
_LARGE = 2**14
_INT64 = np.dtype(np.int64)
_UINT32 = np.dtype(np.uint32)


class Packer(Protocol):
    def __call__(
        self,
        lengths: Numbers,
        capacity: int,
        *,
        oversize: Oversize = "error",
        align: int = 1,
        max_items: int | None = None,
        together: Labels | None = None,
    ) -> Packing: ...


def _packer(name: str, algorithm: Greedy) -> Packer:
    place = algorithm.place

    def packer(
        lengths: Numbers,
        capacity: int,
        *,
        oversize: Oversize = "error",
        align: int = 1,
        max_items: int | None = None,
        together: Labels | None = None,
    ) -> Packing:
        given = as_int64(lengths)
        count = len(given)
        if count < _LARGE:
            sizes, indices = given.copy(), np.empty(count, _INT64)
        else:
            # Page faults rival the packing itself, and one large block takes far fewer than two.
            sizes, indices = np.empty((2, count), _INT64)
            sizes[:] = given
        if (
            count
            and type(capacity) is int
            and max_items is None
            and together is None
            and align is PLAIN.align
            and oversize is PLAIN.oversize
            and 0 < capacity <= MAX_LENGTH
            and count * capacity <= MAX_TOTAL
            and all_fit(sizes, capacity)
        ):
            # All is plainly well, and items are their own pieces. On a small batch, the general
            # steps below would cost more than the packing.
            bin_of = np.empty(count, _UINT32)
            offsets = np.empty(place(sizes, capacity, count, bin_of) + 1, _INT64)
            group(bin_of, indices, offsets)
            return Packing(sizes, capacity, PLAIN, indices, offsets)
        check_lengths(sizes)
        capacity = whole_number(capacity, "capacity")
        options = read_options(count, oversize, align, max_items, together)
        pieces = make_pieces(sizes, capacity, options)
        assignment = add_alone(pieces, algorithm.assign(pieces.instance()), algorithm.decreasing)
        return assemble(sizes, capacity, options, pieces, assignment, spare=indices)

    packer.__name__ = packer.__qualname__ = name
    return packer


PACKERS = {name: _packer(name, algorithm) for name, algorithm in GREEDY.items()}
globals().update(PACKERS)  # where pickle looks for them


def _documented(name: str, doc: str) -> Packer:
    PACKERS[name].__doc__ = doc + _OPTIONS
    return PACKERS[name]


next_fit = _documented(
    "next_fit",
    """Put each item in the newest bin, or else open one. Keeps the input order. O(N).

    >>> next_fit([6, 8, 5, 2], 10).tolist()
    [[0], [1], [2, 3]]
    """,
)
first_fit = _documented(
    "first_fit",
    """Put each item in the earliest bin that has room. O(N log N).

    >>> first_fit([6, 8, 5, 2], 10).tolist()
    [[0, 3], [1], [2]]
    """,
)
best_fit = _documented(
    "best_fit",
    """Put each item in the fullest bin that has room; the earliest wins a tie. O(N log N).

    >>> best_fit([6, 8, 5, 2], 10).tolist()
    [[0], [1, 3], [2]]
    """,
)
worst_fit = _documented(
    "worst_fit",
    """Put each item in the emptiest bin, if it has room; the earliest wins a tie. O(N log N).

    >>> worst_fit([6, 8, 5, 2], 10).tolist()
    [[0], [1], [2, 3]]
    """,
)
first_fit_decreasing = _documented(
    "first_fit_decreasing",
    """First-fit from the longest item down; equal items go in input order. O(N log N).

    >>> first_fit_decreasing([1, 4, 7, 5], 10).tolist()
    [[0, 2], [1, 3]]
    """,
)
best_fit_decreasing = _documented(
    "best_fit_decreasing",
    """Best-fit from the longest item down; equal items go in input order. O(N log N).

    >>> best_fit_decreasing([1, 4, 7, 5], 10).tolist()
    [[2], [0, 1, 3]]
    """,
)
worst_fit_decreasing = _documented(
    "worst_fit_decreasing",
    """Worst-fit from the longest item down; equal items go in input order. O(N log N).

    >>> worst_fit_decreasing([1, 6, 8], 10).tolist()
    [[2], [0, 1]]
    """,
)
