"""The four ways to plan a step. Each gives [rank][slot] lists of samples."""

from bench.planners import first_fit_round_robin, uncapped_karmarkar_karp
from packing import schedule

PADDED, OURS = "padded", "`schedule`"


def padded(lengths, cost, capacity, ranks):
    """Runs of samples in arrival order, about as many as a packed micro-batch holds."""
    slots = -(-sum(lengths) // (capacity * ranks))
    edges = [len(lengths) * at // (slots * ranks) for at in range(slots * ranks + 1)]
    runs = [list(range(edges[at], edges[at + 1])) for at in range(slots * ranks)]
    return [runs[rank::ranks] for rank in range(ranks)]


def _by_cost(planner):
    return lambda lengths, cost, *rest: planner(lengths, cost(lengths).tolist(), *rest)


PLANS = {
    PADDED: padded,
    "first-fit, round-robin": _by_cost(first_fit_round_robin),
    "Karmarkar-Karp, no cap": _by_cost(uncapped_karmarkar_karp),
    OURS: lambda lengths, cost, cap, ranks: schedule(lengths, cap, ranks=ranks, cost=cost).tolist(),
}
