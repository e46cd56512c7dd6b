"""python -m tests.soak CASES [SEED]: the property tests on plain random cases.

Hypothesis spends most of its time making cases, which rules out a million of them.
"""

import random
import sys
import warnings

from hypothesis.errors import UnsatisfiedAssumption

from packing import Cost
from tests import test_stream, test_trees
from tests.balance import test_balance
from tests.context import test_context
from tests.packers import test_fewest, test_packers, test_rules
from tests.support.strategies import POLICIES, feasible_labels

SEEDED = [*test_rules.PROPERTIES, *test_trees.PROPERTIES, test_context.plans_keep_the_contract]


def from_seed(holds, seed):
    holds(random.Random(seed))


def problem(rng, most, policies=POLICIES):
    capacity = rng.choice([rng.randint(1, 30), rng.randint(1, 30), 100, 70_000, 2**40])
    drawn = {
        "oversize": rng.choice(policies),
        "align": rng.randint(1, min(capacity, 8)),
        "max_items": rng.randint(1, 6),
    }
    options = {name: value for name, value in drawn.items() if rng.random() < 0.4}
    policy, align = options.get("oversize", "error"), options.get("align", 1)
    longest = capacity // align * align if policy == "error" else 2 * capacity
    longest = max(longest // rng.choice([1, 2, 3, 8]), 1)
    choices = [rng.randint(0, longest) for _ in range(rng.choice([2, most, most]))]
    lengths = rng.choices(choices, k=rng.randint(0, most))
    if policy in POLICIES[:3] and rng.random() < 0.3:
        wanted = [rng.randint(0, len(lengths)) for _ in lengths]
        options["together"] = feasible_labels(wanted, lengths, capacity, options)
    return lengths, capacity, options


def case(rng):
    """A property test and its arguments, most often a quick one."""
    draw, cost = rng.random(), rng.choice([None, Cost(0, 1), Cost(0, 0)])
    if draw < 0.15:
        return from_seed, rng.choice(SEEDED), rng.getrandbits(48)
    if draw < 0.9:
        most = 12 if draw < 0.88 else 60
        return (
            test_packers.test_same_bins_as_the_textbook,
            rng.choice(test_packers.GREEDY),
            problem(rng, most),
        )
    whole = problem(rng, 7 if draw < 0.95 else 20, POLICIES[:3])
    if draw < 0.95:
        return test_fewest.test_against_brute_force, rng.choice(["fast", "thorough"]), whole
    if draw < 0.98:
        test = test_stream.test_every_item_once_in_time_and_through_a_resume
        return test, whole, rng.randint(1, 9), rng.randint(0, 20)
    if draw < 0.985:
        counts = {rng.randint(0, 40): rng.randint(0, 30) for _ in range(6)}
        return test_fewest.test_the_histogram_kernels, counts, 57, rng.choice([1, 2, 3, 7, 999])
    if draw < 0.99:
        return test_balance.test_equal_size, whole, cost, rng.randint(1, 5)
    if draw < 0.993:
        return test_balance.test_subset_and_owners, whole, cost, rng.randint(1, 4), rng
    counts = rng.randint(1, 4), rng.randint(1, 3), rng.randint(0, 3)
    objective, seed = rng.choice(["lockstep", "total"]), rng.choice([None, 5])
    return test_balance.test_schedule, whole, cost, *counts, objective, seed


def main(cases, seed=0):
    warnings.simplefilter("error", RuntimeWarning)
    rng, failures = random.Random(seed), 0
    for _ in range(cases):
        test, *arguments = case(rng)
        try:
            (test if test is from_seed else test.hypothesis.inner_test)(*arguments)
        except UnsatisfiedAssumption:
            continue
        except Exception as error:
            failures += 1
            print(test.__name__, arguments, repr(error), flush=True)
    print(f"{cases - failures} passed, {failures} failed")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
