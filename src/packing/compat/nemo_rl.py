"""For NeMo-RL: `nemo_rl.data.packing`. Each packer runs the algorithm that it is named for."""

import abc
import enum
import itertools
import random
from collections.abc import Sequence

import numpy as np
from sortedcontainers import SortedList

from packing import Packing, first_fit, first_fit_decreasing, next_fit, worst_fit_decreasing
from packing._core.inputs import flag, read_lengths
from packing._core.options import PLAIN
from packing._core.pieces import make_pieces
from packing._core.types import Int64s
from packing.compat._nemo_metrics import PackingMetrics
from packing.compat._shared import IndexLists, roundup_divisible

__all__ = [
    "ConcatenativePacker",
    "FirstFitDecreasingPacker",
    "FirstFitShufflePacker",
    "ModifiedFirstFitDecreasingPacker",
    "PackingAlgorithm",
    "PackingMetrics",
    "SequencePacker",
    "get_packer",
]


class PackingAlgorithm(enum.Enum):
    CONCATENATIVE = "concatenative"
    FIRST_FIT_DECREASING = "first_fit_decreasing"
    FIRST_FIT_SHUFFLE = "first_fit_shuffle"
    MODIFIED_FIRST_FIT_DECREASING = "modified_first_fit_decreasing"


class SequencePacker(abc.ABC):
    def __init__(
        self,
        bin_capacity: int,
        collect_metrics: bool = False,
        min_bin_count: int | None = None,
        bin_count_multiple: int | None = None,
    ) -> None:
        if (min_bin_count or 0) < 0:
            raise ValueError(f"min_bin_count must be nonnegative, not {min_bin_count}")
        if bin_count_multiple is not None and bin_count_multiple < 1:
            raise ValueError(f"bin_count_multiple must be positive, not {bin_count_multiple}")
        self.bin_capacity = bin_capacity
        self.collect_metrics = flag(collect_metrics, "collect_metrics")
        self.min_bin_count = min_bin_count
        self.bin_count_multiple = bin_count_multiple
        self.metrics = PackingMetrics() if self.collect_metrics else None

    @abc.abstractmethod
    def _pack_implementation(self, sequence_lengths: Sequence[int]) -> IndexLists: ...

    def pack(self, sequence_lengths: Sequence[int]) -> IndexLists:
        """Lists of indices. To reach the required count, the last bins are halved."""
        bins = self._pack_implementation(sequence_lengths)
        count = roundup_divisible(
            max(len(bins), self.min_bin_count or 0), self.bin_count_multiple or 1
        )
        if count > len(sequence_lengths):
            raise ValueError(
                f"Cannot create {count} bins with only {len(sequence_lengths)} sequences; "
                "lower min_bin_count or bin_count_multiple"
            )
        while len(bins) < count:
            # From the end, so that the light bins run side by side when they are dealt to ranks.
            for b in reversed(range(len(bins))):
                if len(bins) < count and len(bins[b]) > 1:
                    bins[b : b + 1] = _halves(bins[b], sequence_lengths)
        if self.metrics is not None:
            self.metrics.update(sequence_lengths, bins, self.bin_capacity)
        return bins

    def compute_metrics(
        self, sequence_lengths: Sequence[int], bins: IndexLists
    ) -> dict[str, float]:
        return PackingMetrics().calculate_stats_only(sequence_lengths, bins, self.bin_capacity)

    def get_aggregated_metrics(self) -> dict[str, float]:
        return {} if self.metrics is None else self.metrics.get_aggregated_stats()

    def reset_metrics(self) -> None:
        if self.metrics is not None:
            self.metrics.reset()

    def print_metrics(self) -> None:
        (self.metrics or PackingMetrics()).print_aggregated_stats()

    def _checked(self, sequence_lengths: Sequence[int]) -> Int64s:
        """For packers that reorder, so that an error names the caller's index."""
        lengths = read_lengths(sequence_lengths)
        make_pieces(lengths, self.bin_capacity, PLAIN)
        return lengths


class ConcatenativePacker(SequencePacker):
    max_sequences_per_bin = -1

    def _pack_implementation(self, sequence_lengths: Sequence[int]) -> IndexLists:
        most = None if self.max_sequences_per_bin == -1 else self.max_sequences_per_bin
        return next_fit(sequence_lengths, self.bin_capacity, max_items=most).tolist()


class FirstFitDecreasingPacker(SequencePacker):
    def _pack_implementation(self, sequence_lengths: Sequence[int]) -> IndexLists:
        return first_fit_decreasing(sequence_lengths, self.bin_capacity).tolist()


