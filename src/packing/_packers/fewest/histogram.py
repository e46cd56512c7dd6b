"""`pack_histogram`."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from packing._core.bounds import histogram_bound
from packing._core.errors import PackingError, with_context
from packing._core.inputs import MAX_LENGTH, MAX_TOTAL, flag, one_of, show, whole_number
from packing._core.loads import sum_by
from packing._core.options import aligned, read_options
from packing._core.pieces import make_pieces, oversize_error
from packing._core.problem import Cap
from packing._packers.fewest.diving import Best
from packing._packers.fewest.items import EFFORTS, Effort
from packing._packers.fewest.recipes import by_rounding, pack_stock, search_thoroughly
from packing._packers.fewest.stock import Recipe
from packing._plans.patterns import Contents, Patterns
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
    progress = progress if callable(progress) else flag(progress, "progress")
    options = read_options(0, oversize="alone", align=align, max_items=max_items)
    histogram = _read_histogram(counts, options.align)
    max_items = min(options.max_items or MAX_COUNT, max(sum(histogram.values()), 1))
    zeros = histogram.pop(0, 0)
    lengths = np.array(list(histogram), np.int64)
    pieces = make_pieces(lengths, capacity, options)
    if pieces.alone is not None:
        raise _oversize(counts, set(lengths[pieces.alone].tolist()), capacity, options.align)
    sizes, kinds = np.unique(pieces.problem.sizes, return_inverse=True)
    totals = sum_by(kinds, np.array(list(histogram.values()), np.int64), len(sizes))
    stock = replace(pieces.problem, sizes=sizes, caps=(Cap(max_items),), copies=totals)

    # Empty items take the places that the others leave.
    for_places = -(-(zeros + int(totals.sum())) // max_items)
    bound = max(histogram_bound(sizes, totals, stock.capacity, max_items), for_places)
    with reporter(progress) as report:
        best = Best(pack_stock(stock, bound), bound, report)
        report(max(best.bins, bound), bound)
        if best.bins > bound:
            (search_thoroughly if effort == "thorough" else by_rounding)(stock, best)
    groups = _real_lengths(best.recipe, histogram, kinds.tolist())
    return Patterns(_add_zeros(groups, zeros, max_items), capacity, best.bound)


def _oversize(counts: Mapping[int, int], over: set[int], capacity: int, align: int) -> PackingError:
    index, (length, count) = next(each for each in enumerate(counts.items()) if each[1][0] in over)
    error = oversize_error(index, [int(length)], capacity, align, f"{int(count):,} items of length")
    advice = "raise the capacity, or leave that length out"
    return with_context(error, subject="{field}", field="counts", advice=advice)


def _read_histogram(counts: Mapping[int, int], align: int) -> dict[int, int]:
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
    for key, value in counts.items():
        length = whole_number(key, "a length in counts", 0, MAX_LENGTH)
        count = whole_number(value, f"the count of length {length}", 0, MAX_COUNT)
        if count:
            histogram[length] = histogram.get(length, 0) + count
    items = sum(histogram.values())
    tokens = sum(aligned(length, align) * count for length, count in histogram.items())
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
