"""Plans one rank's own rows, so that all ranks of a group run alike.

Under DDP or FSDP, a rank with fewer micro-batches than the others would leave them waiting. So each
rank plans alone, all learn the highest count, and those below it plan again. With classes, they
agree on a count for each class.
"""

import functools
import operator
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from packing import InfeasibleError, PackingError, PrefixTree, Schedule, schedule
from packing._core.errors import with_context
from packing._core.inputs import MAX_SPARE_SLOTS, as_sequence, plain_label, whole_number
from packing._core.options import aligned
from packing._core.types import Int64s
from packing.torch._distributed.exchange import Ranks


class PlanRequest(NamedTuple):
    """What `microbatches` plans from. `settings` go to `schedule`."""

    rows: Int64s | PrefixTree
    capacity: int
    settings: dict[str, Any]

    def plan(self, **changes: object) -> Schedule:
        try:
            return schedule(self.rows, self.capacity, **{**self.settings, **changes})
        except InfeasibleError as error:
            if error.field is not None:
                raise
            if self.settings["classes"] is not None:
                raise with_context(
                    error, place="every rank must run each class as often; "
                ) from None
            raise InfeasibleError(
                f"a batch of {len(self.rows)} rows is too few for the micro-batches that every "
                "rank must run; raise the capacity, lower multiple_of or min_microbatches, or "
                "give the ranks more even shares"
            ) from error


def agreed(request: PlanRequest, ranks: Ranks) -> Schedule:
    """A plan with the other ranks' count of micro-batches and classes. Call it under a guard."""
    if request.settings["classes"] is None:
        plan = request.plan()
        most = max(ranks.gather(plan.num_microbatches))
        return request.plan(min_microbatches=most) if plan.num_microbatches < most else plan

    needs, supplies, seeds = zip(*ranks.gather(_needs(request)), strict=True)
    if len(set(seeds)) > 1 or request.settings.get("order") == "pipeline":
        raise PackingError(
            "with classes, all ranks must keep one order of slots; give them the same seed, and "
            "leave out order"
        )
    by_class = functools.reduce(operator.or_, needs)
    least = request.settings.get("min_microbatches", 1)
    total = max(by_class.total(), 0 if isinstance(least, Mapping) else least)
    rows = functools.reduce(operator.and_, supplies)
    for _ in range(aligned(total, request.settings.get("multiple_of", 1)) - by_class.total()):
        if by_class:  # the class with the most rows to spare on its poorest rank
            by_class[max(by_class, key=lambda name: rows[name] - by_class[name])] += 1
    return request.plan(min_microbatches=by_class or least)


def _needs(request: PlanRequest) -> tuple[Counter[Hashable], Counter[Hashable], int | None]:
    """This rank's micro-batches and rows by class, and its seed."""
    settings = request.settings
    whole_number(settings.get("multiple_of", 1), "multiple_of", 1, MAX_SPARE_SLOTS)
    least = settings.get("min_microbatches", 1)
    if not isinstance(least, Mapping):
        whole_number(least, "min_microbatches", 0, MAX_SPARE_SLOTS)
    plan = request.plan(multiple_of=1, min_microbatches=0)
    labels = [plain_label(label) for label in as_sequence(settings["classes"], "classes")]
    needs = Counter(labels[rows[0]] for rows in plan[0])
    if isinstance(least, Mapping):
        needs |= Counter(least)
    return needs, Counter(labels[row] for row in plan.indices), settings.get("seed")
