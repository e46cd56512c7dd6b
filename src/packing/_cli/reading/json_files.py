"""Reads JSON and JSON Lines."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice, starmap
from typing import Any

from packing import PackingError
from packing._cli.reading.columns import choose_columns, names_lengths, names_token_ids
from packing._cli.reading.model import Columns, Flags, Where, is_comment
from packing._cli.reading.records import collect, is_tokens

_SAMPLE = 20  # records, from which the columns are chosen
_OPENING = re.compile(r"""\s*(\{\s*(["'}]|$)|\[\s*([-\d"'\[\]{.]|null|true|false|NaN|Inf|$))""")


def looks_like_json(line: str) -> bool:
    return _OPENING.match(line) is not None


def read_json(text: Iterator[str], flags: Flags) -> Columns:
    records, locate = read_records(text, flags)
    head = list(islice(records, _SAMPLE))
    chosen: dict[str, str] = {}
    if head and head[0][1] and isinstance(head[0][1], dict):
        chosen = _choose([record for _, record in head], flags)
    elif head:
        flags.require_no_columns()

    def cells(place: int, record: Any) -> tuple[int, list[Any]]:
        found = [_field(record, name) for name in chosen.values()] or [record]
        is_unmasked = chosen and "mask 0" not in chosen and flags.lists != "lengths"
        mask = is_unmasked and isinstance(found[0], list) and record.get("attention_mask")
        if isinstance(mask, list) and 0 in mask:
            raise PackingError(
                f"{locate(place)}: has an attention_mask, unlike the first rows; give every row one"
            )
        return place, found

    rows = starmap(cells, chain(head, records))
    return collect(
        rows if flags.lists == "lengths" else _ungrouped(rows, chosen), chosen, locate, flags
    )


def _ungrouped(
    rows: Iterator[tuple[int, list[Any]]], names: dict[str, str]
) -> Iterator[tuple[int, list[Any]]]:
    """A line may hold a group of token lists, each of which is a sample."""
    for place, cells in rows:
        groups = (cell for cell in cells if isinstance(cell, list) and len(cell) > 1)
        group = next((each for each in groups if all(isinstance(x, list) for x in each)), None)
        if group is None:
            yield place, cells
            continue
        for at in range(len(group)):
            yield (
                place,
                [
                    x[at] if _is_by_sample(role, x, group) else x
                    for role, x in zip(names or ["length"], cells, strict=True)
                ],
            )


def _is_by_sample(role: str, cell: Any, group: list[Any]) -> bool:
    """A flat list of tokens, such as a prompt, belongs to every sample of the group."""
    if not isinstance(cell, list) or len(cell) != len(group):
        return False
    return isinstance(cell[0], list) or not role.startswith(("length", "mask", "padding"))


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
        return [root] if is_jsonl and is_tokens(root) else root
    if list(root) == [str(row) for row in range(len(root))] and is_tokens(list(root.values())):
        return list(root.values())  # a pandas Series
    # A column is a list, or an object with row numbers for keys, as pandas writes by default.
    columns = {
        name: dict(enumerate(column)) if isinstance(column, list) else column
        for name, column in root.items()
        if isinstance(column, list) or (isinstance(column, dict) and "".join(column).isdecimal())
    }
    is_by_row = not (columns or is_jsonl or flags.column) and {*map(type, root.values())} == {dict}
    if is_by_row or {"index", "data"} <= set(columns):
        raise flags.error("holds no list of items; from pandas, save it with orient='records'")
    flat = [name for name in columns if root[name] and is_tokens(root[name])]
    is_record = (is_jsonl and not any(map(names_lengths, columns))) or (
        flags.lists and flat == list(columns)
    )
    if not columns or is_record or any(map(names_token_ids, flat)):
        return [root]
    (first, rows), *others = columns.items()
    if not others and isinstance(rows.get(0), dict) and first not in (flags.column or ""):
        return list(rows.values())  # {"data": [records]}
    if flags.column in columns and not flags.others:
        rows = columns[flags.column]
    elif any(column.keys() != rows.keys() for _, column in others):
        raise flags.error("its lists differ in size; give each every item, or pass --column alone")
    elif "tokens" in flat and flags.column is None:
        raise flags.error("pass --lists count if 'tokens' is one sample, or else --column tokens")
    return [{name: column.get(row) for name, column in columns.items()} for row in rows]


def _flat(record: Any) -> dict[str, Any]:
    """The record's fields, and after them the nested ones under names such as `usage.total`."""
    fields = list(record.items()) if isinstance(record, dict) else []
    for name, value in fields:
        if isinstance(value, dict):
            fields.extend((f"{name}.{key}", inner) for key, inner in value.items())
    return dict(fields)


def _field(record: Any, name: str) -> Any:
    return record[name] if isinstance(record, dict) and name in record else _flat(record).get(name)


def _choose(sample: list[Any], flags: Flags) -> dict[str, str]:
    """Each role's field."""
    flat = list(map(_flat, sample))
    names = list(dict.fromkeys(chain(*(each for each in sample if isinstance(each, dict)), *flat)))
    numeric = [any(type(each.get(name)) in (int, float) for each in flat) for name in names]
    return {role: names[at] for role, at in choose_columns(names, numeric, flags).items()}
