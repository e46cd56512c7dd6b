"""Where `position_ids` say that a new sample begins."""

from typing import Any

import numpy as np

from packing._core.types import Bools


def restarts(positions: Any) -> Bools:
    """Marks each position of `[..., T]` that is not one past the last, as transformers does.

    >>> restarts(np.array([0, 1, 2, 0, 1])).nonzero()[0].tolist()
    [3]
    """
    marks: Bools = np.diff(positions, prepend=positions[..., :1] - 1) != 1
    return marks
