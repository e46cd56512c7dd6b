"""Reads NumPy's .npy format."""

import math
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from packing import MAX_ITEMS
from packing._cli.reading.columns import choose_columns
from packing._cli.reading.model import Columns, Flags, shown

_DAMAGED = "is damaged or cut short; save it again"


def read_npy(stream: BinaryIO, flags: Flags) -> Columns:
    try:
        is_first = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(stream)
    except Exception:  # The header is Python source, and its parser fails in many ways.
        raise flags.error(_DAMAGED) from None
    if dtype.kind not in "iuf" or len(shape) not in (1, 2) or min(shape) < 0:
        raise flags.error(
            f"holds {shown(dtype)} values in shape {shape}; save a flat integer array"
        )
    size = math.prod(shape)
    is_grid = len(shape) == 2 and size > 0 and flags.column != "all"
    is_table = is_grid and (1 not in shape or flags.column or flags.others)
    if (shape[0] if is_table else size) > MAX_ITEMS:
        raise flags.error(f"holds more than {MAX_ITEMS:,} items; split the file")
    if len(data := stream.read()) < size * dtype.itemsize:
        raise flags.error(_DAMAGED)
    values = np.frombuffer(data, dtype, size).reshape(shape, order="F" if is_fortran else "C")
    if is_table:
        names = [str(i + 1) for i in range(values.shape[1])]
        roles = choose_columns(names, [True] * len(names), flags)
        columns = {role: values[:, at] for role, at in roles.items()}
    else:
        flags.require_no_columns()
        columns, roles = {"length": values.ravel()}, {}
    chosen = {role: str(at + 1) for role, at in roles.items()}
    return Columns(columns, lambda row: f"{flags.name}, item {row}", chosen)
