"""Checks the columns that a reader found, by the same rules for every format."""

import json
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from packing import MAX_ITEMS, MAX_LENGTH, PackingError, PrefixTree
from packing._cli.reading.columns import names_token_ids
from packing._cli.reading.model import Flags, LengthsFile, shown
from packing._cli.reading.numbers import POINT_THOUSANDS, SPACE_THOUSANDS, parse_whole
from packing._core.errors import with_context
from packing._core.types import Int64s

Where = Callable[[int], str]
LABEL_ROLES = ("label", "class", "step")
_NO_LABEL = {"", "#N/A", "<NA>", "NaN", "nan", "null"}
_PARENT = "a parent is a row, counted from 0 in the file, or within its 'step' if it has one"
_WHOLE_WITH_POINT = re.compile(r"-?\d+\.0*")


def validated(
    columns: Mapping[str, Any],
    where: Where,
    flags: Flags,
    names: Mapping[str, str] | None = None,
    listed: Collection[str] = (),
) -> LengthsFile:
    """`columns` has a list or an array of cells for each role, and `names` their columns' names.

    The `listed` roles had a list a row. They hold its size, unless `flags` keep lists.
    """
    notes = [_how(columns, names or {}, listed, flags)]
    skipped_steps = columns.get("step", [])[: flags.skip]
    if flags.skip:
        columns = {role: cells[flags.skip :] for role, cells in columns.items()}
        where = _through(where, range(flags.skip, MAX_ITEMS))
    if flags.lists == "lengths" and listed:
        columns, rows = _spread(columns, listed, where)
        where, listed = _through(where, rows), ()

    def numbers(role: str, noun: str) -> Int64s:
        cells = columns.get(role, [])
        if role in listed and flags.keeps_lists(role):
            cells = [None if cell is None else len(cell) for cell in cells]
        return _whole_numbers(cells, noun, where, flags, notes)

    summed = [role for role in columns if role.startswith("length")]
    lengths = np.sum([numbers(role, "length") for role in summed], axis=0)
    counts = numbers("count", "count") if "count" in columns else None
    if max(len(lengths), 0 if counts is None else counts.sum(dtype=float)) > MAX_ITEMS:
        raise flags.error(f"holds more than {MAX_ITEMS:,} items; split the file")
    labels = {
        role: _labels(columns.get(role, []), where, flag)
        for role, (flag, _) in flags.others.items()
        if role in LABEL_ROLES
    }
    if "class" in labels:
        kinds = list(dict.fromkeys(labels["class"]))
        more = f" and {len(kinds) - 8:,} more" * (len(kinds) > 8)
        notes.append(f"The classes are {', '.join(map(shown, kinds[:8]))}{more}.")
    tree = None
    if flags.share_prefixes and "parent" in columns:
        steps = [*skipped_steps, *columns.get("step", [])]
        parents = _parents(columns["parent"], steps, where, flags, notes)
        tree = _tree(where, PrefixTree.from_parents, lengths, parents, numbers("shared", "count"))
    elif flags.share_prefixes:
        if len(lengths) and not set(summed) <= set(listed):
            raise flags.error(
                "--share-prefixes needs lists of token ids, or the columns parent and shared"
            )
        parts = zip(*(columns[role] for role in summed), strict=True)
        tree = _tree(
            where,
            PrefixTree,
            [each[0] if len(each) == 1 else np.concatenate(each) for each in parts],
        )
    return LengthsFile(
        lengths=lengths,
        where=where,
        notes=notes,
        counts=counts,
        labels=labels.get("label"),
        classes=labels.get("class"),
        amounts={name: numbers(f"limit {name}", f"{shown(name)} amount") for name in flags.limits},
        tree=tree,
        is_bare=not names and not listed,
    )


def _how(
    columns: Collection[str], names: Mapping[str, str], listed: Collection[str], flags: Flags
) -> str:
    def source(role: str) -> str:
        if role not in listed:
            return f"column {shown(names[role])}" if role in names else "the file's numbers"
        lists = f"the lists in {shown(names[role])}" if role in names else "the file's lists"
        return f"the numbers in {lists}" if flags.lists == "lengths" else f"the sizes of {lists}"

    text = "Lengths are " + " plus ".join(source(r) for r in columns if r.startswith("length"))
    if "count" in columns:
        text += f", each as often as {source('count')} says"
    if "length" in listed and flags.lists == "count":
        if names_token_ids(names.get("length", "")):
            text += ", with any padding"
        else:
            text += " (the lists were counted; if they hold lengths, pass --lists lengths)"
    return f"{text}."


def _through(where: Where, rows: Sequence[int] | Int64s) -> Where:
    return lambda item: where(int(rows[item]))


