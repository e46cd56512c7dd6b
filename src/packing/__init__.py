"""Pack variable-length sequences into bins under a token cap.

>>> best_fit_decreasing([700, 200, 900, 300, 100], capacity=1000).tolist()
[[2, 4], [0, 3], [1]]
"""

from typing import TYPE_CHECKING

from packing import _moved  # noqa: F401
from packing._core.errors import InfeasibleError, OversizeError, PackingError
from packing._core.inputs import MAX_ITEMS, MAX_LENGTH
from packing._core.lazy import imported as _imported
from packing._kernels.jit import warmup
from packing._packers.greedy import (
    best_fit,
    best_fit_decreasing,
    first_fit,
    first_fit_decreasing,
    next_fit,
    worst_fit,
    worst_fit_decreasing,
)
from packing._plans.packed import Packing

if TYPE_CHECKING:
    from packing._balance.cost import Cost
    from packing._balance.partitions import partition
    from packing._balance.schedules import schedule
    from packing._comparison import Comparison, PackerResult, compare
    from packing._context.schedules import context_schedule
    from packing._packers.bound import lower_bound
    from packing._packers.fewest.histogram import pack_histogram
    from packing._packers.fewest.items import fewest_bins
    from packing._packers.table import ALGORITHMS, pack
    from packing._plans.balanced import Partition, Schedule
    from packing._plans.context import ContextSchedule
    from packing._plans.patterns import Patterns
    from packing._plans.saving import load
    from packing._rows import Layout, layout
    from packing._stream import StreamPacker, pack_stream
    from packing._trees.row import TreeLayout
    from packing._trees.tree import PrefixTree
    from packing._tuning import Tuning, tune
else:
    # Loaded on first use, to keep `import packing` close to the cost of NumPy alone.
    _LAZY = {
        "_balance.cost": ("Cost",),
        "_balance.partitions": ("partition",),
        "_balance.schedules": ("schedule",),
        "_comparison": ("Comparison", "PackerResult", "compare"),
        "_context.schedules": ("context_schedule",),
        "_plans.context": ("ContextSchedule",),
        "_packers.bound": ("lower_bound",),
        "_packers.fewest.histogram": ("pack_histogram",),
        "_packers.fewest.items": ("fewest_bins",),
        "_packers.table": ("ALGORITHMS", "pack"),
        "_plans.balanced": ("Partition", "Schedule"),
        "_plans.patterns": ("Patterns",),
        "_plans.saving": ("load",),
        "_rows": ("Layout", "layout"),
        "_stream": ("StreamPacker", "pack_stream"),
        "_trees.row": ("TreeLayout",),
        "_trees.tree": ("PrefixTree",),
        "_tuning": ("Tuning", "tune"),
    }

    def __getattr__(name: str) -> object:
        for home, names in _LAZY.items():
            if name in names:
                return globals().setdefault(name, getattr(_imported(f"packing.{home}"), name))
        raise AttributeError(f"module 'packing' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.5.0"
__all__ = [
    "ALGORITHMS",
    "MAX_ITEMS",
    "MAX_LENGTH",
    "Comparison",
    "ContextSchedule",
    "Cost",
    "InfeasibleError",
    "Layout",
    "OversizeError",
    "PackerResult",
    "Packing",
    "PackingError",
    "Partition",
    "Patterns",
    "PrefixTree",
    "Schedule",
    "StreamPacker",
    "TreeLayout",
    "Tuning",
    "best_fit",
    "best_fit_decreasing",
    "compare",
    "context_schedule",
    "fewest_bins",
    "first_fit",
    "first_fit_decreasing",
    "layout",
    "load",
    "lower_bound",
    "next_fit",
    "pack",
    "pack_histogram",
    "pack_stream",
    "partition",
    "schedule",
    "tune",
    "warmup",
    "worst_fit",
    "worst_fit_decreasing",
]
