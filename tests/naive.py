"""The oracle: each algorithm and option as plainly as it can be written."""

import functools


def round_up(length, align):
    return -(-length // align) * align


def make_pieces(lengths, capacity, oversize="error", align=1, together=None):
    """Each piece as a list of (index, start, size)."""
    groups = {}
    for index, length in enumerate(lengths):
        groups.setdefault(index if together is None else together[index], []).append(
            (index, 0, length)
        )
    step = capacity // align * align
    pieces = []
    for group in groups.values():
        index, _, length = group[0]
        if occupied(group, align) <= capacity or oversize == "alone":
            pieces.append(group)
        elif oversize == "drop":
            continue
        elif oversize == "error" or step == 0:
            raise OverflowError(index)
        elif oversize == "truncate":
            pieces.append([(index, 0, step)])
        else:
            pieces += [[(index, at, min(step, length - at))] for at in range(0, length, step)]
    return pieces


def occupied(entries, align=1):
    return sum(round_up(size, align) for _, _, size in entries)


def pack(algorithm, lengths, capacity, max_items=None, align=1, **options):
    """The bins in the order opened, each a sorted list of (index, start, size)."""
    pieces = make_pieces(lengths, capacity, align=align, **options)
    if algorithm.endswith("_decreasing"):
        pieces.sort(key=lambda piece: -occupied(piece, align))
    rule = algorithm.split("_")[0]
    bins, shared = [], []
    for piece in pieces:
        fitting = [
            entries
            for entries in (shared[-1:] if rule == "next" else shared)
            if occupied(entries + piece, align) <= capacity
            and (max_items is None or len(entries + piece) <= max_items)
        ]
        if not fitting:
            bins.append(list(piece))
            if occupied(piece, align) <= capacity:
                shared.append(bins[-1])
        elif rule == "best":
            max(fitting, key=lambda entries: occupied(entries, align)).extend(piece)
        elif rule == "worst":
            min(fitting, key=lambda entries: occupied(entries, align)).extend(piece)
        else:
            fitting[0].extend(piece)
    return [sorted(entries) for entries in bins]


def optimum(lengths, capacity, max_items=None, align=1, **options):
    """The fewest bins, by trying every subset."""
    pieces = make_pieces(lengths, capacity, align=align, **options)

    @functools.cache
    def fits(mask):
        entries = [entry for i, piece in enumerate(pieces) if mask >> i & 1 for entry in piece]
        return mask & (mask - 1) == 0 or (
            occupied(entries, align) <= capacity and len(entries) <= (max_items or len(entries))
        )

    @functools.cache
    def fewest(mask):
        best, part = mask.bit_count(), mask
        while part:
            if part & mask & -mask and fits(part):
                best = min(best, 1 + fewest(mask ^ part))
            part = (part - 1) & mask
        return best

    return fewest(2 ** len(pieces) - 1)


def karmarkar_karp(costs, k):
    """The parts that largest differencing makes, as lists of indices."""

    def total(part):
        return sum(costs[index] for index in part)

    states = [[[index]] + [[] for _ in range(k - 1)] for index in range(len(costs))]
    while len(states) > 1:
        states.sort(key=lambda state: total(state[0]) - total(state[-1]))
        joined = [a + b for a, b in zip(states.pop(), reversed(states.pop()), strict=True)]
        states.append(sorted(joined, key=total, reverse=True))
    return states[0]


def splits(items, k):
    """Every way to divide `items` into k non-empty parts."""
    if len(items) == k or k == 1:
        yield [[item] for item in items] if k > 1 else [list(items)]
        return
    for parts in splits(items[1:], k - 1):
        yield [[items[0]], *parts]
    for parts in splits(items[1:], k):
        for at in range(k):
            yield [*parts[:at], [items[0], *parts[at]], *parts[at + 1 :]]
