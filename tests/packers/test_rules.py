"""`limits`, `classes`, `padded` and trees, in every combination, against `naive.Rules`."""

import contextlib
import pickle
import random
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest

import packing
from packing import Cost, InfeasibleError, OversizeError, PackingError, PrefixTree
from tests.conftest import UNJITTED
from tests.packers.test_packers import GREEDY
from tests.support import naive
from tests.support.strategies import POLICIES

pytestmark = pytest.mark.planners

CASES = 40 if UNJITTED else 400


def random_sequences(rng, count, longest):
    sequences = []
    for _ in range(count):
        parent = rng.choice(sequences) if sequences and rng.random() < 0.8 else []
        shared = parent[: rng.choice([len(parent), rng.randint(0, len(parent))])]
        added = rng.choices(range(3), k=rng.randint(0, rng.choice([2, longest])))
        sequences.append((shared + added)[:longest])
    return sequences


@dataclass
class Case:
    lengths: list
    capacity: int
    options: dict
    sequences: list | None

    @property
    def planned(self):
        return self.lengths if self.sequences is None else PrefixTree(self.sequences)

    @property
    def rules(self):
        own = {k: v for k, v in self.options.items() if k not in ("oversize", "together")}
        return naive.Rules(self.capacity, sequences=self.sequences, **own)

    def oracle(self, function):
        return function(self.lengths, self.capacity, sequences=self.sequences, **self.options)

    def check(self, bins, loads, limit_loads):
        """Every entry once, labels whole, and no bin over a cap but for a lone oversize piece."""
        pieces, rules = self.oracle(naive.make_pieces), self.rules
        home = {entry: at for at, entries in enumerate(bins) for entry in entries}
        assert sorted(e for each in bins for e in each) == sorted(e for p in pieces for e in p)
        assert all(len({home[entry] for entry in piece}) == 1 for piece in pieces)
        assert all(rules.fits(entries) or sorted(entries) in pieces for entries in bins)
        assert loads.ravel().tolist() == [rules.load(entries) for entries in bins]
        assert {name: each.ravel().tolist() for name, each in limit_loads.items()} == {
            name: [rules.amounts(entries)[name] for entries in bins] for name in rules.limits
        }

    def check_indices(self, plan, bins):
        entries = [[(index, 0, self.lengths[index]) for index in each] for each in bins]
        self.check(entries, plan.loads, plan.limit_loads)
        check_stored(plan)


def check_stored(plan):
    plan.validate()
    assert pickle.loads(pickle.dumps(plan)) == plan


def random_case(rng, most, kinds=("sum", "padded", "tree"), policies=POLICIES):
    while True:
        case = _draw(rng, most, rng.choice(kinds), rng.choice(["error", *policies]))
        with contextlib.suppress(OverflowError):
            if len(case.oracle(naive.make_pieces)) <= most:
                return case


