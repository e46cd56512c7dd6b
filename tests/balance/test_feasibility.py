"""Where items are barely enough, a planner finds a plan if and only if brute force does."""

import contextlib
import functools
import itertools
import math
import random

import pytest

from packing import (
    InfeasibleError,
    OversizeError,
    PrefixTree,
    context_schedule,
    fewest_bins,
    partition,
    schedule,
)
from tests.conftest import EXAMPLES, jitted_only
from tests.support import naive

pytestmark = jitted_only
LOADS = ("sum", "padded", "tree")


class Case:
    """Items that pair up into `bins` bins with little to spare, under a random mix of rules."""

    def __init__(self, rng, load, bins, count, labelled=True):
        homes = [*range(bins), *(rng.sample([*range(bins)] * 2, count - bins))]
        rng.shuffle(homes)
        self.homes, self.load, self.options, self.capacity = homes, load, {}, 24
        crowd = [homes.count(home) for home in homes]

        def dealt(cap):
            amounts = [0] * count
            for home in range(bins):
                own = [at for at in range(count) if homes[at] == home]
                cuts = [0, *sorted(rng.randint(0, cap) for _ in own[1:]), cap]
                for at, (low, high) in zip(own, itertools.pairwise(cuts), strict=True):
                    amounts[at] = high - low
            return amounts

        self.lengths = dealt(24)
        if load == "padded":
            self.lengths = [rng.randint(1, 24 // each) for each in crowd]
            self.options["padded"] = True
        if load == "tree":
            trunks = [rng.choices((1, 2), k=6) for _ in range(bins)]
            rests = enumerate(zip(homes, dealt(18), strict=True))
            self.tokens = [trunks[home] + [3 + at] * rest for at, (home, rest) in rests]
            self.lengths = list(map(len, self.tokens))
        self.limits = {name: (dealt(9), 9) for name in "ab"[: rng.choice([0, 1, 1, 2, 2])]}
        self.options.update(limits=self.limits, max_items=rng.choice([None, 3]), oversize="alone")
        self.labels = list(range(count))
        if labelled and load != "tree" and rng.random() < 0.2:
            self.labels[homes.index(homes[-1])] = count - 1
            self.options["together"] = self.labels

    @property
    def given(self):
        return PrefixTree(self.tokens) if self.load == "tree" else self.lengths

    def fits(self, items):
        lengths = [self.lengths[at] for at in items]
        load = len(items) * max(lengths) if self.load == "padded" else sum(lengths)
        if self.load == "tree":
            rows = [self.tokens[at] for at in items]
            load = len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
        return len({self.labels[at] for at in items}) == 1 or (
            load <= self.capacity
            and len(items) <= (self.options["max_items"] or math.inf)
            and all(sum(each[at] for at in items) <= cap for each, cap in self.limits.values())
        )

    def splits(self, items, k):
        """Every way to make `k` bins of these items' labels."""
        labels, fits = sorted({self.labels[at] for at in items}), functools.cache(self.fits)
        for split in naive.splits(labels, k) if k <= len(labels) else ():
            if all(fits(tuple(at for at in items if self.labels[at] in own)) for own in split):
                yield split

    def can_fill(self, items, k):
        return any(self.splits(items, k)) if items and k else not (items or k)


def agrees(exists, call):
    if not exists:
        with pytest.raises(InfeasibleError, match=r"^proven impossible"):
            call()
        return None
    plan = call()
    plan.validate()
    return plan


@pytest.mark.parametrize("shared", ["freely", "owners", "classes"])
@pytest.mark.parametrize("load", LOADS)
def test_schedule(load, shared):
    for seed in range(EXAMPLES // 2):
        rng = random.Random(seed)
        ranks, multiple = rng.choice([(3, 1), (4, 1), (2, 2), (1, 4), (1, 3)])
        if shared != "freely":
            ranks, multiple = (2, 3) if shared == "owners" else rng.choice([(1, 6), (3, 2), (3, 1)])
        bins = ranks * multiple * (1 + (shared == "classes" and multiple == 1))
        count = rng.randint(bins + 1, 2 * bins - 1)
        case = Case(rng, load, bins, count)
        if seed % 3 == 0:  # then a plan may not exist
            case.capacity -= 1
        sides = [home % 2 for home in case.homes]
        halves = [[at for at in range(count) if sides[at] == side] for side in (0, 1)]
        if shared == "freely":
            exists = case.can_fill(range(count), bins)
        elif shared == "owners":
            exists = any(all(case.can_fill(own, k) for own in halves) for k in (3, 6))
        else:
            ways = [[k for k in range(1, 9) if case.can_fill(own, k * ranks)] for own in halves]
            exists = any(sum(way) % multiple == 0 for way in itertools.product(*ways))
        options = {**case.options, "ranks": ranks, "multiple_of": multiple}
        options.update({} if shared == "freely" else {shared: sides}, seed=rng.choice([None, 1]))
        plan = agrees(exists, functools.partial(schedule, case.given, case.capacity, **options))
        assert all(case.fits(items) for rank in plan or () for items in rank)


@pytest.mark.parametrize("load", LOADS)
def test_a_larger_schedule_that_is_known_to_exist(load):
    for seed in range(EXAMPLES // 10):
        rng = random.Random(seed)
        ranks = rng.choice([12, 16, 32])
        case = Case(rng, load, ranks, ranks * 3 // 2, labelled=False)
        plan = schedule(case.given, case.capacity, ranks=ranks, **case.options)
        assert all(case.fits(items) for (items,) in plan)


@pytest.mark.parametrize("rule", ["none", "equal_size", "classes"])
def test_partition(rule):
    for seed in range(EXAMPLES):
        rng = random.Random(seed)
        k = rng.randint(2, 3)
        count = rng.randint(k + 2, min(3 * k, 8))
        case = Case(rng, "sum", k, count)
        classes = [home % 2 * (rule == "classes") for home in case.homes]
        exists = any(
            all(len({classes[label] for label in own}) == 1 for own in split)
            and (rule != "equal_size" or max(map(len, split)) - min(map(len, split)) <= 1)
            for split in case.splits(range(count), k)
        )
        options = {"classes": classes} if rule == "classes" else {"equal_size": rule != "none"}
        options.update(case.options, capacity=case.capacity)
        plan = agrees(exists, functools.partial(partition, case.lengths, k, **options))
        assert all(map(case.fits, plan or ()))


def can_shard(lengths, capacity, ranks, max_cp, multiple_of, align, max_items):
    sizes = [size for size in {1, 2, 4, 8, ranks} if size <= max_cp]

    @functools.cache
    def fitting(items):
        units = {size: math.lcm(align, 2 * size if size > 1 else 1) for size in sizes}
        tokens = {size: sum(naive.round_up(n, units[size]) for n in items) for size in sizes}
        return [s for s in sizes if tokens[s] <= capacity * s and len(items) <= (max_items or 99)]

    def tiles(widths):
        free = [ranks] * (sum(widths) // ranks)
        for width in sorted(widths, reverse=True):
            if not free or max(free) < width:
                return False
            free[next(at for at, room in enumerate(free) if room >= width)] -= width
        return len(free) % multiple_of == 0

    return any(
        tiles(widths)
        for k in range(1, len(lengths) + 1)
        for split in naive.splits(lengths, k)
        for widths in itertools.product(*(fitting(tuple(own)) for own in split))
    )


def test_context_schedule():
    for seed in range(2 * EXAMPLES):
        rng = random.Random(seed)
        ranks, capacity = rng.choice([2, 3, 4, 5, 6, 7, 8, 12]), rng.choice([3, 4, 9])
        rules = {
            "ranks": ranks,
            "max_cp": rng.choice([ranks, ranks, math.gcd(ranks, 4)]),
            "multiple_of": rng.choice([1, 1, 2, 3]),
            "align": rng.choice([1, 1, 2, 3]),
            "max_items": rng.choice([None, None, 2]),
        }
        longest = max((capacity - 3) * rules["max_cp"], 2)
        lengths = [rng.randint(1, longest) for _ in range(rng.randint(1, 5))]
        with contextlib.suppress(OversizeError):
            exists = can_shard(lengths, capacity, **rules)
            agrees(exists, functools.partial(context_schedule, lengths, capacity, **rules))


def test_plans_that_the_first_search_misses():
    rules = {"padded": True, "limits": {"a": ([2, 4, 7, 9, 5], 9)}}
    plan = schedule([6, 6, 5, 4, 1], 12, ranks=3, **rules)
    assert sorted(items for (items,) in plan) == [[0, 2], [1, 4], [3]]
    assert len(fewest_bins([6, 6, 5, 4, 1], 12, effort="thorough", **rules)) == 3
    rows = [(1, 5, 4), (1, 4, 3), (2, 6, 2), (2, 5, 2), (1, 5, 0), (1, 5, 3), (1, 3, 0)]
    tree = PrefixTree([[t] * shared + [9 + at] * own for at, (t, shared, own) in enumerate(rows)])
    schedule(tree, 10, ranks=4, limits={"a": ([2, 3, 4, 4, 1, 9, 7], 9)}).validate()
    assert context_schedule([3, 2], 3, ranks=3, align=3).tolist() == [[[0], [1]]] * 3
    assert context_schedule([57, 37, 6, 69, 45], 9, ranks=12, multiple_of=3).num_microbatches == 3
    assert context_schedule([3] * 31, 3, ranks=3, align=3).num_microbatches >= 11
