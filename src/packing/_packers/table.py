"""The table of algorithms, and `pack`, which picks from it by name."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TypedDict

from typing_extensions import Unpack

from packing._core.errors import PackingError
from packing._core.inputs import one_of, show
from packing._core.options import Limits
from packing._core.prefixes import Sequences
from packing._core.types import Labels, Numbers, Oversize
from packing._packers import greedy
from packing._packers.fewest.items import Effort, fewest_bins
from packing._packers.placement import GREEDY
from packing._plans.packed import Packing
from packing._progress import Report

ALGORITHMS: Mapping[str, Callable[..., Packing]] = MappingProxyType(
    {**{name: getattr(greedy, name) for name in GREEDY}, "fewest_bins": fewest_bins}
)
SHARING = ("best_fit_decreasing", "fewest_bins")  # they also take a `PrefixTree`


class PackOptions(TypedDict, total=False):
    oversize: Oversize
    align: int
    max_items: int | None
    together: Labels | None
    limits: Limits | None
    classes: Labels | None
    padded: bool
    effort: Effort
    progress: bool | Report


def pack(
    lengths: Numbers | Sequences,
    capacity: int,
    *,
    algorithm: str = "best_fit_decreasing",
    **options: Unpack[PackOptions],
) -> Packing:
    """Pack with the named entry of `ALGORITHMS`, passing it `options`.

    >>> pack([6, 8, 5, 2], 10, algorithm="first_fit", max_items=1).tolist()
    [[0], [1], [2], [3]]
    """
    one_of(algorithm, "algorithm", ALGORITHMS)
    check_options(algorithm, options)
    return ALGORITHMS[algorithm](lengths, capacity, **options)


def check_options(algorithm: str, options: Mapping[str, object]) -> None:
    known = ALGORITHMS[algorithm].__kwdefaults__ or {}
    for name, value in options.items():
        if name not in known:
            raise PackingError(
                f"{algorithm} has no option {name} (given {show(value)}); "
                f"its options are {', '.join(known)}"
            )
