"""Pack variable-length sequences into bins under a token cap.

>>> best_fit_decreasing([700, 200, 900, 300, 100], capacity=1000).tolist()
[[2, 4], [0, 3], [1]]
"""

from packing._balance.cost import Cost
from packing._balance.partitions import partition
from packing._balance.results import Partition, Schedule
from packing._balance.schedules import schedule
from packing._bounds import lower_bound
from packing._errors import InfeasibleError, OversizeError, PackingError
from packing._inputs import MAX_ITEMS, MAX_LENGTH
from packing._kernels.jit import warmup
from packing._packers.fewest.histogram import pack_histogram
from packing._packers.fewest.items import fewest_bins
from packing._packers.greedy import (
    best_fit,
    best_fit_decreasing,
    first_fit,
    first_fit_decreasing,
    next_fit,
    worst_fit,
    worst_fit_decreasing,
)
from packing._packers.table import ALGORITHMS, pack
from packing._patterns import Patterns
from packing._result import Packing
from packing._rows import Layout, layout
from packing._stream import StreamPacker, pack_stream
from packing._tuning import Tuning, tune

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