def _draw(rng, most, kind, policy):
    count, capacity = rng.randint(0, most), rng.choice([6, 12, 30, 100])
    longest = capacity * (1 + (policy != "error")) // rng.choice([1, 2, 4])
    sequences = random_sequences(rng, count, longest) if kind == "tree" else None
    lengths = (
        [rng.randint(0, longest) for _ in range(count)]
        if kind != "tree"
        else [*map(len, sequences)]
    )
    options = {"oversize": policy, **({"padded": True} if kind == "padded" else {})}
    if rng.random() < 0.6:
        caps = {name: rng.choice([0, 1, 5, 14]) for name in "abc"[: rng.randint(1, 3)]}
        past = policy in ("alone", "drop")
        options["limits"] = {
            name: ([rng.randint(0, cap + past) * (rng.random() < 0.6) for _ in lengths], cap)
            for name, cap in caps.items()
        }
    if rng.random() < 0.3:
        options["max_items"] = rng.randint(2, 5)
    if kind != "tree" and rng.random() < 0.3:
        options["align"] = rng.randint(2, 4)
    labels = range(count)
    if kind != "tree" and policy in POLICIES[:3] and rng.random() < 0.3:
        labels = options["together"] = [at // 2 if at < 6 else at for at in range(count)]
    if rng.random() < 0.4:
        by_label = rng.choices(["text", "image", 7][: rng.randint(1, 3)], k=count)
        options["classes"] = [by_label[label] for label in labels]
    return Case(lengths, capacity, options, sequences)


def entries_of(bins):
    return [bins.pieces(b) for b in range(len(bins))]


def greedy_packers_keep_their_rule(rng):
    case, name = random_case(rng, rng.choice([12, 60]), ["sum"]), rng.choice(GREEDY)
    bins = packing.pack(case.lengths, case.capacity, algorithm=name, **case.options)
    assert entries_of(bins) == naive.pack(name, case.lengths, case.capacity, **case.options)
    case.check(entries_of(bins), bins.loads, bins.limit_loads)
    check_stored(bins)


def searches_are_valid_and_bounds_are_proofs(rng):
    case = random_case(rng, rng.choice([7, 7, 40]))
    arguments = case.planned, case.capacity
    bins = packing.fewest_bins(*arguments, effort=rng.choice(["fast", "thorough"]), **case.options)
    case.check(entries_of(bins), bins.loads, bins.limit_loads)
    check_stored(bins)
    bound = packing.lower_bound(*arguments, **case.options)
    assert bound <= bins.lower_bound <= len(bins)
    if len(case.oracle(naive.make_pieces)) <= 7:
        assert bins.lower_bound <= case.oracle(naive.optimum)
    if not case.options.get("padded"):
        greedy = packing.best_fit_decreasing(*arguments, **case.options)
        case.check(entries_of(greedy), greedy.loads, greedy.limit_loads)
        assert greedy.lower_bound <= len(bins) <= len(greedy)


def trees_are_never_worse_than_lengths(rng):
    case = random_case(rng, 30, ["tree"], POLICIES[:3])
    for plan in (packing.best_fit_decreasing, packing.fewest_bins):
        ours, blind = (
            plan(each, case.capacity, **case.options) for each in (case.planned, case.lengths)
        )
        tokens = sum(map(case.rules.load, entries_of(blind)))
        assert (len(ours), ours.loads.sum()) <= (len(blind), tokens)
        assert ours.saved_tokens == ours.sizes.sum() - ours.loads.sum()


def schedules_are_valid(rng):
    case, ranks = random_case(rng, rng.choice([8, 40]), policies=POLICIES[:3]), rng.randint(1, 4)
    settings = {
        "ranks": ranks,
        "multiple_of": rng.choice([1, 1, 2, 3]),
        "cost": rng.choice([None, Cost(3, 1), Cost(0, 0), Cost(1, 1, window=4)]),
        "objective": rng.choice(["lockstep", "total"]),
        "seed": rng.choice([None, 3]),
        "order": rng.choice(["costliest", "pipeline"]),
        **case.options,
    }
    if rng.random() < 0.2:
        labels = case.options.get("together", range(len(case.lengths)))
        settings["owners"] = [label % ranks for label in labels]
    try:
        plan = packing.schedule(case.planned, case.capacity, **settings)
        assert all(each for rank in plan for each in rank)
    except InfeasibleError:
        plan = packing.schedule(case.planned, case.capacity, shortfall="empty", **settings)
        assert not all(each for rank in plan for each in rank)
    case.check_indices(plan, [each for rank in plan for each in rank])
    assert plan.num_microbatches % settings["multiple_of"] == 0
    for slot in zip(*plan, strict=True):
        assert len({case.rules.class_of([index]) for each in slot for index in each}) <= 1
    if "owners" in settings:
        assert all(plan.rank_of[index] == settings["owners"][index] for index in plan.indices)
    elif len(case.oracle(naive.make_pieces)) <= 7 and "classes" not in settings:
        least = max(-(-case.oracle(naive.optimum) // ranks), 1)
        assert plan.lower_bound <= naive.round_up(least, settings["multiple_of"])


def partitions_are_valid(rng):
    case = random_case(rng, 20, ["sum"], ["error"])
    options = {name: each for name, each in case.options.items() if name != "oversize"}
    fewest = len(packing.fewest_bins(case.lengths, case.capacity, **options))
    if fewest:
        count = rng.randint(fewest, len(case.oracle(naive.make_pieces)))
        plan = packing.partition(case.lengths, count, capacity=case.capacity, **options)
        assert len(plan) == count
        case.check_indices(plan, plan)


PROPERTIES = [
    greedy_packers_keep_their_rule,
    searches_are_valid_and_bounds_are_proofs,
    trees_are_never_worse_than_lengths,
    schedules_are_valid,
    partitions_are_valid,
]


@pytest.mark.parametrize("holds", PROPERTIES)
def test_on_random_cases(holds):
    for seed in range(CASES):
        holds(random.Random(seed))


def test_cutting_sorted_items_gives_the_fewest_rectangles():
    for seed in range(CASES // 4):
        rng = random.Random(seed)
        lengths = [rng.randint(0, 12) for _ in range(8)]
        bins = packing.fewest_bins(lengths, 24, padded=True)
        assert len(bins) == bins.lower_bound == naive.optimum(lengths, 24, padded=True)


def test_a_padded_batch_costs_its_rectangle():
    plan = packing.schedule([3, 7], 16, padded=True, align=4, cost=Cost(1, 1))
    assert (plan.loads.tolist(), plan.costs.tolist()) == ([[16]], [[2 * (8 + 64)]])


def test_classes_take_the_fewest_slots_and_stay_balanced():
    rng = np.random.default_rng(0)
    lengths, classes = rng.integers(1, 300, 240), rng.choice(["text", "image"], 240)
    plan = packing.schedule(lengths, 1000, ranks=4, classes=classes)
    alone = (packing.schedule(lengths[classes == each], 1000, ranks=4) for each in set(classes))
    assert plan.num_microbatches == sum(each.num_microbatches for each in alone)
    assert plan.lockstep < 1.01


def test_slots_by_class_on_request():
    classes = ["a", "b"] * 6
    plan = packing.schedule(
        [1] * 12, 9, ranks=2, classes=classes, min_microbatches={"b": 3, "a": 2}
    )
    assert [classes[each[0]] for each in plan[0]] == list("bbbaa")


def test_a_class_with_too_few_items_is_named():
    settings = {"ranks": 2, "classes": ["text", "text", "image"]}
    with pytest.raises(InfeasibleError, match="the class 'image' has 1 items"):
        packing.schedule([1, 1, 1], 5, **settings)
    plan = packing.schedule([1, 1, 1], 5, shortfall="empty", **settings)
    assert Counter(len(each) for rank in plan for each in rank) == {1: 3, 0: 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limits": {"tiles": ([1, -1], 4)}}, "item 1 of the limit 'tiles' is -1"),
        ({"limits": {"tiles": ([None, 1], 4)}}, "item 0 of the limit 'tiles' is None"),
        ({"limits": {"tiles": ([1], 4)}}, "the limit 'tiles' has 1 values for 2 items"),
        ({"limits": {"tiles": ([1, 5], 4)}}, "item 1 has 5 of 'tiles', over its cap of 4"),
        ({"limits": {"tiles": ([1, 1], -4)}}, "the cap of 'tiles' is -4"),
        ({"limits": {"tiles": 4}}, r"limits\['tiles'\] is 4"),
        ({"limits": [([1, 1], 4)]}, "give a mapping"),
        ({"classes": ["a"]}, "classes has 1 values for 2 items"),
        ({"classes": ["a", None]}, "item 1 of classes is None"),
        ({"classes": ["a", "b"], "together": [0, 0]}, "of classes differs from one that goes"),
    ],
)
@pytest.mark.parametrize("plan", [packing.first_fit, packing.fewest_bins, packing.schedule])
def test_bad_rules_are_named(plan, options, message):
    with pytest.raises(PackingError, match=message):
        plan([3, 4], 10, **options)


def test_the_error_for_a_limit_carries_its_facts():
    with pytest.raises(OversizeError) as caught:
        packing.next_fit([3, 4], 10, limits={"tiles": ([1, 5], 4)}, oversize="truncate")
    error = caught.value
    assert (error.index, error.field, error.length, error.capacity) == (1, "tiles", 5, 4)


def test_items_that_need_none_of_a_limit_count_in_the_thorough_bound():
    limits = {"tiles": ([0, 4, 2, 4, 0, 0, 0], 5)}
    bins = packing.fewest_bins([7, 7, 2, 2, 4, 6, 6], 12, effort="thorough", limits=limits)
    assert len(bins) == bins.lower_bound == 4
