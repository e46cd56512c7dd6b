"""The seven greedy packers. Each is spelt out, so that editors and `help` can show it."""

from packing._core.options import Limits
from packing._core.prefixes import Sequences
from packing._core.types import Labels, Numbers, Oversize
from packing._packers.greedy_call import pack_greedily
from packing._plans.packed import Packing


def next_fit(
    lengths: Numbers,
    capacity: int,
    *,
    oversize: Oversize = "error",
    align: int = 1,
    max_items: int | None = None,
    together: Labels | None = None,
    limits: Limits | None = None,
    classes: Labels | None = None,
) -> Packing:
    """Put each item in the newest bin, or else open one. Keeps the input order. O(N).

    The options are those of `best_fit_decreasing`.

    >>> next_fit([6, 8, 5, 2], 10).tolist()
    [[0], [1], [2, 3]]
    """
    return pack_greedily(
        "next_fit", lengths, capacity, oversize, align, max_items, together, limits, classes
    )


def first_fit(
    lengths: Numbers,
    capacity: int,
    *,
    oversize: Oversize = "error",
    align: int = 1,
    max_items: int | None = None,
    together: Labels | None = None,
    limits: Limits | None = None,
    classes: Labels | None = None,
) -> Packing:
    """Put each item in the earliest bin that has room. O(N log N).

    The options are those of `best_fit_decreasing`.

    >>> first_fit([6, 8, 5, 2], 10).tolist()
    [[0, 3], [1], [2]]
    """
    return pack_greedily(
        "first_fit", lengths, capacity, oversize, align, max_items, together, limits, classes
    )


def best_fit(
    lengths: Numbers,
    capacity: int,
    *,
    oversize: Oversize = "error",
    align: int = 1,
    max_items: int | None = None,
    together: Labels | None = None,
    limits: Limits | None = None,
    classes: Labels | None = None,
) -> Packing:
    """Put each item in the fullest bin that has room; the earliest wins a tie. O(N log N).

    The options are those of `best_fit_decreasing`.

    >>> best_fit([6, 8, 5, 2], 10).tolist()
    [[0], [1, 3], [2]]
    """
    return pack_greedily(
        "best_fit", lengths, capacity, oversize, align, max_items, together, limits, classes
    )


def worst_fit(
    lengths: Numbers,
    capacity: int,
    *,
    oversize: Oversize = "error",
    align: int = 1,
    max_items: int | None = None,
    together: Labels | None = None,
    limits: Limits | None = None,
    classes: Labels | None = None,
) -> Packing:
    """Put each item in the emptiest bin, if it has room; the earliest wins a tie. O(N log N).

    The options are those of `best_fit_decreasing`.

    >>> worst_fit([6, 8, 5, 2], 10).tolist()
    [[0], [1], [2, 3]]
    """
    return pack_greedily(
        "worst_fit", lengths, capacity, oversize, align, max_items, together, limits, classes
    )


def first_fit_decreasing(
    lengths: Numbers,
    capacity: int,
    *,
    oversize: Oversize = "error",
    align: int = 1,
    max_items: int | None = None,
    together: Labels | None = None,
    limits: Limits | None = None,
    classes: Labels | None = None,
) -> Packing:
    """First-fit from the longest item down; equal items go in input order. O(N log N).

    The options are those of `best_fit_decreasing`.

    >>> first_fit_decreasing([1, 4, 7, 5], 10).tolist()
    [[0, 2], [1, 3]]
    """
    return pack_greedily(
        "first_fit_decreasing",
        lengths,
        capacity,
        oversize,
        align,
        max_items,
        together,
        limits,
        classes,
    )


def best_fit_decreasing(
    lengths: Numbers | Sequences,
    capacity: int,
    *,
    oversize: Oversize = "error",
    align: int = 1,
    max_items: int | None = None,
    together: Labels | None = None,
    limits: Limits | None = None,
    classes: Labels | None = None,
) -> Packing:
    """Best-fit from the longest item down; equal items go in input order. O(N log N).

    Args:
        lengths: one whole number per item, in a list, array, tensor or any other iterable.
            This packer also takes a `PrefixTree`.
        capacity: the most tokens in a bin.
        oversize: what becomes of an item over the capacity: "error", "alone" (a bin of its own),
            "drop", "truncate" or "split".
        align: each item occupies its length rounded up to this multiple.
        max_items: the most items in a bin.
        together: one label per item; items with one label share a bin.
        limits: further caps by name, each with one amount an item: `{"tiles": (amounts, 14)}`.
        classes: one label per item; items with different labels never share a bin.

    >>> best_fit_decreasing([1, 4, 7, 5], 10).tolist()
    [[2], [0, 1, 3]]
    """
    return pack_greedily(
        "best_fit_decreasing",
        lengths,
        capacity,
        oversize,
        align,
        max_items,
        together,
        limits,
        classes,
    )


def worst_fit_decreasing(
    lengths: Numbers,
    capacity: int,
    *,
    oversize: Oversize = "error",
    align: int = 1,
    max_items: int | None = None,
    together: Labels | None = None,
    limits: Limits | None = None,
    classes: Labels | None = None,
) -> Packing:
    """Worst-fit from the longest item down; equal items go in input order. O(N log N).

    The options are those of `best_fit_decreasing`.

    >>> worst_fit_decreasing([1, 6, 8], 10).tolist()
    [[2], [0, 1]]
    """
    return pack_greedily(
        "worst_fit_decreasing",
        lengths,
        capacity,
        oversize,
        align,
        max_items,
        together,
        limits,
        classes,
    )
