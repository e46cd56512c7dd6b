"""Reads JSON and JSON Lines."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from packing import PackingError
from packing._cli.reading.columns import choose_columns, names_lengths, names_token_ids
from packing._cli.reading.model import LABEL_ROLES, Columns, Flags, Where, is_comment, shown
from packing._cli.reading.numbers import is_number

_OPENING = re.compile(r"""\s*(\{\s*(["'}]|$)|\[\s*([-\d"'\[\]{.]|null|true|false|NaN|Inf|$))""")


def looks_like_json(line: str) -> bool:
    return _OPENING.match(line) is not None


def read_json(text: Iterator[str], flags: Flags, is_jsonl: bool) -> Columns:
    """`is_jsonl` says that a lone `[1, 2, 3]` is one token list, not three lengths."""
    kept = ((n, line) for n, line in enumerate(text, 1) if line.strip() and not is_comment(line))
    head = list(islice(kept, 2))
    lines = chain(head, kept)
    first = head[0][1].strip()
    if len(head) == 2 and first.endswith(("]", "}")) and head[1][1].lstrip()[0] not in ",]}":
        return _collect(
            ((n, _parse([(n, line)], flags)) for n, line in lines), flags.at_line, flags
        )
    items = _items(_parse(list(lines), flags), is_jsonl, flags)
    return _collect(enumerate(items), lambda item: f"{flags.name}, item {item}", flags)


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
    # A column is a list, or an object with row numbers for keys, as pandas writes by default.
    columns = {
        name: dict(enumerate(column)) if isinstance(column, list) else column
        for name, column in root.items()
        if isinstance(column, list) or (isinstance(column, dict) and "".join(column).isdecimal())
    }
    if {"index", "data"} <= set(columns) or (not columns and {*map(type, root.values())} == {dict}):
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
    if len(wrapped) == 1 and not has_lengths and flags.column not in columns:
        return list(root[wrapped[0]])
    names = list(columns)
    numeric = [any(map(_could_be_length, islice(columns[name].values(), 20))) for name in names]
    used = [names[at] for at in choose_columns(names, numeric, flags).values()]
    if any(columns[name].keys() != columns[used[0]].keys() for name in used):
        raise flags.error(f"{' and '.join(map(shown, used))} do not line up; give each every item")
    if flags.column is None and used[0] == "tokens" and "tokens" in flat:
        raise flags.error("'tokens' may be one sample; pass --column tokens if they are lengths")
    blank = dict.fromkeys(names)  # With every name, the same columns are chosen again.
    return [blank | {name: columns[name][row] for name in used} for row in columns[used[0]]]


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


def _field(record: Any, name: str | None) -> Any:
    """The record's value under `name`, or the record itself for no name."""
    if name is None:
        return record
    return record.get(name) if isinstance(record, dict) else None


def _collect(records: Iterator[tuple[int, Any]], locate: Where, flags: Flags) -> Columns:
    """The chosen fields of the (place, record) pairs. `locate` words a place."""
    head = list(islice(records, 20))
    sample = [record for _, record in head]
    chosen: dict[str, str] = {}
    if sample and sample[0] and isinstance(sample[0], dict):
        names = list(dict.fromkeys(n for each in sample if isinstance(each, dict) for n in each))
        numeric = [any(_could_be_length(_field(each, name)) for each in sample) for name in names]
        chosen = {role: names[at] for role, at in choose_columns(names, numeric, flags).items()}
    elif sample:
        flags.require_no_columns()
    cells: dict[str, list[Any]] = {role: [] for role in chosen or ["length"]}
    # The first value decides, so a list among lengths is an error.
    listed = []
    for role in cells:
        values = (_field(each, chosen.get(role)) for each in sample)
        is_list = isinstance(next((each for each in values if each is not None), None), list)
        is_nested = names_lengths(chosen.get(role, "")) and flags.lists == "count"
        if is_list and not is_nested and role not in LABEL_ROLES:
            listed.append(role)
    places = []
    for place, record in chain(head, records):
        places.append(place)
        for role, column in cells.items():
            cell = _field(record, chosen.get(role))
            if role in listed and cell is not None:
                if flags.lists == "lengths":
                    cell = cell if isinstance(cell, list) else [cell]
                elif not _is_tokens(cell):
                    raise PackingError(
                        f"{locate(place)}: is nested or is not a list of tokens; tokenize it "
                        "first, and give every item one flat list"
                    )
                else:
                    cell = _compact(cell) if flags.keeps_lists(role) else len(cell)
            column.append(cell)
    return Columns(cells, lambda row: locate(places[row]), chosen, listed)


def _compact(tokens: list[Any]) -> Any:
    ids = np.array(tokens)
    return ids.astype(np.int64) if ids.dtype.kind == "f" else ids
