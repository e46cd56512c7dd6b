"""Pack variable-length sequences into bins under a token cap.

>>> best_fit_decreasing([700, 200, 900, 300, 100], capacity=1000).tolist()
[[2, 4], [0, 3], [1]]
"""

import importlib
from typing import TYPE_CHECKING

from packing._bounds import lower_bound
from packing._errors import InfeasibleError, OversizeError, PackingError
from packing._inputs import MAX_ITEMS, MAX_LENGTH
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
from packing._result import Packing

if TYPE_CHECKING:
    from packing._balance.cost import Cost
    from packing._balance.partitions import partition
    from packing._balance.results import Partition, Schedule
    from packing._balance.schedules import schedule
    from packing._packers.fewest.histogram import pack_histogram
    from packing._packers.fewest.items import fewest_bins
    from packing._packers.table import ALGORITHMS, pack
    from packing._patterns import Patterns
    from packing._rows import Layout, layout
    from packing._stream import StreamPacker, pack_stream
    from packing._tuning import Tuning, tune
else:
    # Loaded on first use, to keep `import packing` close to the cost of NumPy alone.
    _HOMES = {
        "Cost": "_balance.cost",
        "partition": "_balance.partitions",
        "Partition": "_balance.results",
        "Schedule": "_balance.results",
        "schedule": "_balance.schedules",
        "pack_histogram": "_packers.fewest.histogram",
        "fewest_bins": "_packers.fewest.items",
        "ALGORITHMS": "_packers.table",
        "pack": "_packers.table",
        "Patterns": "_patterns",
        "Layout": "_rows",
        "layout": "_rows",
        "StreamPacker": "_stream",
        "pack_stream": "_stream",
        "Tuning": "_tuning",
        "tune": "_tuning",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'packing' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"packing.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})


__version__ = "0.1.0"
__all__ = [
    "ALGORITHMS",
    "MAX_ITEMS",
    "MAX_LENGTH",
    "Cost",
    "InfeasibleError",
    "Layout",
    "OversizeError",
    "Packing",
    "PackingError",
    "Partition",
    "Patterns",
    "Schedule",
    "StreamPacker",
    "Tuning",
    "best_fit",
    "best_fit_decreasing",
    "fewest_bins",
    "first_fit",
    "first_fit_decreasing",
    "layout",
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
