"""Pickled plans name the modules of the release that wrote them. Those that moved still resolve."""

import sys
from types import ModuleType

from packing._core.lazy import imported

_MOVES = {
    "_balance.results": "_plans.balanced",
    "_patterns": "_plans.patterns",
    "_result": "_plans.packed",
}


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # tools that walk sys.modules must not set off imports
            raise AttributeError(name)
        return getattr(imported(f"packing.{_MOVES[self.__name__.partition('.')[2]]}"), name)


sys.modules.update((f"packing.{old}", _Moved(f"packing.{old}")) for old in _MOVES)
