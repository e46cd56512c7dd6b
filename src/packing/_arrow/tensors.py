"""Reads columns of one-dimensional tensors, as Ray makes them, as plain lists."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc


def plain_type(kind: Any) -> Any:
    """Ray stores NumPy rows as tensors: lists, with a shape beside each if they differ."""
    name = getattr(kind, "extension_name", "")
    if "tensor" not in name or (getattr(kind, "ndim", None) or len(kind.shape)) != 1:
        return kind
    storage = kind.storage_type
    return storage.field("data").type if pa.types.is_struct(storage) else storage


def with_plain_lists(block: Any) -> Any:
    for at, each in enumerate(block.schema):
        plain = plain_type(each.type)
        if plain != each.type:
            chunks = [chunk.storage for chunk in block[at].chunks]
            if pa.types.is_struct(each.type.storage_type):
                chunks = [pc.struct_field(chunk, "data") for chunk in chunks]
            block = block.set_column(at, each.name, pa.chunked_array(chunks, plain))
    return block
