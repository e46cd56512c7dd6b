"""`PrefixTree`."""

from typing import Any

import numpy as np

from packing._core.errors import PackingError, bad_item
from packing._core.inputs import (
    as_int64,
    as_sequence,
    check_format,
    read_counts,
    read_indices,
    read_lengths,
    refuse_repeats,
)
from packing._core.prefixes import Prefixes, Sequences
from packing._core.types import Int64s, Numbers
from packing._kernels.trie import find_owners, find_parents, walk
from packing._trees.row import TreeLayout
from packing._trees.tokens import Marks, Tokens, read_tokens

_FORMAT = 1
_SEQUENCES_A_CALL = 2**12  # between these, Ctrl-C gets through
_MOST_IN_A_ROW = 2**31 - 1


class PrefixTree(Sequences):
    """Samples, and the prefixes that they share. Planners take one in place of `lengths`.

    It keeps three numbers per sample, and no tokens. O(shared tokens + N log N).

    Args:
        sequences: token ids, one sequence a sample: lists, arrays, tensors or Arrow lists.
        marks: keeps apart equal ids that stand for different things. For each sample, None or a
            mapping from a position to a key, such as `{first_image_token: image_hash}`.

    >>> tree = PrefixTree([[1, 2, 3], [1, 2, 4, 5], [9]])
    >>> tree.lengths.tolist(), tree.tokens(), tree.tokens([1, 2])
    ([3, 4, 1], 6, 5)
    """

    def __init__(self, sequences: Any, *, marks: Marks | None = None) -> None:
        self._grow(read_tokens(sequences, marks))

    @classmethod
    def from_parents(cls, lengths: Numbers, parents: Numbers, shared: Numbers) -> "PrefixTree":
        """The first `shared[i]` tokens of sample `i` are those of `parents[i]`; -1 is no parent.

        >>> PrefixTree.from_parents([3, 4, 1], [-1, 0, -1], [0, 2, 0]).tokens()
        6
        """
        lengths = read_lengths(lengths)
        parents = as_int64(as_sequence(parents, "parents", len(lengths)), "parents").copy()
        shared = read_counts(shared, len(lengths), "shared")
        for index in np.flatnonzero((parents < -1) | (parents >= len(lengths)))[:1].tolist():
            advice = f"give a sample from 0 to {len(lengths) - 1}, or -1 for none"
            raise bad_item(index, "parents", f"is {parents[index]}, which does not exist", advice)
        most = np.minimum(lengths, np.append(lengths, 0)[parents])
        for index in np.flatnonzero(shared > most)[:1].tolist():
            whose = "its own" if shared[index] > lengths[index] else "its parent's"
            fault = f"past {whose} length" if parents[index] >= 0 else "but it has no parent"
            reason = f"is {shared[index]}, {fault}"
            raise bad_item(index, "shared", reason, f"give at most {most[index]}")
        if (index := find_owners(parents, shared)) >= 0:
            raise bad_item(index, "parents", "leads back to that item", "give -1 for a root")
        tree = cls.__new__(cls)
        tree._arrange(lengths, parents, shared)
        return tree

    def _take(self, chosen: Any) -> "PrefixTree":
        tree = PrefixTree.__new__(PrefixTree)
        tree._hold(self.lengths[chosen], self._prefixes.take(chosen))
        return tree

    def _grow(self, tokens: Tokens) -> None:
        count = len(tokens.lengths)
        table = np.full(2 << count.bit_length(), -1, np.int64)
        parents, shared = np.empty((2, count), np.int64)
        for first in range(0, count, _SEQUENCES_A_CALL):
            known = tokens.lengths[: first + _SEQUENCES_A_CALL]
            find_parents(tokens.addresses, known, tokens.width, first, table, parents, shared)
        self._arrange(tokens.lengths, parents, shared)

    def _arrange(self, lengths: Int64s, parents: Int64s, shared: Int64s) -> None:
        # The branch that leaves last comes first, so each shares `shared` with the one before it.
        children = np.lexsort((-shared, parents))
        firsts = np.searchsorted(parents[children], np.arange(-1, len(lengths) + 1))
        order, places = np.empty((2, len(lengths)), np.int64)
        walk(children, firsts, places, order)
        places[order] = np.arange(len(order))
        self._hold(lengths, Prefixes(places.copy(), shared[order]))

    def _hold(self, lengths: Int64s, prefixes: Prefixes) -> None:
        for values in (lengths, *prefixes):
            values.setflags(write=False)
        self.lengths, self._prefixes = lengths, prefixes

    def __len__(self) -> int:
        return len(self.lengths)

    def __repr__(self) -> str:
        return f"PrefixTree({len(self)} samples, {self.tokens()} of {self.lengths.sum()} tokens)"

    def tokens(self, indices: Numbers | None = None) -> int:
        """The distinct tokens among these samples, or among all."""
        if indices is None:
            return int(self.lengths.sum() - self._prefixes.common.sum())
        chosen = np.unique(read_indices(indices, len(self), "indices", repeats=True))
        return int(self.lengths[chosen].sum() - self._prefixes.take(chosen).common.sum())

    def layout(self, indices: Numbers) -> TreeLayout:
        """One row of these samples' distinct tokens, for attention kernels.

        >>> row = PrefixTree([[1, 2, 3], [1, 2, 4]]).layout([0, 1])
        >>> row.position_ids.tolist(), [path.tolist() for path in row.paths]
        ([0, 1, 2, 2], [[0, 1, 2], [0, 1, 3]])
        """
        chosen = read_indices(indices, len(self), "indices")
        refuse_repeats(np.sort(chosen), "indices")
        if (total := int(self.lengths[chosen].sum())) > _MOST_IN_A_ROW:
            raise PackingError(
                f"the samples hold {total:,} tokens, past the int32 limit of {_MOST_IN_A_ROW:,} "
                "that attention kernels have; lay out fewer at a time"
            )
        own = self._prefixes.take(chosen)
        order = own.places.argsort()
        return TreeLayout(chosen, order, self.lengths[chosen][order], own.common)

    def __getstate__(self) -> dict[str, Any]:
        return {"format": _FORMAT, "lengths": self.lengths, **self._prefixes._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state, _FORMAT, "this pickled PrefixTree")
        self._hold(state["lengths"], Prefixes(state["places"], state["common"]))
