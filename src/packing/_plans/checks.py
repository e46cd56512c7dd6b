"""Checks of what a stored plan says was asked for, on which the checks of its bins rely."""

from typing import Any

import numpy as np

from packing._core.errors import PackingError
from packing._core.inputs import check_lengths, whole_number
from packing._core.options import Options, read_options
from packing._core.types import Int64s


def require(holds: Any, fault: str) -> None:
    if not np.all(holds):
        raise PackingError(f"invalid plan: {fault}")


def check_stored(lengths: Int64s, capacity: int | None, options: Options) -> None:
    count = len(lengths)
    check_lengths(lengths)
    whole_number(1 if capacity is None else capacity, "capacity")
    limits = {limit.name: limit[1:] for limit in options.limits}
    given = {**options._asdict(), "limits": limits}
    again = read_options(count, together=given.pop("labels"), **given)
    require(len(limits) == len(options.limits), "two limits have one name")
    for ours, theirs in ((options.labels, again.labels), (options.classes, again.classes)):
        require(ours is None or ours == theirs, "labels are not numbered in order")
    if options.prefixes is not None:
        places, common = options.prefixes
        whole = len(common) == count and np.array_equal(np.sort(places), np.arange(count))
        require(whole, "the tree does not match the items")
        in_order = lengths[places.argsort()]
        most = np.minimum(in_order, np.append(0, in_order[:-1]))
        require((common >= 0) & (common <= most), "items share more than they have")
