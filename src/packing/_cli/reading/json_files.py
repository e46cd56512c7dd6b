"""Reads JSON and JSON Lines."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from packing import PackingError
from packing._cli.reading.columns import (
    choose_columns,
    folded,
    names_lengths,
    names_token_ids,
)
from packing._cli.reading.model import Flags, LengthsFile, is_comment, shown
from packing._cli.reading.numbers import is_number
from packing._cli.reading.validator import LABEL_ROLES, Where, as_text, validated

_SAMPLE_RECORDS = 20
_OPENING = re.compile(r"""\s*(\{\s*(["'}]|$)|\[\s*([-\d"'\[\]{.]|null|true|false|NaN|Inf|$))""")
_PUNCTUATION = re.compile(r"[\s,:]*")


def looks_like_json(text: io.TextIOWrapper) -> bool:
    _, line = next(_content_lines(text), (0, ""))
    text.seek(0)
    return _OPENING.match(line) is not None


def read_json(text: io.TextIOWrapper, flags: Flags, by_line: bool) -> LengthsFile:
    """`by_line` says that a lone `[1, 2, 3]` is one token list, not three lengths."""
    lines = _content_lines(text)
    first, second = next(lines), next(lines, None)
    try:
        value = json.loads(first[1])
    except (ValueError, RecursionError):
        by_line = by_line and second is not None and second[1].startswith("{")
        by_line = by_line and first[1].strip() != "["
    else:
        by_line = second is not None or (by_line and _is_one_item(value))
    if by_line:
        numbered = chain([first], [second] if second else [], lines)
        values = ((number, _parse(line, number, flags)) for number, line in numbered)
        return _collect(values, flags.at_line, flags)
    text.seek(0)
    document = "".join("\n" if is_comment(line) else line for line in text)
    return _read_document(document, flags)


def _content_lines(text: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text, 1):
        if not line.isspace() and not is_comment(line):
            yield number, line.lstrip("\ufeff")


def _parse(text: str, first_line: int, flags: Flags) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        near = shown(text[max(error.pos - error.colno + 1, error.pos - 20) :].partition("\n")[0])
        fault, first_line = f"{error.msg} near {near}", first_line + error.lineno - 1
    except RecursionError:
        fault = "nested too deeply"
    except ValueError:  # Python refuses to convert thousands of digits.
        digits = re.search(r"\d{640}", text)
        first_line += text.count("\n", 0, digits.start() if digits else 0)
        fault = "a number has too many digits"
    raise flags.error(f"not valid JSON ({fault}); correct it", first_line)


def _is_token_list(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    types = set(map(type, value))
    if float in types and types <= {int, float}:
        return all(token % 1 == 0 for token in value)
    return types <= {int} or types == {str}


def _is_one_item(value: Any) -> bool:
    if isinstance(value, dict):
        return not any(names_lengths(k) and isinstance(v, list | dict) for k, v in value.items())
    return _is_token_list(value)


def _could_be_length(value: Any) -> bool:
    if isinstance(value, str):
        return is_number(value)
    return type(value) in (int, float) or _is_token_list(value)


def _read_document(document: str, flags: Flags) -> LengthsFile:
    root = _parse(document, 1, flags)
    values, path_to = _items_of(root, flags)

    def locate(index: int) -> str:
        return f"{flags.at_line(_line_of(document, path_to(index)))}, item {index}"

    return _collect(enumerate(values), locate, flags)


def _items_of(root: Any, flags: Flags) -> tuple[Iterable[Any], Callable[[int], list[int]]]:
    """The document's items, and the positions that lead from the root to each."""
    if isinstance(root, list):
        return root, lambda index: [index]
    keys = list(root)
    tables = {key: value for key, value in root.items() if isinstance(value, list | dict)}
    if isinstance(root.get("columns"), list) and isinstance(root.get("data"), list):  # pandas
        names = list(map(str, root["columns"]))
        rows = [dict(zip(names, r, strict=False)) if type(r) is list else r for r in root["data"]]
        return rows, lambda index: [keys.index("data"), index]
    if keys == [str(i) for i in range(len(keys))] and not (  # pandas, keyed by row
        tables and all(type(v) is dict and "0" in v for v in tables.values())
    ):
        return list(root.values()), lambda index: [index]
    if not tables or any(
        names_token_ids(key) and value and _is_token_list(value) for key, value in tables.items()
    ):
        return [root], lambda index: []

    if (
        flags.column is not None
        and flags.lists == "lengths"
        and all(
            not _has_records(value)
            and isinstance(value, list)
            and not any(isinstance(each, list) for each in value)
            for value in tables.values()
        )
    ):
        return [root], lambda index: []

    columns = {key: _members(value) for key, value in tables.items()}
    records = [key for key in tables if _has_records(tables[key])]
    if len(records) == 1 and not any(map(names_lengths, tables)) and flags.column not in tables:
        return tables[records[0]], lambda index: [keys.index(records[0]), index]
    names = list(columns)
    numeric = [any(map(_could_be_length, columns[name][:_SAMPLE_RECORDS])) for name in names]
    chosen = choose_columns(names, numeric, flags)
    used = [names[i] for i in chosen.values()]
    if len({tuple(_positions(tables[name])) for name in used}) > 1:
        listing = " and ".join(map(shown, used))
        raise flags.error(f"{listing} do not line up; give each one entry for every item")
    if flags.column is None and folded(used[0]) == "tokens" and _is_token_list(root[used[0]]):
        raise flags.error("'tokens' may be one sample; pass --column tokens if they are lengths")
    # Records with every name, so that the same columns are chosen again.
    blank = dict.fromkeys(names)
    rows = [blank | {name: columns[name][i] for name in used} for i in range(len(columns[used[0]]))]
    return rows, lambda index: [keys.index(used[0]), index]


def _members(column: list[Any] | dict[str, Any]) -> list[Any]:
    return list(column.values()) if isinstance(column, dict) else column


def _positions(column: list[Any] | dict[str, Any]) -> Iterable[object]:
    return column if isinstance(column, dict) else range(len(column))


def _has_records(column: object) -> bool:
    return isinstance(column, list) and bool(column) and isinstance(column[0], dict)


def _line_of(document: str, path: list[int]) -> int:
    """The line of the value at `path`. Only messages need it, so it is found by a second pass."""

    def skip_punctuation(offset: int) -> int:
        match = _PUNCTUATION.match(document, offset)
        return match.end() if match else offset

    decoder, offset = json.JSONDecoder(), skip_punctuation(0)
    for position in path:
        values_before = 2 * position + 1 if document[offset] == "{" else position
        offset = skip_punctuation(offset + 1)
        for _ in range(values_before):
            if document[offset] in "]}":  # A repeated key put the positions out of step.
                return document.count("\n", 0, offset) + 1
            offset = skip_punctuation(decoder.raw_decode(document, offset)[1])
    return document.count("\n", 0, offset) + 1


def _collect(values: Iterator[tuple[int, Any]], locate: Where, flags: Flags) -> LengthsFile:
    """`values` are (place, record), and `locate` words a place."""
    sample = list(islice(values, _SAMPLE_RECORDS))
    keys: dict[str, str | None] = {"length": None}
    if sample and isinstance(sample[0][1], dict):
        records = [value for _, value in sample if isinstance(value, dict)]
        spellings = {folded(key): key for record in reversed(records) for key in record}
        names = list(records[0])
        known = set(map(folded, names))
        names += [key for name, key in spellings.items() if name not in known]
        if not names:
            raise PackingError(f"{locate(sample[0][0])}: the record is empty; add a length")
        numeric = [any(_could_be_length(record.get(name)) for record in records) for name in names]
        keys = {role: names[at] for role, at in choose_columns(names, numeric, flags).items()}
    elif sample:
        flags.require_no_columns()

    listed = [role for role, key in keys.items() if _holds_lists(sample, role, key, flags)]
    columns: dict[str, list[Any]] = {role: [] for role in keys}
    places = []
    for place, record in chain(sample, values):
        places.append(place)
        for role, key in keys.items():
            cell = _field(record, key)
            if role in listed and cell is not None and flags.lists == "lengths":
                cell = cell if isinstance(cell, list) else [cell]
            elif role in listed and cell is not None:
                if not _is_token_list(cell):
                    raise PackingError(f"{locate(place)}: {_not_tokens(cell)}")
                cell = _compact(cell) if flags.keeps_lists(role) else len(cell)
            columns[role].append(cell)
    names_used = {role: key for role, key in keys.items() if key is not None}
    return validated(columns, lambda row: locate(places[row]), flags, names_used, listed)


def _holds_lists(sample: list[tuple[int, Any]], role: str, key: str | None, flags: Flags) -> bool:
    """Lengths and token lists never mix: a list among lengths is nested, and so an error."""
    if role in LABEL_ROLES or (names_lengths(key or "") and flags.lists == "count"):
        return False
    firsts = (_field(record, key) for _, record in sample)
    return isinstance(next((each for each in firsts if each is not None), None), list)


def _not_tokens(cell: Any) -> str:
    advice = "give every item a flat token list, or every item a length"
    if _has_records(cell):
        advice = "tokenize it first, and save input_ids"
    return f"{shown(as_text(cell))} is nested or is not a list of tokens; {advice}"


def _compact(tokens: list[Any]) -> Any:
    ids = np.array(tokens)
    return ids.astype(np.int64) if ids.dtype.kind == "f" else ids


def _field(record: Any, key: str | None) -> Any:
    if key is None:
        return record
    if not isinstance(record, dict):
        return None
    if key in record:
        return record[key]
    return next((value for name, value in record.items() if folded(name) == folded(key)), None)
