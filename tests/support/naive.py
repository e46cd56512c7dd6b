"""The oracle: each algorithm and option as plainly as it can be written."""

import functools
from dataclasses import dataclass, field


def round_up(length, align):
    return -(-length // align) * align


@dataclass
class Rules:
    """What a bin may hold. An entry is (index, start, size), and `sequences` make a tree."""

    capacity: int
    align: int = 1
    max_items: int | None = None
    limits: dict = field(default_factory=dict)
    classes: list | None = None
    padded: bool = False
    sequences: list | None = None

    def load(self, entries):
        if self.sequences is not None:
            # A cut that starts inside its item shares nothing.
            return len(
                {
                    (index, start, end) if start else tuple(self.sequences[index][: end + 1])
                    for index, start, size in entries
                    for end in range(size)
                }
            )
        sizes = [round_up(size, self.align) for _, _, size in entries]
        return len(sizes) * max(sizes, default=0) if self.padded else sum(sizes)

    def amounts(self, entries):
        return {
            name: sum(amounts[index] for index, _, _ in entries)
            for name, (amounts, _) in self.limits.items()
        }

    def within_limits(self, entries):
        return all(total <= self.limits[name][1] for name, total in self.amounts(entries).items())

    def class_of(self, entry):
        return None if self.classes is None else self.classes[entry[0]]

    def fits(self, entries):
        return (
            self.load(entries) <= self.capacity
            and self.within_limits(entries)
            and len(entries) <= (self.max_items or len(entries))
            and len(set(map(self.class_of, entries))) <= 1
        )


def make_pieces(lengths, capacity, oversize="error", align=1, together=None, **options):
    """Each piece as a list of (index, start, size)."""
    groups, rules = {}, Rules(capacity, align, **options)
    for index, length in enumerate(lengths):
        groups.setdefault(index if together is None else together[index], []).append(
            (index, 0, length)
        )
    step = capacity // align * align
    pieces = []
    for group in groups.values():
        index, _, length = group[0]
        if (rules.load(group) <= capacity and rules.within_limits(group)) or oversize == "alone":
            pieces.append(group)
        elif oversize == "drop":
            continue
        elif oversize == "error" or step == 0 or not rules.within_limits(group):
            raise OverflowError(index)
        elif oversize == "truncate":
            pieces.append([(index, 0, step)])
        else:
            pieces += [[(index, at, min(step, length - at))] for at in range(0, length, step)]
    return pieces


def occupied(entries, align=1):
    return sum(round_up(size, align) for _, _, size in entries)


def pack(algorithm, lengths, capacity, oversize="error", together=None, **options):
    """The bins in the order opened, each a sorted list of (index, start, size)."""
    pieces = make_pieces(lengths, capacity, oversize, together=together, **options)
    rules = Rules(capacity, **options)
    if algorithm.endswith("_decreasing"):
        pieces.sort(key=lambda piece: -rules.load(piece))
    rule = algorithm.split("_")[0]
    bins, by_class = [], {}
    for piece in pieces:
        shared = by_class.setdefault(rules.class_of(piece[0]), [])
        fitting = [
            entries
            for entries in (shared[-1:] if rule == "next" else shared)
            if rules.fits(entries + piece)
        ]
        if not fitting:
            bins.append(list(piece))
            if rules.fits(piece):
                shared.append(bins[-1])
        elif rule == "best":
            max(fitting, key=rules.load).extend(piece)
        elif rule == "worst":
            min(fitting, key=rules.load).extend(piece)
        else:
            fitting[0].extend(piece)
    return [sorted(entries) for entries in bins]


def optimum(lengths, capacity, oversize="error", together=None, **options):
    """The fewest bins, by trying every subset."""
    pieces = make_pieces(lengths, capacity, oversize, together=together, **options)
    rules = Rules(capacity, **options)

    @functools.cache
    def fits(mask):
        entries = [entry for i, piece in enumerate(pieces) if mask >> i & 1 for entry in piece]
        return mask & (mask - 1) == 0 or rules.fits(entries)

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
