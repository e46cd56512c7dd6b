"""The table of algorithms, and `pack`, which picks from it by name."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from packing._errors import PackingError
from packing._inputs import one_of, show
from packing._packers import greedy
from packing._packers.fewest.items import fewest_bins
from packing._result import Packing
from packing._types import Numbers

ALGORITHMS: Mapping[str, Callable[..., Packing]] = MappingProxyType(
    {**greedy.PACKERS, "fewest_bins": fewest_bins}
)


def pack(
    lengths: Numbers, capacity: int, *, algorithm: str = "best_fit_decreasing", **options: Any
) -> Packing:
    """Pack with the named entry of `ALGORITHMS`, passing it `options`.

    >>> pack([6, 8, 5, 2], 10, algorithm="first_fit", max_items=1).tolist()
    [[0], [1], [2], [3]]
    """
    one_of(algorithm, "algorithm", ALGORITHMS)
    packer = ALGORITHMS[algorithm]
    known = packer.__kwdefaults__ or {}
    for name, value in options.items():
        if name not in known:
            raise PackingError(
                f"{algorithm} has no option {name} (given {show(value)}); "
                f"its options are {', '.join(known)}"
            )
    return packer(lengths, capacity, **options)
