"""Builds the prefix tree that a file describes."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from packing import PackingError, PrefixTree
from packing._cli.reading.model import Flags, Where
from packing._cli.reading.numbers import as_text, whole_numbers
from packing._core.errors import with_context
from packing._core.types import Int64s

PARENT = "a parent is a row, counted from 0 in the file, or within its step if it has one"


def parent_rows(cells: Any, scopes: Sequence[Hashable], where: Where, flags: Flags) -> Int64s:
    """The rows that the cells name, counted among those that `--skip` leaves.

    A cell counts the rows that have its own scope. `scopes` includes the skipped rows.
    """
    skip = flags.skip or 0
    roots = np.array([as_text(cell) == "-1" for cell in cells], bool)
    others = [0 if root else cell for root, cell in zip(roots, cells, strict=True)]
    parents = whole_numbers(others, "parent", where, flags.comma)
    rows_of: dict[Hashable, list[int]] = {}
    for row, scope in enumerate(scopes):
        rows_of.setdefault(scope, []).append(row)
    for row, scope in enumerate(scopes[skip:]):
        if parents[row] >= len(rows_of[scope]):
            raise PackingError(f"{where(row)}: its step has no row {parents[row]}; {PARENT}")
        parents[row] = rows_of[scope][parents[row]]
    parents = np.where(roots, 0, parents - skip)
    for row in np.flatnonzero(parents < 0)[:1].tolist():
        raise PackingError(f"{where(row)}: --skip leaves out its parent; skip whole trees")
    parents[roots] = -1
    return parents


def tree_of_groups(
    lengths: Int64s, prompts: Int64s, groups: Sequence[Hashable], where: Where
) -> PrefixTree:
    """The rows of a group share their first `prompts` tokens."""
    first_of: dict[Hashable, int] = {}
    firsts = np.array([first_of.setdefault(each, row) for row, each in enumerate(groups)], np.int64)
    for row in np.flatnonzero(prompts != prompts[firsts])[:1].tolist():
        raise PackingError(
            f"{where(row)}: its prompt has {prompts[row]} tokens, and {prompts[firsts[row]]} "
            "earlier in its group; name the prompt's --column first, and pass --step-column if "
            "each step numbers its groups anew"
        )
    is_first = firsts == np.arange(len(firsts))
    return PrefixTree.from_parents(lengths, np.where(is_first, -1, firsts), prompts * ~is_first)


def located_tree(where: Where, make: Callable[..., PrefixTree], *columns: Any) -> PrefixTree:
    try:
        return make(*columns)
    except PackingError as error:
        advice = (
            f"{error._advice} ({PARENT})"
            if error.field in ("parents", "shared")
            else "save token ids"
        )
        place = f"{where(error.index or 0)}: "
        raise with_context(error, place=place, advice=advice) from None