def _spread(
    columns: Mapping[str, Any], listed: Collection[str], where: Where
) -> tuple[dict[str, Any], Int64s]:
    """An item for each number in a row's lists. The row's other cells go to each."""
    lists = {role: [[None] if cell is None else cell for cell in columns[role]] for role in listed}
    sizes = np.array([list(map(len, cells)) for cells in lists.values()], np.int64)
    for row in np.flatnonzero((sizes != sizes[0]).any(axis=0))[:1].tolist():
        raise PackingError(f"{where(row)}: the lists differ in size; give each one entry an item")
    rows = np.arange(sizes.shape[1]).repeat(sizes[0])
    spread = {
        role: list(chain.from_iterable(lists[role]))
        if role in lists
        else [cells[row] for row in rows]
        for role, cells in columns.items()
    }
    return spread, rows


def _parents(cells: Any, steps: list[Any], where: Where, flags: Flags, notes: list[str]) -> Int64s:
    """The rows that the cells name, counted among those that `--skip` leaves."""
    roots = np.array([as_text(cell).strip() == "-1" for cell in cells], bool)
    others = [0 if root else cell for root, cell in zip(roots, cells, strict=True)]
    parents = _whole_numbers(others, "parent", where, flags, notes)
    rows_of: dict[str, list[int]] = {}
    for row, step in enumerate(map(as_text, steps)):
        rows_of.setdefault(step, []).append(row)
    for row, step in enumerate(map(as_text, steps[flags.skip :])):
        if parents[row] >= len(rows_of[step]):
            raise PackingError(f"{where(row)}: its step has no row {parents[row]}; {_PARENT}")
        parents[row] = rows_of[step][parents[row]]
    parents = np.where(roots, 0, parents - flags.skip)
    for row in np.flatnonzero(parents < 0)[:1].tolist():
        raise PackingError(f"{where(row)}: --skip leaves out its parent; skip whole trees")
    notes.append(f"Prefixes are from the columns 'parent' and 'shared'; {_PARENT}.")
    parents[roots] = -1
    return parents


def _tree(where: Where, make: Callable[..., PrefixTree], *columns: Any) -> PrefixTree:
    try:
        return make(*columns)
    except PackingError as error:
        hint = f" ({_PARENT})" * (error.field in ("parents", "shared"))
        place = f"{where(error.index or 0)}: "
        raise with_context(error, place=place, advice=error._advice + hint) from None


def as_text(cell: Any) -> str:
    if isinstance(cell, np.generic):
        cell = cell.item()
    if type(cell) is int or type(cell) is str:
        return str(cell)
    if type(cell) is float and cell.is_integer():
        return str(int(cell))
    try:
        return (
            json.dumps(cell) if cell is None or isinstance(cell, bool | list | dict) else str(cell)
        )
    except (RecursionError, TypeError):
        return "[...]"


def _whole_numbers(cells: Any, noun: str, where: Where, flags: Flags, notes: list[str]) -> Int64s:
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "iuf":
        with np.errstate(invalid="ignore", over="ignore"):
            numbers = cells.astype(np.int64)
            if np.all((numbers == cells) & (numbers >= 0) & (numbers <= MAX_LENGTH)):
                return numbers
    numbers = np.empty(len(cells), np.int64)
    pointed, spaced, has_bare_number = [], [], False
    for row, text in enumerate(map(as_text, cells)):
        try:
            numbers[row] = parse_whole(text, flags.comma, noun)
        except PackingError as error:
            raise PackingError(f"{where(row)}: {error}") from None
        if not text.isdecimal() and SPACE_THOUSANDS.fullmatch(text.strip()):
            spaced.append(row)
        if "." not in text:
            has_bare_number = True
        elif flags.comma is None and POINT_THOUSANDS.fullmatch(text.strip()):
            pointed.append(row)
    # Among 512.000 and 7.000 the point is decimal, but beside 512 it may mark thousands.
    if pointed and has_bare_number:
        raise PackingError(
            f"{where(pointed[0])}: {shown(cells[pointed[0]])} is ambiguous; pass "
            "--comma decimal if the point marks thousands, or else --comma thousands"
        )
    for row in spaced[:1]:
        alike = f", and {len(spaced) - 1:,} more like it" * (len(spaced) > 1)
        notes.append(
            f"{where(row)}: {shown(cells[row])} was read as one number, {numbers[row]}{alike}."
        )
    return numbers


def _labels(cells: Any, where: Where, flag: str) -> list[str]:
    """As text, in which 1 and 1.0 are one label."""
    labels = [unicodedata.normalize("NFC", as_text(cell).strip()) for cell in cells]
    for row, label in enumerate(labels):
        if label in _NO_LABEL:
            raise PackingError(f"{where(row)}: the label for {flag} is missing; fill it in")
        if _WHOLE_WITH_POINT.fullmatch(label):
            labels[row] = label.partition(".")[0]
    return labels
