"""What every result shares: frozen flat arrays, equality, a fingerprint, pickling, `restore`."""

import itertools
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence, Sized
from types import MappingProxyType
from typing import Any, ClassVar, NoReturn, TypeVar, overload

import numpy as np

from packing._core.errors import PackingError
from packing._core.lazy import cached, imported
from packing._core.loads import Rectangle, Tree
from packing._core.options import Options, aligned
from packing._core.types import Int64s
from packing._kernels.lists import list_bins
from packing._plans.checks import check_stored, require
from packing._plans.reported import Reported
from packing._plans.schema import from_state, to_state

_BINS_AT_ONCE = 512  # too few to wake the garbage collector
NO_FILL: Any = type("NoFill", (), {"__repr__": lambda self: "..."})()


Array = TypeVar("Array", bound="np.ndarray[Any, Any]")


def frozen(array: Array) -> Array:
    array.setflags(write=False)
    return array


def sum_runs(values: "np.ndarray[Any, Any]", offsets: Int64s) -> "np.ndarray[Any, Any]":
    """The total of each `values[offsets[b]:offsets[b + 1]]`; an empty run gives 0."""
    totals = np.zeros(len(offsets) - 1, values.dtype)
    filled = offsets[1:] > offsets[:-1]
    totals[filled] = np.add.reduceat(values, offsets[:-1][filled])
    return totals


def digest(*parts: Any) -> str:
    """A short hash of integers and integer arrays, the same on every machine."""
    state = imported("hashlib").sha256()  # slow to import, and most calls never need it
    for part in parts:
        values = np.ascontiguousarray(part, "<i8").reshape(-1)
        state.update(len(values).to_bytes(8, "little"))
        state.update(values.data)
    return str(state.hexdigest()[:16])


