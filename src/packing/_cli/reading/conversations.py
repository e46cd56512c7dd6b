"""Reads the text in a rollout log or a dataset, and tokenizes it, for `estimate`."""

import csv
import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from packing import PackingError, PrefixTree
from packing._cli.display import progress_bar
from packing._cli.reading import name_of
from packing._cli.reading.columns import names_steps
from packing._cli.reading.json_files import looks_like_json, read_records
from packing._cli.reading.model import Flags, LengthsFile, shown
from packing._cli.reading.opening import ARROW_MAGIC, NPY_MAGIC, decoded, open_bytes, worded_faults
from packing._core.types import Int64s
from packing._extras import needs_extra

# The columns that hold a sample's text, as TRL, verl and most datasets name them.
_LAYOUTS = (
    ("prompt", "chosen", "rejected"),
    ("chosen", "rejected"),
    ("prompt", "completion"),
    ("input", "output"),
    ("messages",),
    ("text",),
)
_AT_ONCE = 256  # records


@dataclass(frozen=True)
class Record:
    place: str
    file: int
    fields: dict[str, Any]


@dataclass(frozen=True)
class TextFile:
    columns: tuple[str, ...]
    records: Iterator[Record]

    def samples(self) -> list[tuple[str, ...]]:
        """The columns of each sample that a record holds. A preference pair is two."""
        if self.columns[-2:] != ("chosen", "rejected"):
            return [self.columns]
        return [(*self.columns[:-2], answer) for answer in self.columns[-2:]]


def find_text(paths: Sequence[str], columns: Sequence[str]) -> TextFile | None:
    """None if the first record has no text in `columns`, or else under any of the usual names."""
    records = (each for at, path in enumerate(paths) for each in _records(path, at))
    if (first := next(records, None)) is None:
        return None
    for layout in [tuple(columns)] if columns else _LAYOUTS:
        cells = [first.fields.get(name) for name in layout]
        has_words = any(not isinstance(x, str) or x.strip(" []0123456789,.") for x in cells)
        if all(map(_is_text, cells)) and has_words:  # a CSV file's numbers are strings too
            return TextFile(layout, itertools.chain([first], records))
    return None


def _is_text(cell: object) -> bool:
    if isinstance(cell, list):
        return bool(cell) and all(isinstance(each, dict) and "role" in each for each in cell)
    return isinstance(cell, str)


def _records(path: str, file: int) -> Iterator[Record]:
    flags = Flags(name=name_of(path))
    with worded_faults(flags):
        for place, fields in _rows(path, flags):
            yield Record(place, file, fields if isinstance(fields, dict) else {})


def _rows(path: str, flags: Flags) -> Iterator[tuple[str, Any]]:
    if path != "-" and Path(path).is_dir():
        yield from _arrow_rows(Path(path), flags)
        return
    with open_bytes(path) as stream:
        if stream.peek(8).startswith(ARROW_MAGIC):
            yield from _arrow_rows(stream, flags)
        elif not stream.peek(8).startswith(NPY_MAGIC):
            first, lines = decoded(stream)
            if looks_like_json(first):
                records, where = read_records(lines, flags)
                yield from ((where(at), record) for at, record in records)
            else:
                csv.field_size_limit(min(sys.maxsize, 2**31 - 1))
                table = csv.DictReader(lines, delimiter="\t" if "\t" in first else ",")
                yield from ((flags.at_line(table.line_num), row) for row in table)


def _arrow_rows(source: Any, flags: Flags) -> Iterator[tuple[str, Any]]:
    from packing._cli.reading.arrow import open_shards  # needs pyarrow

    rows = (row for batch in open_shards(source, flags).batches() for row in batch.to_pylist())
    return ((f"{flags.name}, row {at}", row) for at, row in enumerate(rows))


def tokenized(text: TextFile, name: str, step_column: str | None, skip: int | None) -> LengthsFile:
    tokenizer = _load_tokenizer(name)
    sequences: list[Int64s] = []
    places, steps = [], []
    records = itertools.islice(text.records, max(skip or 0, 0), None)
    with progress_bar("Tokenizing") as advance:
        while some := list(itertools.islice(records, _AT_ONCE)):
            samples = [(record, columns) for record in some for columns in text.samples()]
            texts = [_texts_of(*sample, tokenizer) for sample in samples]
            distinct = list(dict.fromkeys(itertools.chain(*texts)))  # a group has one prompt
            encoded = tokenizer(distinct, add_special_tokens=False, verbose=False)["input_ids"]
            ids = dict(zip(distinct, encoded, strict=True))
            sequences += [np.array([t for x in parts for t in ids[x]], np.int64) for parts in texts]
            places += [record.place for record, _ in samples]
            steps += [_step_of(record, step_column) for record, _ in samples]
            advance(len(some))
    tree = PrefixTree(sequences)
    sources = " and ".join(map(shown, text.columns))
    return LengthsFile(
        lengths=tree.lengths,
        where=places.__getitem__,
        notes=[f"Tokens are the text in {sources}, under {shown(name)}. Images are not counted."],
        tree=tree,
        steps=None if step_column == "none" or set(steps) <= {"file 0"} else steps,
    )


def _load_tokenizer(name: str) -> Any:
    with needs_extra("transformers", "--tokenizer"):
        from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name)
    except Exception as error:  # the Hub's errors have many kinds
        reason = str(error).partition("\n")[0]
        raise PackingError(
            f"cannot load the tokenizer {shown(name)} ({reason}); give a model's name or folder"
        ) from None


def _texts_of(record: Record, columns: tuple[str, ...], tokenizer: Any) -> list[str]:
    """The parts that a trainer would tokenize one by one. Messages go through the chat template."""
    cells: list[Any] = [record.fields.get(name) for name in columns]
    for name, cell in zip(columns, cells, strict=True):
        if not _is_text(cell):
            raise PackingError(f"{record.place}: {shown(name)} has no text or messages; fill it in")
    if len(cells) == 2 and isinstance(cells[0], str) and isinstance(cells[1], list):
        cells = cells[1:] if cells[1][0]["role"] != "assistant" else cells  # it repeats the prompt
    if all(isinstance(cell, str) for cell in cells):
        return [cell.encode(errors="replace").decode() for cell in cells]
    messages = []
    for at, cell in enumerate(cells):
        role = "assistant" if at else "user"
        turns = cell if isinstance(cell, list) else [{"role": role, "content": cell}]
        messages += [{k: v for k, v in turn.items() if v is not None} for turn in turns]
    try:
        chat: str = tokenizer.apply_chat_template(messages, tokenize=False)
    except Exception as error:  # a template may raise anything
        reason = str(error).partition("\n")[0]
        raise PackingError(
            f"{record.place}: the tokenizer cannot format these messages ({reason}); give "
            "--tokenizer your chat model"
        ) from None
    return [chat.encode(errors="replace").decode()]


def _step_of(record: Record, column: str | None) -> str:
    if column not in (None, "none") and record.fields.get(str(column)) is None:
        raise PackingError(f"{record.place}: has no {shown(column)}; check --step-column")
    name = column or next(filter(names_steps, filter(None, record.fields)), None)
    return str(record.fields[name]) if name in record.fields else f"file {record.file}"
