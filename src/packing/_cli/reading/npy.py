"""Reads NumPy's .npy format, checking the header before any data."""

import math
import warnings
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy_format

from packing import MAX_ITEMS, MAX_LENGTH
from packing._cli.reading.columns import choose_columns
from packing._cli.reading.model import LengthsFile, Request, shown
from packing._cli.reading.numbers import Items

_CHUNK_BYTES = 2**24


def read_npy(stream: BinaryIO, request: Request) -> LengthsFile:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if npy_format.read_magic(stream) == (1, 0):
                shape, fortran_order, dtype = npy_format.read_array_header_1_0(stream)
            else:
                shape, fortran_order, dtype = npy_format.read_array_header_2_0(stream)
    except Exception:  # The header is Python source, and its parser fails in many ways.
        raise request.error("the .npy header is damaged; save the array again") from None
    if dtype.kind not in "iuf":
        raise request.error(f"holds {shown(dtype)} values; save the lengths as an integer array")
    if len(shape) not in (1, 2) or min(shape) < 0:
        raise request.error(f"has shape {shown(shape)}; save the lengths as a flat array")
    if max(math.prod(shape), *shape) > MAX_ITEMS:
        raise request.error(f"holds more than {MAX_ITEMS:,} items; split the file")

    # In chunks, so that a header that overstates the size allocates nothing.
    size, data = math.prod(shape) * dtype.itemsize, bytearray()
    while len(data) < size:
        if not (chunk := stream.read(min(size - len(data), _CHUNK_BYTES))):
            raise request.error("the .npy data is cut short; save the array again")
        data += chunk
    values = np.frombuffer(data, dtype).reshape(shape, order="F" if fortran_order else "C")

    def locate(index: int) -> str:
        return f"{request.name}, item {index}"

    labels = None
    is_table = values.ndim == 2 and values.size > 0 and request.column != "all"
    if is_table and (1 not in shape or request.column or request.together):
        names = [str(i + 1) for i in range(shape[1])]
        columns = choose_columns(names, [True] * len(names), request)
        if columns.label is not None:
            labels = [str(label) for label in values[:, columns.label].tolist()]
            if "nan" in labels:
                Items(request, locate).add(labels.index("nan"), "0", label="")
        values = values[:, columns.length]
    else:
        request.require_no_columns()
    values = values.ravel()
    with np.errstate(invalid="ignore", over="ignore"):
        lengths = values.astype(np.int64)
        for index in np.flatnonzero((lengths != values) | (lengths < 0) | (lengths > MAX_LENGTH)):
            Items(request, locate).add(int(index), str(values[index]))  # Words the fault.
            raise request.error(f"item {index} is not a whole number; save an integer array")
    return LengthsFile(lengths, None, labels, locate)