class Plan(Reported):
    """Items assigned to bins: bin `b` is `indices[offsets[b]:offsets[b + 1]]`."""

    indices: Int64s
    offsets: Int64s
    capacity: int | None
    _lengths: Int64s
    _options: Options
    _cuts: Int64s | None = None  # beside `indices`: where an entry starts, if any item was split
    _subset: Int64s | None = None  # the items that were asked for, if not all

    # Beside the options. Each is a field of the schema, which names it with no underscore.
    _STORED: ClassVar[tuple[str, ...]] = ("indices", "offsets", "capacity", "_lengths")

    def __init__(self, options: Options, fields: Mapping[str, Any]) -> None:
        """`fields` are those of `_STORED`, as the schema names them. This is not public."""
        vars(self)["_options"] = options
        for name in self._STORED:
            value = fields[name.lstrip("_")]
            vars(self)[name] = frozen(value) if isinstance(value, np.ndarray) else value

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is frozen; cannot set {name}")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is frozen; cannot delete {name}")

    def __getstate__(self) -> dict[str, Any]:
        fields = {name.lstrip("_"): getattr(self, name) for name in self._STORED}
        return to_state({**fields, **self._options._asdict()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        names = [*(name.lstrip("_") for name in self._STORED), *Options._fields]
        values = from_state(state, names, f"this stored {type(self).__name__}")
        Plan.__init__(self, Options(*(values[name] for name in Options._fields)), values)

    def _contents(self) -> tuple[Any, ...]:
        shape = (self.capacity or 0, self._options.align)
        return shape, self._lengths, self.indices, self.offsets, *self._rules()

    def _rules(self) -> Iterator[Any]:
        """The options that change the loads. They count in the fingerprint only when in use."""
        if self._options.padded:
            yield ()
        yield from self._options.prefixes or ()
        for limit in self._options.limits:
            yield from (limit.amounts, limit.cap)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, list) and isinstance(self, Sequence):
            return list(self) == other
        if not isinstance(other, Plan) or type(other) is not type(self):
            return NotImplemented
        ours, theirs = self._contents(), other._contents()
        return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))

    def __hash__(self) -> int:
        return int(self.fingerprint, 16)

    @cached
    def fingerprint(self) -> str:
        """A short hash of the lengths and the plan, equal in every process and on every machine."""
        return digest(*self._contents())

    @cached
    def sizes(self) -> Int64s:
        """Beside `indices`: the real tokens of each entry."""
        return frozen(self._lengths[self.indices])

    @cached
    def _bin_loads(self) -> Int64s:
        occupied, options = aligned(self.sizes, self._options.align), self._options
        if options.padded:
            occupied = Rectangle(np.ones_like(occupied)).shares(occupied, self._entry_bins())
        elif options.prefixes is not None:
            own = options.prefixes.cut(self.indices, self._cuts, int(occupied.max(initial=0)))
            occupied = Tree(own).shares(occupied, self._entry_bins())
        return frozen(sum_runs(occupied, self.offsets))

    def _shaped(self, by_bin: Array) -> Array:
        return by_bin

    @cached
    def limit_loads(self) -> Mapping[str, Int64s]:
        """For each of the `limits` by name, what `loads` is for the tokens."""
        loads = {
            each.name: frozen(sum_runs(each.amounts[self.indices], self.offsets))
            for each in self._options.limits
        }
        return MappingProxyType({name: self._shaped(each) for name, each in loads.items()})

    @property
    def saved_tokens(self) -> int:
        """The tokens that are not computed again, as they are shared. 0 without a `PrefixTree`."""
        return (
            0 if self._options.prefixes is None else int(self.sizes.sum() - self._bin_loads.sum())
        )

    @cached
    def _bin_of(self) -> Int64s:
        bin_of = np.full(len(self._lengths), -1, np.int64)
        leading = slice(None) if self._cuts is None else self._cuts == 0  # each item's first entry
        bin_of[self.indices[leading]] = self._entry_bins()[leading]
        return frozen(bin_of)

    def _entry_bins(self) -> Int64s:
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    @cached
    def dropped(self) -> Int64s:
        """The items that `oversize="drop"` left out, ascending."""
        absent, subset = self._bin_of < 0, self._subset
        return frozen(np.flatnonzero(absent) if subset is None else subset[absent[subset]])

    @cached
    def lost_tokens(self) -> int:
        """The tokens that were dropped or cut off."""
        return int(self._lengths.sum() - self.sizes.sum())

    def _utilization(self, loads: Int64s) -> float:
        room = np.maximum(loads, self.capacity or loads.max(initial=0)).sum(dtype=float)
        return (int(self.sizes.sum()) - self.saved_tokens) / float(room) if room else 1.0

    def _figures(self) -> dict[str, Any]:
        loads = self._shaped(self._bin_loads)
        figures = {
            "samples": np.count_nonzero(self._bin_of >= 0),
            "tokens": self.sizes.sum(),
            "saved_tokens": self.saved_tokens,
            "lost_tokens": self.lost_tokens,
            "max_load": loads.max(initial=0),
            "utilization": self._utilization(loads),
        }
        for limit in self._options.limits:
            amounts = self.limit_loads[limit.name]
            room = np.maximum(amounts, limit.cap).sum(dtype=float)
            figures[f"utilization/{limit.name}"] = amounts.sum() / room if room else 1
        return figures

    def _lists(self, start: int, stop: int) -> list[list[int]]:
        return list_bins(self.indices, self.offsets, start, stop)

    def _bin(self, b: int) -> list[int]:
        items: list[int] = self.indices[self.offsets[b] : self.offsets[b + 1]].tolist()
        return items

    def restore(self, values: Any, *, fill: Any = NO_FILL) -> Any:
        """Put per-item `values`, given in `indices` order, back in input order.

        An array gives an array, a tensor a tensor (with its gradient), anything else a list.
        Items that are not in the plan get `fill`.
        """
        torch = sys.modules.get("torch")
        is_tensor = torch is not None and isinstance(values, torch.Tensor)
        if not is_tensor and not isinstance(values, np.ndarray):
            values = values.to_pylist() if hasattr(values, "to_pylist") else values
            if not isinstance(values, Sized) or len(values) == len(self.indices):
                values = list(values)
        given = len(values) if getattr(values, "ndim", 1) else 0
        if given != len(self.indices):
            raise PackingError(
                f"restore got {given:,} values for {len(self.indices):,} packed items; "
                "give one value for each entry of indices, joined over all bins"
            )
        source = np.full(len(self._lengths), given, np.int64)
        source[self.indices] = np.arange(given)
        if given < len(source):
            if fill is NO_FILL:
                raise PackingError(
                    f"item {source.argmax()} is not in the plan, so it has no value; "
                    "pass fill= to stand in for such items"
                )
            values = _append(values, fill, torch if is_tensor else None)
        return [values[i] for i in source.tolist()] if isinstance(values, list) else values[source]

    def validate(self) -> None:
        """Check the invariants, and raise `PackingError` if one is broken."""
        check_stored(self._lengths, self.capacity, self._options)
        indices, offsets = self.indices, self.offsets
        counts = np.diff(offsets)
        spans = len(offsets) and offsets[0] == 0 and offsets[-1] == len(indices)
        require(spans, "offsets do not span indices")
        require(offsets[1:] >= offsets[:-1], "offsets fall")
        require((indices >= 0) & (indices < len(self._lengths)), "an index is out of range")
        bins = self._entry_bins()
        require((np.diff(indices) > 0) | (np.diff(bins) > 0), "indices do not ascend in a bin")
        self._validate_entries()

        max_items, labels = self._options.max_items, self._options.labels
        require(max_items is None or counts <= max_items, "a bin holds more than max_items")
        piece_of = indices
        if labels is not None:
            piece_of = labels[indices]
            homes = np.full(len(labels), -1)
            homes[piece_of] = bins
            require(homes[piece_of] == bins, "a label is spread over bins")
        if (classes := self._options.classes) is not None:
            require(classes[indices] == classes[indices[offsets[bins]]], "a bin mixes classes")
        lone = (piece_of == piece_of[offsets[bins]]) & (self._options.oversize == "alone")
        if self.capacity is not None:
            require((self._bin_loads <= self.capacity)[bins] | lone, "a bin is over the capacity")
        for limit in self._options.limits:
            within = self.limit_loads[limit.name].ravel() <= limit.cap
            require(within[bins] | lone, f"a bin is over the limit {limit.name!r}")

    def _validate_entries(self) -> None:
        """Check that just the entries that the options call for are there, once each."""
        raise NotImplementedError


