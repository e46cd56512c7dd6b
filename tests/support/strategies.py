"""Hypothesis strategies for packing problems that have a solution."""

from collections import Counter

from hypothesis import assume
from hypothesis import strategies as st

from tests.support import naive

POLICIES = ("error", "alone", "drop", "truncate", "split")


@st.composite
def problems(draw, max_size=40, policies=POLICIES, max_pieces=200):
    """(lengths, capacity, options). Small capacities force ties; large ones, the radix sort."""
    capacity = draw(st.integers(1, 30) | st.sampled_from([100, 1000, 70_000, 2**31, 2**40]))
    options = {}
    if draw(st.booleans()):
        options["oversize"] = draw(st.sampled_from(policies))
    if draw(st.booleans()):
        options["align"] = draw(st.integers(1, min(capacity, 8)))
    if draw(st.booleans()):
        options["max_items"] = draw(st.integers(1, 6))
    policy, align = options.get("oversize", "error"), options.get("align", 1)

    longest = capacity // align * align if policy == "error" else 3 * capacity
    length = st.integers(0, max(longest // draw(st.sampled_from([1, 2, 3, 8])), 1))
    if draw(st.booleans()):
        length = st.sampled_from(draw(st.lists(length, min_size=1, max_size=4)))
    count = draw(st.integers(0, max_size))
    lengths = draw(st.lists(length, min_size=count, max_size=count))

    if policy in ("error", "alone", "drop") and draw(st.booleans()):
        wanted = draw(st.lists(st.integers(0, count), min_size=count, max_size=count))
        options["together"] = feasible_labels(wanted, lengths, capacity, options)
    assume(len(naive.make_pieces(lengths, capacity, policy, align)) <= max_pieces)
    return lengths, capacity, options


def feasible_labels(wanted, lengths, capacity, options):
    counts, loads, labels = Counter(), Counter(), []
    for index, (label, length) in enumerate(zip(wanted, lengths, strict=True)):
        size = naive.round_up(length, options.get("align", 1))
        too_long = options.get("oversize", "error") == "error" and loads[label] + size > capacity
        if too_long or counts[label] == options.get("max_items"):
            label = -1 - index
        counts[label] += 1
        loads[label] += size
        labels.append(label)
    return labels
