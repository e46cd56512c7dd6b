"""`PackedMask`, and how it is made from the rule of a transformers mask."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from packing import PackingError
from packing.torch._model.row import PackedRow


def is_flash(implementation: str | None) -> bool:
    return "flash" in (implementation or "")


class PackedMask:
    """Stands in for a layer's mask, and so reaches it again when a checkpoint is recomputed.

    It is no dataclass, because FSDP copies those in every layer.

    Attributes:
        pattern: `[4, tokens]` on the CPU, the fields of a `Pattern`.
        window: how many tokens back and ahead each token sees, where -1 is all the way. None if
            that differs from token to token.
        blind: `[tokens]`, true at padding that attends to nothing. None if there is none.
        implementation: the attention that the model is set to.
    """

    __slots__ = ("blind", "implementation", "is_shared", "pattern", "window")

    def __init__(self, row: PackedRow, implementation: str, back: int, ahead: int) -> None:
        self.implementation, self.is_shared, self.blind = implementation, row.is_shared, row.blind
        in_tokens = row.visible(back, ahead, by_column=False)
        # A window spans the holes in a mask, but FlashAttention drops them first.
        seen = in_tokens
        if max(back, ahead) > 0 and not is_flash(implementation):
            seen = row.visible(back, ahead, by_column=True)
        self.window = (back, ahead) if np.array_equal(seen, in_tokens) else None
        self.pattern = torch.from_numpy(np.stack([row.ends, row.depths, *seen]))


def read_window(mask_function: Callable[..., Any], local_size: int | None) -> tuple[int, int]:
    """How far back and ahead a mask function lets a token see. Any other rule is refused."""
    if local_size == 0:  # Qwen2-MoE makes such a mask when it has no sliding layers
        return 0, 0
    if not _holds_tensors(mask_function):
        edge = local_size or 2**20
        places = torch.tensor(
            [0, 1, 2, *(n * edge + step for n in (1, 2) for step in (-1, 0, 1, 2))], device="cpu"
        )
        gaps = places[:, None] - places
        seen = mask_function(places[0], places[0], places[:, None], places)
        for is_causal in (True, False):
            back = -1 if local_size is None else local_size - is_causal
            near = gaps.abs() <= (4 * edge if back < 0 else back)
            if (seen == (near & (gaps >= 0) if is_causal else near)).all():
                return back, 0 if is_causal else back
    raise PackingError("its attention has chunks or blocks, which we do not reproduce")


def _holds_tensors(value: Any) -> bool:
    if inspect.isfunction(value):
        value = [cell.cell_contents for cell in value.__closure__ or ()]
    if isinstance(value, list | tuple):
        return any(map(_holds_tensors, value))
    return isinstance(value, torch.Tensor)