class Bins(Plan, Sequence[list[int]]):
    """A plan that reads as a sequence of bins, each a list of item indices."""

    @property
    def loads(self) -> Int64s:
        """The tokens that each bin's items occupy, alignment padding included."""
        return self._bin_loads

    @property
    def bin_of(self) -> Int64s:
        """Each item's bin (its first piece's, if split), or -1 if it was dropped."""
        return self._bin_of

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, b: int) -> list[int]: ...
    @overload
    def __getitem__(self, b: slice) -> list[list[int]]: ...
    def __getitem__(self, b: int | slice) -> list[int] | list[list[int]]:
        if isinstance(b, slice):
            return [self._bin(each) for each in range(len(self))[b]]
        return self._bin(position(b, len(self), "bin"))

    def __iter__(self) -> Iterator[list[int]]:
        count = len(self.offsets) - 1
        if count <= _BINS_AT_ONCE:
            return iter(self._lists(0, count))
        return itertools.chain.from_iterable(map(self._some_lists, range(0, count, _BINS_AT_ONCE)))

    def _some_lists(self, start: int) -> list[list[int]]:
        return self._lists(start, min(start + _BINS_AT_ONCE, len(self.offsets) - 1))

    def tolist(self) -> list[list[int]]:
        """The bins as new lists, which the caller may change."""
        return self._lists(0, len(self.offsets) - 1)

    def validate(self) -> None:
        super().validate()
        require(np.diff(self.offsets) > 0, "a bin is empty")


def position(index: int, count: int, what: str) -> int:
    index = operator.index(index)
    if not -count <= index < count:
        raise IndexError(f"there is no {what} {index}; the plan has {count}")
    return index % count


def _append(values: Any, fill: Any, torch: Any) -> Any:
    """`values` and one more row of `fill`, in a type wide enough for both."""
    if isinstance(values, list):
        return [*values, fill]
    shape = (1, *values.shape[1:])
    if torch is not None:
        dtype = torch.result_type(values, fill)
        if isinstance(fill, int) and not (dtype.is_floating_point or dtype == torch.bool):
            limits = torch.iinfo(dtype)
            dtype = dtype if limits.min <= fill <= limits.max else torch.int64
        row = torch.as_tensor(fill, dtype=dtype, device=values.device)
        return torch.cat([values.to(dtype), row.expand(shape)])
    row = np.asarray(fill)
    if row.dtype.kind in "biuf" and values.dtype.kind in "biuf":
        with np.errstate(invalid="ignore", over="ignore"):
            narrow = row.astype(values.dtype)
        if values.dtype.kind == "f" or np.all(narrow == row):
            row = narrow
    elif row.dtype.kind != values.dtype.kind:
        row = row.astype(object)
    return np.concatenate([values, np.broadcast_to(row, shape)])
