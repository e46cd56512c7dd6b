"""`packing pack --output`: JSON, Parquet or Arrow in, packed Parquet out."""

import argparse
import json
import mmap
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from packing import Packing, PackingError
from packing._cli.display import progress_bar
from packing._cli.reading import name_of
from packing._cli.reading.columns import choose_columns, find_column, find_mask
from packing._cli.reading.model import Flags, shown
from packing._cli.reading.validator import refuse_unmarked_padding, require_tokens
from packing._cli.source import limit_caps, packing_options, refuse_flags, with_flags
from packing._extras import needs_extra
from packing._files import written_whole

with needs_extra("datasets", "--output"):
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    from packing._arrow.columns import holds_numbers, is_list
    from packing._arrow.tables import Losses, PackedTable, Request
    from packing._cli.reading.arrow import count_zeros, runs_at_the_ends, unbatched
    from packing._cli.reading.corpora import read_corpus

_FEATURES = b"huggingface"


def pack_corpus(
    arguments: argparse.Namespace, options: dict[str, Any]
) -> tuple[Packing, Losses, str]:
    """The plan, what it lost, and a note on where the lengths came from."""
    paths, output = list(map(Path, arguments.files)), Path(arguments.output)
    source = name_of(*arguments.files)
    for path in paths:
        _check_paths(path, output)
    unused = (
        "padded",
        "share_prefixes",
        "skip",
        "comma",
        "count_column",
        "step_column",
        "group_column",
    )
    refuse_flags(arguments, "--output", *unused)
    if arguments.lists == "lengths":
        raise PackingError("--output writes tokens, which --lists lengths says the file has not")
    try:
        given, batches = read_corpus(paths, arguments.lists)
        request = _request(given, arguments, options)
        if request.column in request.sample_columns:
            raise PackingError(f"--sample-column {shown(request.column)} gives the lengths")
        given, batches = _unbatched(given, batches, request)
        joined = request.per_token(given)
        note = f"Lengths are the sizes of the lists in {shown(request.column)}."
        mask = find_mask(joined, request.column)
        if mask is not None:
            given, batches = _unpadded(given, batches, joined, joined[mask])
            note += f" Any padding in {shown(joined[mask])} is left out."
        elif arguments.lists is None:
            require_tokens(request.column, Flags(name="the file"))
        table = _mapped(given, batches, output.parent)
        if mask is None and arguments.lists is None:
            _refuse_unmarked_padding(table[request.column])
        packed = PackedTable(table, request)
        schema = _with_features(packed.schema, given, joined)
        with (
            progress_bar("Writing", len(packed.plan)) as advance,
            written_whole(output) as target,
            pq.ParquetWriter(target, schema) as writer,
        ):
            for batch in packed.batches():
                writer.write_batch(batch)
                advance(len(batch))
    except (PackingError, pa.ArrowException) as error:
        is_placed = str(error).startswith(tuple(name_of(str(path)) for path in paths))
        place = "" if is_placed else f"{source}: "
        raise PackingError(place + with_flags(error, arguments.align)) from error
    except (OSError, EOFError, zlib.error) as error:
        raise OSError(f"{output} was not written from {source}: {error}") from error
    return packed.plan, packed.losses, note


def _refuse_unmarked_padding(lists: Any) -> None:
    if is_list(lists.type) and not is_list(lists.type.value_type):
        runs = Counter(token for chunk in lists.chunks for token in runs_at_the_ends(chunk))
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        refuse_unmarked_padding(runs, lengths, Flags(name="the file"))


def _unbatched(schema: Any, batches: Iterable[Any], request: Request) -> tuple[Any, Iterable[Any]]:
    """If the tokens are batches of one, the lists of numbers lose that level."""
    kind = schema.field(request.column).type
    if not is_list(kind) or not is_list(kind.value_type):
        return schema, batches
    joined = {each.name for each in schema if holds_numbers(each.type)} - {*request.sample_columns}

    def flat(batch: Any) -> Any:
        return pa.record_batch(
            {n: unbatched(batch[n], n) if n in joined else batch[n] for n in schema.names}
        )

    return flat(pa.RecordBatch.from_pylist([], schema)).schema, map(flat, batches)


