"""The door: callers' values in, checked and owned int64 arrays and Python ints out."""

import array
import itertools
import math
import operator
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Set, Sized
from typing import Any, NoReturn

import numpy as np

from packing._core.errors import PackingError, bad_argument, bad_item
from packing._core.prefixes import Sequences
from packing._core.types import Floats, Int64s, Labels, Numbers

MAX_ITEMS = 1_000_000_000
MAX_LENGTH = 2**48
MAX_SPARE_SLOTS = 10_000_000  # of a schedule, beyond one per item
MAX_RANKS = 1_000_000
MAX_TOTAL = 2**63 - 1
MAX_AMOUNT = 1e200  # of a cost: no sum of them overflows

_IN_PARTS, _ONE_EACH = "pack them in parts", "give one value per item"
_INT64 = np.dtype(np.int64)
_UINT64 = np.dtype(np.uint64)


def show(value: object) -> str:
    """A value as a message quotes it: short, and safe to print."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int) and value.bit_length() > 128:
        return f"a number of {value.bit_length()} bits"
    return reprlib.repr(value)


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _as_whole(value: Any) -> int | None:
    """`value` as an int if it is one whole number, of whatever type."""
    if hasattr(value, "as_py"):
        value = value.as_py()
    elif getattr(value, "ndim", None) == 0 and not np.ma.is_masked(value):
        value = value.item()
    if isinstance(value, bool) or hasattr(value, "__len__"):
        return None
    try:
        return operator.index(value)
    except TypeError:
        pass
    try:
        # Through float first: flooring Decimal("1e999999999") would not end.
        return math.floor(value) if math.isfinite(value) and value == math.floor(value) else None
    except (TypeError, ValueError, OverflowError):
        return None


def whole_number(value: Any, name: str, low: int = 1, high: int = MAX_LENGTH) -> int:
    number = value if type(value) is int else _as_whole(value)
    if number is None or not low <= number <= high:
        raise bad_argument(name, f"is {show(value)}", f"give a whole number from {low} to {high:,}")
    return number


def flag(value: Any, name: str) -> bool:
    """`value` as a bool. Text such as "False" would otherwise pass for true."""
    value = plain_label(value)
    if value is not None and not (isinstance(value, int) and value in (0, 1)):
        raise bad_argument(name, f"is {show(value)}", "give True or False")
    return bool(value)


def one_of(value: Any, name: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise bad_argument(
            name, f"is {show(value)}", f"choose from {', '.join(map(repr, choices))}"
        )


def read_lengths(values: Numbers, name: str = "lengths") -> Int64s:
    """An owned and checked int64 copy of `values`."""
    lengths = as_int64(values, name).copy()
    check_lengths(lengths, name)
    return lengths


def read_counts(values: Numbers, items: int, name: str) -> Int64s:
    """`read_lengths`, for an argument with one value per item."""
    return read_lengths(as_sequence(values, name, items), name)


def as_int64(values: Numbers, name: str = "lengths") -> Int64s:
    """`values` as a flat int64 array, which may be the caller's own and is not yet checked."""
    if (
        type(values) is np.ndarray
        and values.dtype is _INT64
        and values.ndim == 1
        and len(values) <= MAX_ITEMS
    ):
        return values
    return _convert(as_sequence(values, name), name)


def check_lengths(lengths: Int64s, name: str = "lengths") -> None:
    if not len(lengths):
        return
    # Seen as unsigned, a negative length is huge, so one pass checks both ends.
    longest: int = lengths.item(lengths.view(_UINT64).argmax())
    if not 0 <= longest <= MAX_LENGTH:
        index = int((lengths.view(_UINT64) > MAX_LENGTH).argmax())
        _refuse(name, index, lengths[index])
    if longest * len(lengths) > MAX_TOTAL:
        check_total(lengths, name)


def check_total(values: Int64s, name: str) -> None:
    """Refuse non-negative `values` whose sum would wrap around."""
    total = (int((values >> 32).sum()) << 32) + int((values & 0xFFFFFFFF).sum())
    if total > MAX_TOTAL:
        raise bad_argument(
            name, f"sum to {total:,}, past the int64 limit of {MAX_TOTAL:,}", _IN_PARTS
        )


