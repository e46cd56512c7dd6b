"""Checks the columns that a reader found, by the same rules for every format."""

import re
import unicodedata
from collections import Counter
from itertools import chain
from typing import Any

import numpy as np

from packing import MAX_ITEMS, PackingError, PrefixTree
from packing._cli.reading.columns import names_tokens
from packing._cli.reading.model import LABEL_FLAGS, Columns, Flags, LengthsFile, Where, shown
from packing._cli.reading.numbers import as_text, whole_numbers
from packing._cli.reading.trees import PARENT, located_tree, parent_rows, tree_of_groups
from packing._core.types import Int64s

_NO_LABEL = {"", "#N/A", "<NA>", "NaN", "nan", "null", "[...]"}
_WHOLE_WITH_POINT = re.compile(r"-?\d+\.0*")


def validated(found: Columns, flags: Flags) -> LengthsFile:
    notes = [_how(found, flags), *found.notes]
    _check_lists(found, flags)
    columns = {role: cells[flags.skip :] for role, cells in found.cells.items()}
    listed, rows = found.listed, None

    def where(item: int) -> str:
        return found.where((flags.skip or 0) + int(item if rows is None else rows[item]))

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
    masks = [role for role in listed if role.startswith("mask")]
    is_counted = set(summed) <= set(listed)
    padding, is_masked = _padding(columns, masks, lengths, is_counted, where, flags)
    if len(lengths) and not flags.lists and not (is_counted and is_masked):
        for role in (role for role in summed if role in listed):
            require_tokens(found.names.get(role), flags)
        refuse_unmarked_padding(found.runs, lengths, flags)
    if "stated" in columns:  # It may include the padding, or not.
        stated = numbers("stated", "length")
        for row in np.flatnonzero((stated != lengths) & (stated != lengths - padding))[:1]:
            tokens, other = shown(found.names["length"]), shown(found.names["stated"])
            raise PackingError(
                f"{where(row)}: {other} says {stated[row]}, but {tokens} has {lengths[row]} "
                f"tokens; pass --column {tokens} or --column {other}"
            )
    if "doubt" in columns and _could_be_counts(columns["doubt"], lengths):
        name = shown(found.names["doubt"])
        raise flags.error(
            f"{name} may say how often each length occurs; pass --count-column {name} if it does, "
            "or else --count-column none"
        )
    if padding.any():
        lengths = lengths - padding
        marks = " and ".join(shown(found.names[role]) for role in masks)
        notes.append(f"The {padding.sum():,} tokens of padding in {marks} are left out.")
    counts = numbers("count", "count") if "count" in columns else None
    if max(len(lengths), 0 if counts is None else counts.sum(dtype=float)) > MAX_ITEMS:
        raise flags.error(f"holds more than {MAX_ITEMS:,} items; split the file")
    labels = {
        role: _labels(columns[role], where, flag)
        for role, flag in LABEL_FLAGS.items()
        if role in columns
    }
    if "class" in labels:
        kinds = list(dict.fromkeys(labels["class"]))
        more = f" and {len(kinds) - 8:,} more" * (len(kinds) > 8)
        notes.append(f"The classes are {', '.join(map(shown, kinds[:8]))}{more}.")
    tree = None
    if "parent" in columns:
        if rows is not None:
            raise flags.error("'parent' counts rows, so --lists lengths cannot be used with it")
        unset = [""] * len(found.cells["parent"])
        scopes = (map(as_text, found.cells.get(role, unset)) for role in ("file", "step"))
        parents = parent_rows(columns["parent"], list(zip(*scopes, strict=True)), where, flags)
        shared = numbers("shared", "count")
        tree = located_tree(where, PrefixTree.from_parents, lengths, parents, shared)
        notes.append(f"Prefixes are from the columns 'parent' and 'shared'; {PARENT}.")
    elif flags.share_prefixes and (is_counted or not len(lengths)):
        if "group" in columns and len(lengths):
            raise flags.error("its token ids show what is shared; leave out --group-column")
        tree = located_tree(where, PrefixTree, _real_tokens(columns, summed, masks, padding))
    elif flags.share_prefixes and (flags.needs_tree or (rows is not None and len(summed) > 1)):
        groups = labels.get("group", rows)
        if groups is None or len(summed) < 2:
            raise flags.error(
                "--share-prefixes needs lists of token ids, or the columns parent and shared, or "
                "--column PROMPT --column RESPONSE --group-column GROUP"
            )
        scope = labels.get("step", columns.get("file", [""] * len(lengths)))
        keys = list(zip(scope, groups, strict=True))
        tree = tree_of_groups(lengths, numbers("length", "length"), keys, where)
        notes.append(
            f"Each group shares a prompt, of the length in {shown(found.names['length'])}."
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
        steps=labels.get("step", columns.get("file")),
    )


def _could_be_counts(cells: Any, lengths: Int64s) -> bool:
    """A histogram lists each length once, and its counts are whole and do not number the rows."""
    try:
        counts = whole_numbers(cells, "count", str, "thousands")
    except PackingError:
        return False
    is_index = len(counts) > 1 and counts[0] <= 1 and (np.diff(counts) == 1).all()
    return not is_index and counts.max(initial=0) > 1 and len(np.unique(lengths)) == len(lengths)


