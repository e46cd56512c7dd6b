"""Type aliases. The array aliases also spell out the kernels' compiled signatures."""

from collections.abc import Hashable, Iterable
from typing import Annotated, Any, Literal, Protocol, TypeAlias

import numpy as np

Int64s: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]
Rows: TypeAlias = Annotated[Int64s, "two dimensions"]
Frozen: TypeAlias = Annotated[Int64s, "read-only"]
Int32s: TypeAlias = np.ndarray[Any, np.dtype[np.int32]]
UInt32s: TypeAlias = np.ndarray[Any, np.dtype[np.uint32]]
Floats: TypeAlias = np.ndarray[Any, np.dtype[np.float64]]
FloatRows: TypeAlias = Annotated[Floats, "two dimensions"]
Bools: TypeAlias = np.ndarray[Any, np.dtype[np.bool_]]


class SupportsArray(Protocol):
    def __array__(self) -> Any: ...


Numbers: TypeAlias = Iterable[Any] | SupportsArray
Labels: TypeAlias = Iterable[Hashable] | SupportsArray
Oversize: TypeAlias = Literal["error", "alone", "drop", "truncate", "split"]