def as_sequence(values: Any, name: str, count: int | None = None, most: int = MAX_ITEMS) -> Any:
    """`values` as a list, tuple, range or one-dimensional array: `count`, or at most `most`.

    The number is checked before anything is allocated, and an iterator is read no further.
    """
    if type(values) is not list and type(values) is not tuple:
        if isinstance(values, Sequences):
            advice = "use best_fit_decreasing, fewest_bins or schedule, or pass tree.lengths"
            raise bad_argument(name, "is a PrefixTree, which this function does not take", advice)
        if isinstance(values, str | bytes | bytearray | Mapping | Set) or not (
            isinstance(values, Iterable) or hasattr(values, "__array__")
        ):
            raise bad_argument(
                name,
                f"is {show(values)}, of type {type(values).__name__}",
                "give a list or an array with one value per item, in order",
            )
        if getattr(values, "ndim", 1) != 1:
            raise bad_argument(
                name, f"has shape {tuple(values.shape)}, but must be flat", _ONE_EACH
            )
        if isinstance(values, range):
            _check_count(size_of(values), name, count, most)
            return values
        if isinstance(values, Sized):
            _check_count(len(values), name, count, most)
        values = _materialise(values, most if count is None else count)
        if count is not None and len(values) > count:
            raise bad_argument(name, f"has over {count:,} values for {count:,} items", _ONE_EACH)
    _check_count(len(values), name, count, most)
    return values


