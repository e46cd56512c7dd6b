"""Checks the columns that a reader found, by the same rules for every format."""

import re
import unicodedata
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np

from packing import MAX_ITEMS, PackingError, PrefixTree
from packing._cli.reading.columns import names_token_ids
from packing._cli.reading.model import LABEL_ROLES, Columns, Flags, LengthsFile, Where, shown
from packing._cli.reading.numbers import as_text, whole_numbers
from packing._core.errors import with_context
from packing._core.types import Int64s

_NO_LABEL = {"", "#N/A", "<NA>", "NaN", "nan", "null", "[...]"}
_PARENT = "a parent is a row, counted from 0 in the file, or within its 'step' if it has one"
_WHOLE_WITH_POINT = re.compile(r"-?\d+\.0*")


def validated(found: Columns, flags: Flags) -> LengthsFile:
    notes = [_how(found, flags), *found.notes]
    skipped_steps = found.cells.get("step", [])[: flags.skip]
    columns = {role: cells[flags.skip :] for role, cells in found.cells.items()}
    listed, rows = found.listed, None

    def where(item: int) -> str:
        return found.where(flags.skip + int(item if rows is None else rows[item]))

    if flags.lists == "lengths" and listed:
        columns, rows = _spread(columns, listed, where)
        listed = ()

    def numbers(role: str, noun: str) -> Int64s:
        cells = columns.get(role, [])
        if role in listed and flags.keeps_lists(role):
            cells = [None if cell is None else len(cell) for cell in cells]
        return whole_numbers(cells, noun, where, flags.comma)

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
        tokens = [each[0] if len(each) == 1 else np.concatenate(each) for each in parts]
        tree = _tree(where, PrefixTree, tokens)
    return LengthsFile(
        lengths=lengths,
        where=where,
        notes=notes,
        counts=counts,
        labels=labels.get("label"),
        classes=labels.get("class"),
        amounts={name: numbers(f"limit {name}", f"{shown(name)} amount") for name in flags.limits},
        tree=tree,
        is_bare=not found.names and not listed,
    )


def _how(found: Columns, flags: Flags) -> str:
    """The note that says where the lengths came from."""
    columns, names, listed = found.cells, found.names, found.listed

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


def _spread(columns: dict[str, Any], listed: Any, where: Where) -> tuple[dict[str, Any], Int64s]:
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
    roots = np.array([as_text(cell) == "-1" for cell in cells], bool)
    others = [0 if root else cell for root, cell in zip(roots, cells, strict=True)]
    parents = whole_numbers(others, "parent", where, flags.comma)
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


def _labels(cells: Any, where: Where, flag: str) -> list[str]:
    """As text, in which 1 and 1.0 are one label."""
    labels = [unicodedata.normalize("NFC", as_text(cell)) for cell in cells]
    for row, label in enumerate(labels):
        if label in _NO_LABEL:
            raise PackingError(f"{where(row)}: the label for {flag} is missing; fill it in")
        if _WHOLE_WITH_POINT.fullmatch(label):
            labels[row] = label.partition(".")[0]
    return labels
