"""Reads Arrow's rarer types as the plain ones that can be packed."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def plain_schema(schema: Any) -> Any:
    return pa.schema([each.with_type(_plain_type(each.type)) for each in schema], schema.metadata)


def _is_view(kind: Any) -> bool:
    return bool(pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind))


def _plain_type(kind: Any) -> Any:
    if _is_view(kind):
        return pa.large_list(kind.value_type)
    if pa.types.is_dictionary(kind):  # narrow indices overflow as chunks' dictionaries are joined
        return pa.dictionary(pa.int32(), kind.value_type)
    # Ray stores NumPy rows as tensors: lists, with a shape beside each if they differ.
    name = getattr(kind, "extension_name", "")
    if "tensor" not in name or (getattr(kind, "ndim", None) or len(kind.shape)) != 1:
        return kind
    storage = kind.storage_type
    return storage.field("data").type if pa.types.is_struct(storage) else storage


def _plain(chunk: Any) -> Any:
    if _is_view(chunk.type):
        offsets = np.append(0, np.cumsum(chunk.value_lengths().fill_null(0), dtype=np.int64))
        return pa.LargeListArray.from_arrays(offsets, chunk.flatten(), mask=chunk.is_null())
    if pa.types.is_dictionary(chunk.type):
        return pa.DictionaryArray.from_arrays(chunk.indices.cast(pa.int32()), chunk.dictionary)
    is_ragged = pa.types.is_struct(chunk.type.storage_type)
    return pc.struct_field(chunk.storage, "data") if is_ragged else chunk.storage


def with_plain_types(table: Any) -> Any:
    for at, each in enumerate(table.schema):
        if (plain := _plain_type(each.type)) != each.type:
            column = pa.chunked_array(map(_plain, table[at].chunks), plain)
            table = table.set_column(at, each.name, column)
    return table