def size_of(values: Sized) -> int:
    """`len`, which overflows on a long range."""
    if isinstance(values, range):
        return max(-((values.start - values.stop) // values.step), 0)
    return len(values)


def _materialise(values: Any, most: int) -> Any:
    if np.ma.is_masked(values):
        return values.tolist()
    if not hasattr(values, "__array__"):
        return list(itertools.islice(values, most + 1))
    try:
        converted = np.asarray(values)
    except (TypeError, ValueError, RuntimeError):  # a tensor on a GPU, in a graph or in bfloat16
        return values.tolist() if hasattr(values, "tolist") else list(values)
    return converted if converted.ndim == 1 else list(converted)


def _check_count(found: int, name: str, count: int | None, most: int) -> None:
    if count is not None and found != count:
        raise bad_argument(name, f"has {found:,} values for {count:,} items", _ONE_EACH)
    if found > most:
        raise bad_argument(name, f"has {found:,} items, past the limit of {most:,}", _IN_PARTS)


def _convert(values: Any, name: str) -> Int64s:
    if isinstance(values, np.ndarray):
        if values.dtype.kind == "i" or (values.dtype.kind == "u" and values.itemsize < 8):
            return values.astype(np.int64, order="C")
        if values.dtype.kind in "uf":
            wide = values.astype(np.promote_types(values.dtype, np.float64))
            good = (wide >= 0) & (wide <= MAX_LENGTH) & (wide == np.floor(wide))
            if not good.all():
                _refuse(name, int(good.argmin()), values[good.argmin()])
            return values.astype(np.int64, order="C")
        if values.dtype.kind in "mM" and len(values):
            _refuse(name, 0, str(values[0]))
    elif isinstance(values, range) and values:
        for index in (0, len(values) - 1):
            if abs(values[index]) > MAX_LENGTH:
                _refuse(name, index, values[index])
        return (
            np.arange(len(values), dtype=np.int64) * (values.step * (len(values) > 1)) + values[0]
        )
    elif values and isinstance(values[0], int | np.integer):
        try:
            lengths = np.frombuffer(array.array("q", values), _INT64)
        except (TypeError, OverflowError):
            pass
        else:
            # A bool passes for 0 or 1, so only those need a second look.
            if lengths.item(lengths.argmin()) > 1 or not any(
                type(values[i]) is bool for i in np.flatnonzero(lengths <= 1).tolist()
            ):
                return lengths
    lengths = np.empty(len(values), np.int64)
    for index, value in enumerate(values):
        number = _as_whole(value)
        if number is None or not 0 <= number <= MAX_LENGTH:
            _refuse(name, index, value)
        lengths[index] = number
    return lengths


def _is_missing(value: Any) -> bool:
    try:
        return value is None or bool(value != value)
    except TypeError:  # pandas.NA has no truth value
        return True


def _refuse(name: str, index: int, value: Any) -> NoReturn:
    number, advice = _as_whole(value), "give a whole number from 0 up"
    if number is not None and number < 0:
        fault = "which is negative"
    elif number is not None:
        fault, advice = f"past the limit of {MAX_LENGTH:,}", "count in a larger unit"
    elif isinstance(value, str | bytes):
        fault, advice = "which is text, not a number", "convert it with int()"
    elif isinstance(value, Sized) and getattr(value, "ndim", 1) > 0:
        fault, advice = "which is nested", "give one number per item, such as len(tokens)"
    elif _is_missing(value):
        fault, advice = "which is missing", "remove the item or fill it in"
    else:
        fault = "which is not a whole number"
    raise bad_item(index, name, f"is {show(value)}, {fault}", advice)


def read_amounts(values: Numbers, name: str) -> Floats:
    """An owned float64 copy of `values`, which must be from 0 to MAX_AMOUNT."""
    given = as_sequence(values, name)
    if isinstance(given, np.ndarray) and given.dtype.kind in "iuf":
        amounts = given.astype(np.float64)
    else:
        try:
            amounts = np.frombuffer(array.array("d", list(given)))
        except (TypeError, ValueError, OverflowError):
            amounts = np.array([_as_float(value) for value in given], np.float64)
    good = (amounts >= 0) & (amounts <= MAX_AMOUNT)
    if not good.all():
        index = int(good.argmin())
        raise bad_item(
            index, name, f"is {show(given[index])}", f"give a number from 0 to {MAX_AMOUNT}"
        )
    return amounts


def _as_float(value: Any) -> float:
    try:
        return math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def check_one_each(values: Sized, count: int, name: str) -> None:
    _check_count(len(values), name, count, count)


def plain_label(label: Any) -> Any:
    return label.item() if getattr(label, "ndim", None) == 0 else label  # tensors hash by identity


def read_labels(labels: Labels, count: int, name: str = "together") -> Int64s:
    """Number the labels 0, 1, 2, ... in order of first appearance."""
    values = as_sequence(labels, name, count)
    if isinstance(values, np.ndarray) and values.dtype.kind in "iubUS":
        _, firsts, inverse = np.unique(values, return_index=True, return_inverse=True)
        return firsts.argsort().argsort().astype(np.int64)[inverse]
    numbers: dict[Any, int] = {}
    numbered = []
    for index, label in enumerate(map(plain_label, values)):
        try:
            known = label in numbers
        except TypeError:
            known = None
        if not known and (known is None or getattr(label, "ndim", 0) > 0 or _is_missing(label)):
            raise bad_item(
                index,
                name,
                f"is {show(label)}, which cannot be a label",
                "give every item a number, string or tuple, and a lone item one of its own",
            )
        numbered.append(numbers.setdefault(label, len(numbers)))
    return np.array(numbered, np.int64)


def read_indices(indices: Any, count: int, name: str, repeats: bool = False) -> Int64s:
    """Indices or a mask, as owned indices. Without `repeats`, the caller refuses those."""
    if isinstance(indices, Iterator) and not repeats:
        indices = itertools.islice(indices, count + 1)
    values = as_sequence(sorted(indices) if isinstance(indices, set | frozenset) else indices, name)
    if len(values) and isinstance(values[0], bool | np.bool_):
        check_one_each(values, count, f"{name}, as a mask,")
        if all(isinstance(value, bool | np.bool_) for value in values):
            return np.flatnonzero(values)
    if not repeats or isinstance(values, range):
        values = values[: count + 1]  # among more, one is outside or repeats
    chosen = as_int64(values, name).copy()
    for outside in chosen[(chosen < 0) | (chosen >= count)][:1]:
        raise bad_argument(name, f"has the index {outside}", f"give indices from 0 to {count - 1}")
    return chosen


def refuse_repeats(ascending: Int64s, name: str) -> None:
    for repeated in ascending[1:][ascending[1:] == ascending[:-1]][:1]:
        raise bad_argument(name, f"has the index {repeated} more than once", "list each item once")


def check_format(state: Any, known: int, what: str) -> None:
    found = state.get("format") if isinstance(state, Mapping) else None
    if type(found) is not int or found < 1:
        raise PackingError(
            f"{what} has no format version, so packing did not write it: it is {show(state)}"
        )
    if found > known:
        raise PackingError(
            f"{what} has format {show(found)}, but this release reads up to {known}; "
            "upgrade rl-packing"
        )
