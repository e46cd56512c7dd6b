"""`pack_histogram`."""

import itertools
from collections.abc import Mapping

import numpy as np

from packing._bounds import histogram_bound
from packing._errors import OversizeError, PackingError
from packing._inputs import MAX_LENGTH, MAX_TOTAL, one_of, show, whole_number
from packing._packers.fewest.diving import Best
from packing._packers.fewest.items import EFFORTS, Effort
from packing._packers.fewest.recipes import pack_stock, search_thoroughly
from packing._packers.fewest.stock import Recipe, Stock
from packing._patterns import Contents, Patterns
from packing._pieces import read_options, sum_by
from packing._progress import Report, reporter

MAX_COUNT = 2**48
MAX_DISTINCT = 10_000_000


def pack_histogram(
    counts: Mapping[int, int],
    capacity: int,
    *,
    align: int = 1,
    max_items: int | None = None,
    effort: Effort = "fast",
    progress: bool | Report = False,
) -> Patterns:
    """`fewest_bins` for `counts[length]` items of each length, which are never listed.

    Time and memory follow the distinct lengths. `effort` and `progress` are as in `fewest_bins`.

    >>> list(pack_histogram({4: 2000, 3: 4000}, 10))
    [((4, 3, 3), 2000)]
    """
    capacity = whole_number(capacity, "capacity")
    one_of(effort, "effort", EFFORTS)
    _, align, max_items, _ = read_options(0, "error", align, max_items, None)
    histogram = _read_histogram(counts, capacity, align)
    max_items = min(max_items or MAX_COUNT, max(sum(histogram.values()), 1))
    zeros = histogram.pop(0, 0)
    lengths = np.array(list(histogram), np.int64)
    sizes, kinds = np.unique(-(-lengths // align), return_inverse=True)
    totals = sum_by(kinds, np.array(list(histogram.values()), np.int64), len(sizes))
    stock = Stock(sizes, totals, capacity // align, max_items)

    # Empty items take the places that the others leave.
    for_places = -(-(zeros + int(totals.sum())) // max_items)
    bound = max(histogram_bound(*stock[:4]), for_places)
    with reporter(progress) as report:
        best = Best(pack_stock(stock, bound), bound, report)
        report(max(best.bins, bound), bound)
        if effort == "thorough" and best.bins > bound:
            search_thoroughly(stock, best)
    groups = _real_lengths(best.recipe, histogram, kinds.tolist())
    return Patterns(_add_zeros(groups, zeros, max_items), capacity, best.bound)


def _read_histogram(counts: Mapping[int, int], capacity: int, align: int) -> dict[int, int]:
    """The lengths that occur, ascending, with their counts."""
    if not hasattr(counts, "items"):
        raise PackingError(
            f"counts is {show(counts)}; give a mapping from length to count, such as a Counter"
        )
    if len(counts) > MAX_DISTINCT:
        raise PackingError(
            f"counts has {len(counts):,} lengths, past the limit of {MAX_DISTINCT:,}; "
            "use fewest_bins on the items"
        )
    histogram: dict[int, int] = {}
    for index, (key, value) in enumerate(counts.items()):
        length = whole_number(key, "a length in counts", 0, MAX_LENGTH)
        count = whole_number(value, f"the count of length {length}", 0, MAX_COUNT)
        occupied = -(-length // align) * align
        if count and occupied > capacity:
            padding = f", which occupies {occupied} with align={align}" * (occupied != length)
            raise OversizeError(
                f"counts has {count:,} items of length {length}{padding}, over the capacity of "
                f"{capacity}; raise the capacity, or leave that length out",
                index,
                length,
                capacity,
            )
        if count:
            histogram[length] = histogram.get(length, 0) + count
    items = sum(histogram.values())
    tokens = sum(-(-length // align) * align * count for length, count in histogram.items())
    if items > MAX_COUNT or tokens > MAX_TOTAL:
        raise PackingError(
            f"counts holds {items:,} items and {tokens:,} tokens, past the limit of "
            f"{MAX_COUNT:,} items or {MAX_TOTAL:,} tokens; pack them in parts"
        )
    return dict(sorted(histogram.items()))


def _real_lengths(
    recipe: Recipe, histogram: dict[int, int], kinds: list[int]
) -> list[tuple[Contents, int]]:
    """Fill each kind's places with the lengths that alignment rounded up to it."""
    pairs = zip(kinds, histogram, strict=True)
    supplies = {
        kind: [[length, histogram[length]] for _, length in run]
        for kind, run in itertools.groupby(pairs, key=lambda pair: pair[0])
    }
    groups = []
    for pattern, left in recipe.items():
        while left:
            # As many equal bins as the current lengths can fill, or else one that mixes lengths.
            repeats = max(1, min(left, *(supplies[k][-1][1] // copies for k, copies in pattern)))
            contents = []
            for kind, wanted in reversed(pattern):
                while wanted:
                    length, count = supplies[kind].pop()
                    copies = min(wanted, count)
                    if count > copies * repeats:
                        supplies[kind].append([length, count - copies * repeats])
                    contents.append((length, copies))
                    wanted -= copies
            groups.append((tuple(contents), repeats))
            left -= repeats
    return groups


def _add_zeros(
    groups: list[tuple[Contents, int]], zeros: int, max_items: int
) -> list[tuple[Contents, int]]:
    if zeros and groups:
        # Spread out, so that no one bin lists them all.
        fullest = max(sum(copies for _, copies in contents) for contents, _ in groups)
        max_items = min(max_items, fullest + -(-zeros // sum(repeats for _, repeats in groups)))
    filled = []
    for contents, left in [*groups, ((), zeros)]:
        places = max_items - sum(copies for _, copies in contents)
        while left and zeros and places:
            each = min(places, zeros)
            repeats = min(left, zeros // each)
            filled.append(((*contents, (0, each)), repeats))
            left, zeros = left - repeats, zeros - repeats * each
        if left and contents:
            filled.append((contents, left))
    return filled