def _unpadded(
    schema: Any, batches: Iterable[Any], joined: list[str], mask: str
) -> tuple[Any, Iterator[Any]]:
    """The `joined` columns lose the places where `mask` is 0."""
    fields = (
        f.with_type(pa.large_list(f.type.value_type)) if f.name in joined and is_list(f.type) else f
        for f in schema
    )
    ragged = pa.schema(fields, schema.metadata)

    def unpadded(batch: Any) -> Any:
        sizes = pc.list_value_length(batch[mask])
        is_even = all(pc.list_value_length(batch[name]).equals(sizes) for name in joined)
        if not is_even or sizes.null_count:  # `PackedTable` refuses the row, by its number.
            return batch
        offsets = np.append(0, (sizes.to_numpy() - count_zeros(batch[mask])).cumsum())
        is_real = batch[mask].flatten().to_numpy(zero_copy_only=False) != 0
        columns = [
            pa.LargeListArray.from_arrays(offsets, column.flatten().filter(is_real))
            if name in joined
            else column
            for name, column in zip(ragged.names, batch.columns, strict=True)
        ]
        return pa.RecordBatch.from_arrays(columns, schema=ragged)

    return ragged, (unpadded(batch.cast(ragged)) for batch in batches)


def _request(schema: Any, arguments: argparse.Namespace, options: dict[str, Any]) -> Request:
    """With the columns named as for reading lengths."""

    flags = Flags(name="the file", column=next(iter(arguments.column), None))

    def named(given: str | None, flag: str) -> Any:
        return given and schema.names[find_column(schema.names, given, flag, flags)]

    if len(arguments.column) > 1:
        raise PackingError("--output takes one --column; join the columns' tokens first")
    lists = [each.name for each in schema if holds_numbers(each.type) or each.name == "input_ids"]
    if not lists:
        raise PackingError("no column holds token lists; tokenize first and save input_ids")
    names = schema.names if arguments.column else lists
    column = names[choose_columns(names, [False] * len(names), flags)["length"]]
    caps = limit_caps(arguments).items()
    by_column = {
        "classes": named(arguments.classes, "--classes"),
        "limits": {name: (named(name, "--limit"), cap) for name, cap in caps} or None,
    }
    return Request(
        arguments.capacity,
        column,
        sample_columns=[named(name, "--sample-column") for name in arguments.sample_column],
        together=named(arguments.together, "--together"),
        options={**packing_options(arguments), **by_column, **options},
    )


def _check_paths(source: Path, output: Path) -> None:
    if not source.is_file() and not source.is_dir():
        raise PackingError(f"{source} is not a file; --output needs one, or a folder, to read")
    if output.exists() and (output.samefile(source) or not output.is_file()):
        raise PackingError(f"--output {output} is the input, or not a file; choose another name")
    if source.resolve() in output.resolve().parents:
        raise PackingError(f"--output {output} would become part of the input; put it elsewhere")
    if not output.parent.is_dir():
        raise PackingError(f"--output {output}: the folder {output.parent} does not exist")


def _mapped(schema: Any, batches: Iterable[Any], folder: Path) -> Any:
    """The table, decoded into a nameless file and mapped, so that any row is near at hand."""
    with tempfile.TemporaryFile(dir=folder) as scratch:
        with pa.ipc.new_stream(scratch, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        scratch.flush()
        mapped = mmap.mmap(scratch.fileno(), 0, access=mmap.ACCESS_READ)
    return pa.ipc.open_stream(pa.py_buffer(mapped)).read_all()


def _with_features(packed: Any, given: Any, joined: list[str]) -> Any:
    """Keeps what Hugging Face's datasets note beside the types, such as the names of classes."""
    try:
        features = json.loads(given.metadata[_FEATURES])["info"]["features"]
        kept = {
            name: {"feature": each.get("feature") if name in joined else each, "_type": "List"}
            for name, each in features.items()
            if name not in joined or "feature" in each
        }
    except (TypeError, LookupError, ValueError, AttributeError):
        return packed
    return packed.with_metadata({_FEATURES: json.dumps({"info": {"features": kept}})})
