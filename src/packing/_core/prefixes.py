"""Which items begin alike, in two numbers per item."""

from typing import Any, NamedTuple

import numpy as np

from packing._core.types import Int64s


class Prefixes(NamedTuple):
    """Items stand in the order of a walk through their tree.

    Two of them then share as many tokens as the least that neighbours between them do.
    """

    places: Int64s  # by item
    common: Int64s  # by place: the tokens shared with the place before

    def between(self, firsts: Int64s, seconds: Int64s) -> Int64s:
        """The tokens that each pair of places shares. Each first is before its second."""
        if 0 < len(firsts) * len(self.common) <= 2**17:  # so few that one scan each is quicker
            edges = np.stack([firsts, seconds], axis=1).ravel() + 1
            return np.minimum.reduceat(np.append(self.common, 0), edges)[::2].copy()
        shared = np.empty(len(firsts), np.int64)
        left, least, reach = np.arange(len(firsts)), self.common, 1
        while len(left):  # `least[p]` covers the places from p, for `reach` places
            now = seconds[left] - firsts[left] < 2 * reach
            pairs, left = left[now], left[~now]
            shared[pairs] = np.minimum(least[firsts[pairs] + 1], least[seconds[pairs] + 1 - reach])
            least, reach = np.minimum(least[:-reach], least[reach:]), 2 * reach
        return shared

    def overlaps(self, groups: Any) -> Int64s:
        """By item: the tokens that an item before it in the same group already has."""
        order = np.empty_like(self.places)
        order[self.places] = np.arange(len(order))
        places = np.argsort(groups[order], kind="stable")
        following = np.flatnonzero(np.diff(groups[order[places]]) == 0)
        shared = np.zeros(len(order), np.int64)
        shared[order[places[following + 1]]] = self.between(
            places[following], places[following + 1]
        )
        return shared

    def cut(self, items: Int64s, starts: Int64s | None, longest: int) -> "Prefixes":
        """Of entries with at most `longest` tokens. One that starts inside its item shares none."""
        leading = np.ones(len(items), bool) if starts is None else starts == 0
        own, places = self.take(items[leading]), np.empty_like(items)
        places[leading], places[~leading] = own.places, np.arange(len(own.places), len(items))
        return Prefixes(places, np.pad(own.common.clip(max=longest), (0, int((~leading).sum()))))

    def take(self, chosen: Any) -> "Prefixes":
        places = self.places[chosen]
        order = places.argsort()
        renumbered, common = np.empty_like(order), np.zeros_like(order)
        renumbered[order] = np.arange(len(order))
        common[1:] = self.between(places[order[:-1]], places[order[1:]])
        return Prefixes(renumbered, common)


class Sequences:
    """What the planners know of a `PrefixTree`."""

    lengths: Int64s
    _prefixes: Prefixes