class FirstFitShufflePacker(SequencePacker):
    def _pack_implementation(self, sequence_lengths: Sequence[int]) -> IndexLists:
        lengths = self._checked(sequence_lengths)
        order = list(range(len(lengths)))
        random.shuffle(order)  # as in the original, so that `random.seed` gives the same bins
        shuffled = np.array(order, np.int64)
        return _renamed(first_fit(lengths[shuffled], self.bin_capacity), shuffled)


class ModifiedFirstFitDecreasingPacker(SequencePacker):
    """Johnson and Garey's method (1985)."""

    def _pack_implementation(self, sequence_lengths: Sequence[int]) -> IndexLists:
        lengths, capacity = self._checked(sequence_lengths), self.bin_capacity
        bins = _start_large_bins(lengths, capacity)
        loose = np.ones(len(lengths), bool)
        loose[list(itertools.chain.from_iterable(bins))] = False
        rest = np.flatnonzero(loose)
        if bins:
            # Each of these loads is over half a bin, so first-fit reopens the bins in order.
            rest = rest[np.argsort(-lengths[rest], kind="stable")]
            loads = [sum(sequence_lengths[index] for index in each) for each in bins]
            homes = first_fit(np.append(loads, lengths[rest]), capacity).bin_of[len(bins) :]
            joining = homes < len(bins)
            for index, home in zip(rest[joining].tolist(), homes[joining].tolist(), strict=True):
                bins[home].append(index)
            rest = rest[~joining]
        # The original ends with worst-fit, which on rare inputs does better.
        endings = (
            end(lengths[rest], capacity) for end in (first_fit_decreasing, worst_fit_decreasing)
        )
        return bins + _renamed(min(endings, key=len), rest)


def _halves(items: list[int], lengths: Sequence[int]) -> IndexLists:
    ends = list(itertools.accumulate(lengths[index] for index in items))
    cut = min(range(1, len(items)), key=lambda at: abs(2 * ends[at - 1] - ends[-1]))
    return [items[:cut], items[cut:]]


def _start_large_bins(lengths: Int64s, capacity: int) -> IndexLists:
    """A bin for each item over half, with one over a third if it fits, or else two over a sixth."""

    def between(low: int, high: int) -> list[tuple[int, int]]:
        chosen = np.flatnonzero((lengths > low) & (lengths <= high))
        return list(zip(lengths[chosen].tolist(), chosen.tolist(), strict=True))

    large = sorted(between(capacity // 2, capacity), reverse=True)
    bins = [[index] for _, index in large]
    if not bins:
        return bins
    medium = SortedList(between(capacity // 3, capacity // 2))
    small = SortedList(between(capacity // 6, capacity // 3))
    for items, (size, _) in zip(bins, large, strict=True):
        if fitting := medium.bisect((capacity - size + 1,)):
            items.append(medium.pop(fitting - 1)[1])
    for items, (size, _) in zip(reversed(bins), reversed(large), strict=True):
        if len(items) == 1 and len(small) > 1 and size + small[0][0] + small[1][0] <= capacity:
            least, index = small.pop(0)
            items += [index, small.pop(small.bisect((capacity - size - least + 1,)) - 1)[1]]
    return bins


def _renamed(packing: Packing, names: Int64s) -> IndexLists:
    flat = names[packing.indices].tolist()
    return [flat[start:end] for start, end in itertools.pairwise(packing.offsets.tolist())]


_PACKERS: dict[str, type[SequencePacker]] = {
    "concatenative": ConcatenativePacker,
    "first_fit_decreasing": FirstFitDecreasingPacker,
    "first_fit_shuffle": FirstFitShufflePacker,
    "modified_first_fit_decreasing": ModifiedFirstFitDecreasingPacker,
}


def get_packer(
    algorithm: PackingAlgorithm | str,
    bin_capacity: int,
    collect_metrics: bool = False,
    min_bin_count: int | None = None,
    bin_count_multiple: int | None = None,
) -> SequencePacker:
    """`algorithm` is a name in any case, or a member of our enum or of NeMo-RL's."""
    name = str(getattr(algorithm, "value", algorithm)).lower()
    if name not in _PACKERS:
        raise ValueError(f"Unknown packing algorithm {name!r}; choose from {', '.join(_PACKERS)}")
    return _PACKERS[name](bin_capacity, collect_metrics, min_bin_count, bin_count_multiple)