def _how(found: Columns, flags: Flags) -> str:
    """The note that says where the lengths came from."""
    columns, names, listed = found.cells, found.names, found.listed

    def source(role: str) -> str:
        if role not in listed:
            return f"column {shown(names[role])}" if role in names else "the file's numbers"
        lists = f"the lists in {shown(names[role])}" if role in names else "the file's lists"
        return f"the numbers in {lists}" if flags.lists == "lengths" else f"the sizes of {lists}"

    text = "Lengths are " + " plus ".join(source(r) for r in columns if r.startswith("length"))
    if "count" in names:
        text += f", each as often as {source('count')} says"
    if "step" in names:
        text += f". Steps are {source('step')}"
    return f"{text}."


def _check_lists(found: Columns, flags: Flags) -> None:
    """Refuse a `--lists` that has no list to read, and a limit on lists without it."""
    listed = [role for role in found.listed if not role.startswith(("mask", "padding"))]
    if not len(found.cells["length"]):
        return
    if flags.lists and not listed and (found.names or flags.lists == "count"):
        raise flags.error("its lengths are one number per row; leave out --lists, or pass --column")
    for role in [] if flags.lists else listed:
        if role.startswith("limit"):
            raise flags.error(
                f"{shown(found.names[role])} has a list per row; pass --lists count if the limit "
                "is on how many entries they have, or else save each row's total"
            )


def refuse_unmarked_padding(runs: Counter[Any], lengths: Int64s, flags: Flags) -> None:
    """Refuse token lists that look padded to one length, when no mask says where."""
    for token, count in runs.most_common(1):
        if len(lengths) > 1 and 2 * count >= len(lengths) and lengths.min() == lengths.max():
            raise flags.error(
                f"its lists all have {lengths[0]:,} tokens, and {count:,} of them begin or end "
                f"with a run of {shown(str(token))}. Is that padding? If so, save an "
                "attention_mask too, or tokenize without padding; if not, pass --lists count"
            )


def require_tokens(name: str | None, flags: Flags) -> None:
    """Refuse lists whose name does not say that they hold tokens."""
    if name is None or not names_tokens(name):
        raise flags.error(
            f"{'its lists' if name is None else f'the lists in {shown(name)}'} may be token ids or "
            "lengths; pass --lists count if each is one sample's tokens, or --lists lengths"
        )


def _padding(
    columns: dict[str, Any],
    masks: list[str],
    lengths: Int64s,
    is_counted: bool,
    where: Where,
    flags: Flags,
) -> tuple[Int64s, bool]:
    """How much of each length is padding, and whether the masks, joined, fit every length."""
    sizes, padding = np.zeros((2, len(lengths)), np.int64)
    for role in masks if is_counted or flags.column is None else []:
        size = len if flags.keeps_lists(role) else int
        sizes += np.array([0 if cell is None else size(cell) for cell in columns[role]], np.int64)
        padding += np.array([n or 0 for n in columns[role.replace("mask", "padding")]], np.int64)
    for row in np.flatnonzero((padding > 0) & (sizes != lengths) & is_counted)[:1].tolist():
        raise PackingError(
            f"{where(row)}: has {lengths[row]} tokens, and an attention mask of {sizes[row]} that "
            "marks padding; pass --column for each list that the mask covers, or remove the mask"
        )
    # A tokenizer's own 'length' includes the padding, and is then the mask's size.
    return np.where(sizes == lengths, padding, 0), bool(masks and (sizes == lengths).all())


def _real_tokens(
    columns: dict[str, Any], summed: list[str], masks: list[str], padding: Int64s
) -> list[Any]:
    def joined(roles: list[str], row: int) -> Any:
        lists = [columns[role][row] for role in roles if columns[role][row] is not None]
        return lists[0] if len(lists) == 1 else np.concatenate(lists)

    return [
        joined(summed, row)[joined(masks, row) != 0] if padded else joined(summed, row)
        for row, padded in enumerate(padding.tolist())
    ]


def _spread(columns: dict[str, Any], listed: Any, where: Where) -> tuple[dict[str, Any], Int64s]:
    """An item for each number in a row's lists. The row's other cells go to each."""
    lists = {role: [[None] if cell is None else cell for cell in columns[role]] for role in listed}
    sizes = np.array([list(map(len, cells)) for cells in lists.values()], np.int64)
    for row in np.flatnonzero((sizes != sizes[0]).any(axis=0))[:1].tolist():
        raise PackingError(f"{where(row)}: the lists differ in size; give each one entry per item")
    rows = np.arange(sizes.shape[1]).repeat(sizes[0])
    spread = {
        role: list(chain.from_iterable(lists[role]))
        if role in lists
        else [cells[row] for row in rows]
        for role, cells in columns.items()
    }
    return spread, rows


def _labels(cells: Any, where: Where, flag: str) -> list[str]:
    """As text, in which 1 and 1.0 are one label."""
    labels = [unicodedata.normalize("NFC", as_text(cell)) for cell in cells]
    for row, label in enumerate(labels):
        if label in _NO_LABEL:
            raise PackingError(f"{where(row)}: the label for {flag} is missing; fill it in")
        if _WHOLE_WITH_POINT.fullmatch(label):
            labels[row] = label.partition(".")[0]
    return labels
