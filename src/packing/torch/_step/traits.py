"""`LossTraits`: what an adapter knows of its loss, which decides how rows may be regrouped."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LossTraits:
    """What an adapter knows of a loss. A wrong `is_additive` or `idle` only costs time.

    Attributes:
        is_trusted: it is a library's own code, which changes nothing in the model.
        is_additive: a row's or a pair's gradient needs no other row's outputs.
        in_pairs: it reads each row of a micro-batch's first half with that of the second.
        together: by micro-batch and row, a label. It reads the rows with one label together.
        idle: by micro-batch and row, whether it is expected to have no gradient.
    """

    is_trusted: bool = True
    is_additive: bool = True
    in_pairs: bool = False
    together: Sequence[Sequence[int]] = ()
    idle: Sequence[Sequence[bool]] = ()

    def idle_rows(self, call: int, rows: int) -> Sequence[bool]:
        """Nothing is known of a call whose rows hold several samples each."""
        is_known = self.idle and len(self.idle[call]) == rows
        return self.idle[call] if is_known else [False] * rows

    def labels(self, call: int, rows: int) -> Sequence[int]:
        """By row. The loss reads the rows with one label together."""
        if self.together:
            return self.together[call]
        return [row % max(rows // 2, 1) for row in range(rows)] if self.in_pairs else range(rows)
