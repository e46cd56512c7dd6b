"""What an item costs to train on."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from packing._balance.flops import forward_flops
from packing._core.errors import PackingError
from packing._core.inputs import (
    MAX_AMOUNT,
    as_sequence,
    read_amounts,
    read_lengths,
    show,
    whole_number,
)
from packing._core.loads import Curve, Rectangle, Sum, Tree, max_by, sum_by
from packing._core.options import aligned
from packing._core.pieces import Pieces
from packing._core.problem import Assignment
from packing._core.types import Floats, Int64s, Numbers

COST_BITS = 46  # leaves the kernels room to pack a cost and two set numbers into an int64


@dataclass(frozen=True)
class Cost:
    """An item of aligned length L costs `linear * L + quadratic * L**2`, in any unit.

    Under a sliding `window`, a token sees no farther back than that. `window_share` is the share
    of the attention layers that have it.

    >>> Cost(linear=24576, quadratic=1)([1000]).tolist()
    [25576000.0]
    """

    linear: float = 1
    quadratic: float = 0
    window: int | None = None
    window_share: float = 1

    def __post_init__(self) -> None:
        for name in ("linear", "quadratic", "window_share"):
            most = 1 if name == "window_share" else MAX_AMOUNT
            value = getattr(self, name)
            if not (isinstance(value, int | float | np.number) and 0 <= value <= most):
                raise PackingError(
                    f"Cost's {name} is {show(value)}; give a number from 0 to {most}"
                )
            object.__setattr__(self, name, value.item() if isinstance(value, np.generic) else value)
        if self.window is not None:
            object.__setattr__(self, "window", whole_number(self.window, "Cost's window"))
        elif self.window_share != 1:
            raise PackingError("Cost's window_share needs a window; give one, or leave both out")

    def __repr__(self) -> str:
        windowed = f", window={self.window}, window_share={self.window_share}" * bool(self.window)
        return f"Cost(linear={self.linear}, quadratic={self.quadratic}{windowed})"

    def __call__(self, lengths: Numbers) -> Floats:
        """The cost of each length, in floating point, which cannot overflow."""
        return self._of(read_lengths(lengths))

    def _of(self, lengths: Int64s) -> Floats:
        return self._curve().at(lengths.astype(np.float64))

    def _curve(self, shift: int = 0) -> Curve:
        linear, quadratic = math.ldexp(self.linear, shift), math.ldexp(self.quadratic, shift)
        return Curve(
            linear,
            quadratic,
            quadratic * self.window_share * bool(self.window),
            float(self.window or 0),
        )

    @classmethod
    def from_config(cls, config: Any) -> "Cost":
        """The forward FLOPs of a causal transformer, from its transformers config or a dict.

        Counts the attention projections (grouped-query and latent too), the feed-forward weights
        that a token uses (only its experts, in a mixture) and the output layer. Layers with a
        sliding window count as such.
        """
        return cls(**forward_flops(config))

    @classmethod
    def fit(cls, microbatches: Iterable[Numbers], seconds: Numbers) -> "Cost":
        """Least squares on measured times: the lengths `microbatches[i]` took `seconds[i]`.

        Errors count relative to the time, and neither term comes out negative.

        >>> cost = Cost.fit([[10], [20], [10, 30]], [30.0, 80.0, 180.0])
        >>> round(cost.linear, 6), round(cost.quadratic, 6)
        (2.0, 0.1)
        """
        batches = [read_lengths(each, f"microbatches[{i}]") for i, each in enumerate(microbatches)]
        times = read_amounts(as_sequence(seconds, "seconds", len(batches)), "seconds")
        terms = np.array([[each.sum(), np.square(each, dtype=float).sum()] for each in batches])
        if len(batches) < 2 or not times.all() or not terms.any():
            raise PackingError(
                "Cost.fit needs two or more micro-batches with tokens, and times above zero"
            )
        terms = terms / times[:, None]
        scales = np.linalg.norm(terms, axis=0)
        terms /= scales
        solution, _, rank, _ = np.linalg.lstsq(terms, np.ones(len(times)), rcond=1e-9)
        if rank < 2 or solution.min() < 0:
            # The best single term; the linear one if the data cannot tell them apart.
            alone = terms.sum(axis=0)
            solution = alone * (np.arange(2) == (alone.argmax() if rank == 2 else 0))
        return cls(*(solution / scales).tolist())


def item_costs(cost: Cost | Numbers | None, lengths: Int64s, align: int) -> Floats:
    if cost is None or isinstance(cost, Cost):
        return (cost or Cost())._of(aligned(lengths, align))
    return read_amounts(as_sequence(cost, "cost", len(lengths)), "cost")


def with_costs(pieces: Pieces, cost: Cost | Numbers | None, costs: Floats) -> Pieces:
    """The same pieces, each with what it costs by itself. `costs` are the items'."""
    problem, load = pieces.problem, pieces.problem.load
    own = costs if pieces.item_of is None else costs[pieces.item_of]
    # However the pieces are grouped, no sum passes the costliest for every item.
    shift = COST_BITS - math.frexp(own.max(initial=0))[1] - len(own).bit_length()
    if isinstance(load, Tree):
        if not (cost is None or isinstance(cost, Cost)):
            raise PackingError(
                "a PrefixTree cannot be combined with one cost an item, as a shared token has no "
                "one item; give a Cost"
            )
        terms = (cost or Cost()) if own.any() else Cost(0, 0)
        load = Tree(load.prefixes, terms._curve(shift))
        values = load.price(problem.sizes)
    else:
        padded = isinstance(load, Rectangle)
        values = np.ldexp(own, shift).astype(np.int64) if padded else fixed_point(own)
        if pieces.piece_of is not None:
            values = (max_by if padded else sum_by)(pieces.piece_of, values, len(problem))
    return replace(pieces, problem=replace(problem, load=load, costs=values))


def costs_in_bins(
    pieces: Pieces, found: Assignment, cost: Cost | Numbers | None, costs: Floats
) -> Floats:
    """By item: what it adds to its bin, with its padding or without its shared prefix."""
    load = pieces.problem.load
    if isinstance(load, Sum):
        return costs
    bin_of = found.bin_of if pieces.piece_of is None else found.bin_of[pieces.piece_of]
    items, costs = pieces.items(np.arange(len(bin_of))), costs.copy()
    if isinstance(load, Rectangle):
        load = Rectangle(np.ones_like(items))
    costs[items] = load.shares(
        costs[items], bin_of, (cost if isinstance(cost, Cost) else Cost())._of
    )
    return costs


def fixed_point(costs: Floats) -> Int64s:
    """Costs as integers, which every machine adds alike. Whole costs stay exact if they can."""
    if not costs.any():
        return np.zeros(len(costs), np.int64)
    # Two steps, because a float sum depends on the order of adding and an integer sum does not.
    shift = 62 - math.frexp(costs.max())[1] - len(costs).bit_length()
    return within_cost_bits(np.ldexp(costs, shift).astype(np.int64))


def within_cost_bits(values: Int64s) -> Int64s:
    return values >> max(int(values.sum()).bit_length() - COST_BITS, 0)
