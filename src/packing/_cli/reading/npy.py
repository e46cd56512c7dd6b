"""Reads NumPy's .npy format."""

from typing import BinaryIO

import numpy as np

from packing._cli.reading.columns import choose_columns
from packing._cli.reading.model import Columns, Flags, shown
from packing._core.inputs import printable


def read_npy(stream: BinaryIO, flags: Flags) -> Columns:
    try:
        values = np.load(stream)
    except Exception as error:  # The header is Python source, and its parser fails in many ways.
        raise flags.error(
            f"is damaged, cut short or not numbers ({printable(str(error))}); save an integer array"
        ) from None
    if values.dtype.kind not in "iuf" or values.ndim not in (1, 2):
        raise flags.error(
            f"holds {shown(values.dtype)} values in shape {values.shape}; save a flat integer array"
        )
    is_table = values.ndim == 2 and values.size > 0 and flags.column != "all"
    if is_table and (1 not in values.shape or flags.column or flags.others):
        names = [str(i + 1) for i in range(values.shape[1])]
        roles = choose_columns(names, [True] * len(names), flags)
        columns = {role: values[:, at] for role, at in roles.items()}
    else:
        flags.require_no_columns()
        columns, roles = {"length": values.ravel()}, {}
    chosen = {role: str(at + 1) for role, at in roles.items()}
    return Columns(columns, lambda row: f"{flags.name}, item {row}", chosen)
