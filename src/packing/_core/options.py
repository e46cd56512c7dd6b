"""The options that all planners share, checked."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from packing._core.errors import PackingError, bad_argument
from packing._core.inputs import (
    MAX_TOTAL,
    flag,
    one_of,
    read_counts,
    read_labels,
    read_lengths,
    show,
    whole_number,
)
from packing._core.prefixes import Prefixes, Sequences
from packing._core.types import Int64s, Labels, Numbers

Limits: TypeAlias = Mapping[str, tuple[Numbers, int]]
MAX_LIMITS = 64
WHOLE_POLICIES = ("error", "alone", "drop")  # for results that give only indices
POLICIES = (*WHOLE_POLICIES, "truncate", "split")
Length = TypeVar("Length", int, Int64s)


class Limit(NamedTuple):
    name: str
    amounts: Int64s  # by item
    cap: int


class Options(NamedTuple):
    """Pickles of a `StreamPacker` hold these in order, so a new one goes last, with a default."""

    oversize: str = "error"
    align: int = 1
    max_items: int | None = None
    labels: Int64s | None = None  # of `together`, numbered
    limits: tuple[Limit, ...] = ()
    classes: Int64s | None = None  # numbered
    padded: bool = False
    prefixes: Prefixes | None = None  # of a tree


PLAIN = Options()


def aligned(length: Length, align: int) -> Length:
    return length if align == 1 else -(-length // align) * align


def sharding_unit(align: int, cp: int) -> int:
    """What a sample is padded to on `cp` ranks, each of which takes two equal chunks of it."""
    return math.lcm(align, 2 * cp if cp > 1 else 1)


def read_options(
    count: int,
    policies: tuple[str, ...] = POLICIES,
    *,
    oversize: str = "error",
    align: int = 1,
    max_items: int | None = None,
    together: Labels | None = None,
    limits: Limits | None = None,
    classes: Labels | None = None,
    padded: bool = False,
    prefixes: Prefixes | None = None,
) -> Options:
    one_of(oversize, "oversize", policies)
    if together is not None and oversize not in WHOLE_POLICIES:
        raise PackingError(
            f"together cannot be combined with oversize={oversize!r}, which cuts items; "
            "use 'error', 'alone' or 'drop'"
        )
    options = Options(
        oversize=str(oversize),
        align=whole_number(align, "align"),
        max_items=None if max_items is None else whole_number(max_items, "max_items", 1, MAX_TOTAL),
        labels=None if together is None else read_labels(together, count),
        limits=read_limits(limits, count) if limits is not None else (),
        classes=None if classes is None else read_labels(classes, count, "classes"),
        padded=flag(padded, "padded"),
        prefixes=prefixes,
    )
    if prefixes is not None:
        for name, used in (
            ("align", options.align > 1),
            ("together", together is not None),
            ("padded", padded),
        ):
            if used:
                raise bad_argument(
                    name,
                    "cannot be combined with a PrefixTree",
                    "leave it out, or plan without sharing, as by tree.lengths",
                )
    return options


def read_lengths_or_tree(lengths: Any) -> tuple[Int64s, Prefixes | None]:
    """Lengths or a `PrefixTree`, for the planners that take either."""
    if isinstance(lengths, Sequences):
        return lengths.lengths.copy(), lengths._prefixes
    return read_lengths(lengths), None


def read_limits(limits: Limits, count: int) -> tuple[Limit, ...]:
    read = with_amounts(limits, lambda amounts, name: read_counts(amounts, count, name))
    return tuple(
        Limit(str(name), amounts, whole_number(cap, f"the cap of {name!r}", 0))
        for name, (amounts, cap) in read.items()
    )


def with_amounts(limits: Any, read: Callable[[Any, str], Any]) -> Any:
    """`limits`, or None, with each one's amounts as `read` gives them."""
    if limits is None:
        return None
    advice = 'give a mapping such as {"tiles": (amounts, 14)}, with one amount an item'
    if not isinstance(limits, Mapping) or len(limits) > MAX_LIMITS:
        raise bad_argument(
            "limits", f"is {show(limits)}", f"{advice}, of at most {MAX_LIMITS} limits"
        )
    for name, limit in limits.items():
        if not (isinstance(name, str) and isinstance(limit, tuple | list) and len(limit) == 2):
            raise bad_argument(f"limits[{show(name)}]", f"is {show(limit)}", advice)
    return {
        name: (read(given, f"the limit {name!r}"), cap) for name, (given, cap) in limits.items()
    }
