"""The figures that NeMo-RL's packers report, under its names."""

import math
from collections.abc import Sequence

import numpy as np

from packing.compat._shared import IndexLists, ceildiv


class PackingMetrics:
    def __init__(self) -> None:
        self._packings: list[dict[str, float]] = []
        self._times: list[float] = []

    def reset(self) -> None:
        self._packings.clear()
        self._times.clear()

    def update(
        self,
        sequence_lengths: Sequence[int],
        bins: IndexLists,
        bin_capacity: int,
        packing_time: float | None = None,
    ) -> dict[str, float]:
        if packing_time is not None:
            self._times.append(packing_time)
        self._packings.append(self.calculate_stats_only(sequence_lengths, bins, bin_capacity))
        return dict(self._packings[-1])

    def calculate_stats_only(
        self, sequence_lengths: Sequence[int], bins: IndexLists, bin_capacity: int
    ) -> dict[str, float]:
        loads = [int(sum(sequence_lengths[index] for index in each)) for each in bins]
        tokens, room = sum(loads), len(bins) * bin_capacity
        fewest = ceildiv(tokens, bin_capacity)
        variation = float(np.std(loads, ddof=1) / np.mean(loads)) if len(bins) > 1 and tokens else 0
        return {
            "num_sequences": len(sequence_lengths),
            "num_bins": len(bins),
            "total_sequence_length": tokens,
            "total_bin_capacity": room,
            "total_waste": room - tokens,
            "average_utilization": _share(tokens, room),
            "waste_ratio": _share(room - tokens, room),
            "bin_balance": 1.0 - variation if bins else 0.0,
            "theoretical_min_bins": fewest,
            "bin_efficiency": _share(fewest, len(bins)),
        }

    def get_aggregated_stats(self) -> dict[str, float]:
        if not self._packings:
            return {}
        columns = {name: [each[name] for each in self._packings] for name in self._packings[0]}
        bins, tokens, room = (
            sum(columns[name])
            for name in ("num_bins", "total_sequence_length", "total_bin_capacity")
        )
        return {
            "total_sequences": sum(columns["num_sequences"]),
            "total_bins": bins,
            "average_utilization": _share(tokens, room),
            "min_utilization": min(columns["average_utilization"]),
            "max_utilization": max(columns["average_utilization"]),
            "average_waste_ratio": _share(room - tokens, room),
            "min_waste_ratio": min(columns["waste_ratio"]),
            "max_waste_ratio": max(columns["waste_ratio"]),
            "average_bin_count": bins / len(self._packings),
            "bin_efficiency": _share(math.ceil(_share(tokens * bins, room)), bins),
            **({"average_packing_time": float(np.mean(self._times))} if self._times else {}),
        }

    def print_aggregated_stats(self) -> None:
        lines = [f"{name}: {value:g}" for name, value in self.get_aggregated_stats().items()]
        print("\n".join(lines) or "No metrics: pack something with collect_metrics=True.")


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
