"""The options that all planners share, checked."""

from typing import NamedTuple, TypeVar

from packing._core.errors import PackingError
from packing._core.inputs import MAX_TOTAL, one_of, read_labels, whole_number
from packing._core.types import Int64s, Labels

WHOLE_POLICIES = ("error", "alone", "drop")  # for results that give only indices
POLICIES = (*WHOLE_POLICIES, "truncate", "split")
Length = TypeVar("Length", int, Int64s)


class Options(NamedTuple):
    """Pickles of a `StreamPacker` hold these in order, so a new one goes last, with a default."""

    oversize: str = "error"
    align: int = 1
    max_items: int | None = None
    labels: Int64s | None = None  # of `together`, numbered


PLAIN = Options()


def aligned(length: Length, align: int) -> Length:
    return length if align == 1 else -(-length // align) * align


def read_options(
    count: int,
    policies: tuple[str, ...] = POLICIES,
    *,
    oversize: str = "error",
    align: int = 1,
    max_items: int | None = None,
    together: Labels | None = None,
) -> Options:
    one_of(oversize, "oversize", policies)
    if together is not None and oversize not in WHOLE_POLICIES:
        raise PackingError(
            f"together cannot be combined with oversize={oversize!r}, which cuts items; "
            "use 'error', 'alone' or 'drop'"
        )
    return Options(
        oversize=str(oversize),
        align=whole_number(align, "align"),
        max_items=None if max_items is None else whole_number(max_items, "max_items", 1, MAX_TOTAL),
        labels=None if together is None else read_labels(together, count),
    )
