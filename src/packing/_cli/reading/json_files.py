"""Reads JSON and JSON Lines."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from packing import PackingError
from packing._cli.reading.columns import (
    choose_columns,
    names_lengths,
    names_token_ids,
    names_tokens,
)
from packing._cli.reading.model import LABEL_ROLES, Columns, Flags, Where, is_comment, shown
from packing._cli.reading.numbers import is_number

_SAMPLE = 20  # records, from which the columns are chosen
_MASK = ("mask", "padding")
_OPENING = re.compile(r"""\s*(\{\s*(["'}]|$)|\[\s*([-\d"'\[\]{.]|null|true|false|NaN|Inf|$))""")


def looks_like_json(line: str) -> bool:
    return _OPENING.match(line) is not None


def read_json(text: Iterator[str], flags: Flags) -> Columns:
    return _collect(*read_records(text, flags), flags)


def read_records(text: Iterator[str], flags: Flags) -> tuple[Iterator[tuple[int, Any]], Where]:
    """The (place, record) pairs, and what words a place."""
    kept = ((n, line) for n, line in enumerate(text, 1) if line.strip() and not is_comment(line))
    head = list(islice(kept, 2))
    lines = chain(head, kept)
    first = head[0][1].strip()
    if len(head) == 2 and first.endswith(("]", "}")) and head[1][1].lstrip()[0] not in ",]}":
        return ((n, _parse([(n, line)], flags)) for n, line in lines), flags.at_line
    # The suffix says that a lone `[1, 2, 3]` is one row, not three.
    is_jsonl = flags.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson"))
    items = _items(_parse(list(lines), flags), is_jsonl, flags)
    return enumerate(items), lambda item: f"{flags.name}, item {item}"


def _parse(lines: list[tuple[int, str]], flags: Flags) -> Any:
    try:
        return json.loads("".join(line for _, line in lines).rstrip())
    except json.JSONDecodeError as error:
        fault, at = f"{error.msg} at column {error.colno}", error.lineno - 1
    except (RecursionError, ValueError):
        fault, at = "nested too deeply, or a number has too many digits", 0
    raise flags.error(f"not valid JSON ({fault}); correct it", lines[at][0])


def _items(root: Any, is_jsonl: bool, flags: Flags) -> list[Any]:
    """A document's lengths, token lists or records."""
    if isinstance(root, list):
        return [root] if is_jsonl and _is_tokens(root) else root
    if list(root) == [str(row) for row in range(len(root))] and _is_tokens(list(root.values())):
        return list(root.values())  # a pandas Series
    asked = [name for name in (flags.column, *flags.added) if name and name not in root]
    nested = {name: _field(root, name) for name in asked}
    if any(value is not None for value in nested.values()):
        root = root | nested
    # A column is a list, or an object with row numbers for keys, as pandas writes by default.
    columns = {
        name: dict(enumerate(column)) if isinstance(column, list) else column
        for name, column in root.items()
        if isinstance(column, list) or (isinstance(column, dict) and "".join(column).isdecimal())
    }
    if {"index", "data"} <= set(columns) or (
        not columns and {*map(type, root.values())} == {dict} and not is_jsonl
    ):
        raise flags.error("holds no list of items; from pandas, save it with orient='records'")
    flat = [name for name in columns if root[name] and _is_tokens(root[name])]
    has_lengths = any(map(names_lengths, columns))
    is_spread = flags.lists == "lengths" and len(flat) == len(columns)
    if (
        not columns
        or is_spread
        or any(map(names_token_ids, flat))
        or (is_jsonl and not has_lengths)
    ):
        return [root]
    wrapped = [name for name, column in columns.items() if isinstance(column.get(0), dict)]
    sizes = [len(column) for column in columns.values()]
    is_alone = len(wrapped) == 1 and sizes.count(len(root[wrapped[0]])) == 1
    if is_alone and not has_lengths and (flags.column or "").partition(".")[0] not in columns:
        return list(root[wrapped[0]])

    def records(rows: Iterable[Any]) -> list[Any]:
        return [{name: column.get(row) for name, column in columns.items()} for row in rows]

    first_rows = dict.fromkeys(chain(*(islice(column, _SAMPLE) for column in columns.values())))
    fields = [] if flags.every_column else _choose(records(first_rows or [0]), flags).values()
    used = [
        field if field in columns else next(n for n in columns if field.startswith(f"{n}."))
        for field in fields or columns
    ]
    if any(columns[name].keys() != columns[used[0]].keys() for name in used):
        listing = " and ".join(map(shown, dict.fromkeys(used)))
        raise flags.error(f"{listing} do not line up; give each every item")
    if flags.column is None and names_tokens(used[0]) and used[0] in flat:
        name = shown(used[0])
        raise flags.error(f"{name} may be one sample; pass --column {name} if they are lengths")
    return records(columns[used[0]])


def _is_tokens(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    types = set(map(type, value))
    if float in types and types <= {int, float}:
        return all(token % 1 == 0 for token in value)
    return types <= {int} or types == {str}


def _could_be_length(value: Any) -> bool:
    if isinstance(value, str):
        return is_number(value)
    return type(value) in (int, float) or _is_tokens(value)


def _flat(record: Any) -> dict[str, Any]:
    """The record's fields, and after them the nested ones under names such as `usage.total`."""
    fields = list(record.items()) if isinstance(record, dict) else []
    for name, value in fields:
        if isinstance(value, dict):
            fields.extend((f"{name}.{key}", inner) for key, inner in value.items())
    return dict(fields)


def _field(record: Any, name: str | None) -> Any:
    """The record's value under `name`, or the record itself for no name."""
    if name is None:
        return record
    return record[name] if isinstance(record, dict) and name in record else _flat(record).get(name)


def _choose(sample: list[Any], flags: Flags) -> dict[str, str]:
    """Each role's field."""
    flat = list(map(_flat, sample))
    names = list(dict.fromkeys(chain(*(each for each in sample if isinstance(each, dict)), *flat)))
    numeric = [any(_could_be_length(each.get(name)) for each in flat) for name in names]
    return {role: names[at] for role, at in choose_columns(names, numeric, flags).items()}


def _collect(records: Iterator[tuple[int, Any]], locate: Where, flags: Flags) -> Columns:
    """The chosen fields of the (place, record) pairs. `locate` words a place."""
    head = list(islice(records, _SAMPLE))
    sample = [record for _, record in head]
    chosen: dict[str, str] = {}
    if sample and sample[0] and isinstance(sample[0], dict):
        chosen = _choose(sample, flags)
    elif sample:
        flags.require_no_columns()
    cells: dict[str, list[Any]] = {role: [] for role in chosen or ["length"]}
    # The first value decides, so a list among lengths is an error.
    listed = []
    for role in cells:
        values = (_field(each, chosen.get(role)) for each in sample)
        is_list = isinstance(next((each for each in values if each is not None), None), list)
        if is_list and role not in LABEL_ROLES:
            listed.append(role)
    unmasked = bool(chosen) and "length" in listed and "mask 0" not in listed
    unmasked &= flags.lists != "lengths"
    places = []
    for place, record in chain(head, records):
        places.append(place)
        if unmasked and 0 in _as_list(_field(record, "attention_mask")):
            raise PackingError(
                f"{locate(place)}: has an attention_mask, unlike the first rows; give every row one"
            )
        for role, column in cells.items():
            cell = _field(record, chosen.get(role))
            if role in listed and cell is not None:
                if flags.lists == "lengths":
                    cell = _as_list(cell)
                elif role.startswith(_MASK) and not _is_mask(cell):
                    raise PackingError(f"{locate(place)}: its mask is not a flat list of 0 and 1")
                elif not role.startswith(_MASK) and not _is_tokens(cell):
                    raise PackingError(
                        f"{locate(place)}: is nested or is not a list of tokens; tokenize it "
                        "first, and give every item one flat list"
                    )
                elif role.startswith("padding"):
                    cell = cell.count(0)
                else:
                    cell = _compact(cell) if flags.keeps_lists(role) else len(cell)
            column.append(cell)
    return Columns(cells, lambda row: locate(places[row]), chosen, listed)


def _as_list(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]


def _is_mask(cell: Any) -> bool:
    return isinstance(cell, list) and set(map(type, cell)) <= {bool, int, float}


def _compact(tokens: list[Any]) -> Any:
    ids = np.array(tokens)
    return ids.astype(np.int64) if ids.dtype.kind == "f" else ids
