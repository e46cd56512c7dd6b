"""`lower_bound`."""

from packing._core.inputs import whole_number
from packing._core.options import Limits, read_lengths_or_tree, read_options
from packing._core.pieces import make_pieces
from packing._core.prefixes import Sequences
from packing._core.types import Labels, Numbers, Oversize
from packing._packers.solvers import pieces_bound


def lower_bound(
    lengths: Numbers | Sequences,
    capacity: int,
    *,
    oversize: Oversize = "error",
    align: int = 1,
    max_items: int | None = None,
    together: Labels | None = None,
    limits: Limits | None = None,
    classes: Labels | None = None,
    padded: bool = False,
) -> int:
    """A number of bins that no packing under these options can go below. O(N log N).

    It is the best of the token total, Martello and Toth's L2, Fekete and Schepers' dual feasible
    functions and the item limit, for the tokens and for each of the `limits`.

    >>> lower_bound([6, 6, 6, 6, 6], 10)    # the token total alone would say 3
    5
    """
    checked, prefixes = read_lengths_or_tree(lengths)
    capacity = whole_number(capacity, "capacity")
    options = read_options(
        len(checked),
        oversize=oversize,
        align=align,
        max_items=max_items,
        together=together,
        limits=limits,
        classes=classes,
        padded=padded,
        prefixes=prefixes,
    )
    return pieces_bound(make_pieces(checked, capacity, options))
