"""`PackedMask`: what a packed row's layers get in place of an attention mask.

A real mask would take the square of the row's length. This one holds four numbers for each token,
from which every kernel works out its own calls.
"""

import numpy as np
import torch

from packing._core.types import Int64s
from packing.torch._model.attention.pattern import Pattern
from packing.torch._model.attention.rules import Seen
from packing.torch._model.core.families import family_named
from packing.torch._model.core.mixer_layout import MixerLayout
from packing.torch._model.core.packed_row import PackedRow
from packing.torch._model.core.types import Arguments, Config


def is_flash(implementation: str | None) -> bool:
    return "flash" in (implementation or "")


class PackedMask:
    """Stands in for a layer's mask, and so reaches it again when a checkpoint is recomputed.

    It is no dataclass, because FSDP copies those in every layer.

    Attributes:
        pattern: which keys each token sees.
        fields, has_long_prefixes: the pattern's, in forms that a compiled graph can take.
        window: how many tokens back and ahead each token sees, where -1 is all the way. None if
            that differs from token to token.
        unattended: `[tokens]`, true at padding that attends to nothing. None if there is none.
        columns: `[tokens]`, their columns in the padded batch, for a family that reads those.
        layout, request: if attention runs by paths, those and the arguments for their mask.
        implementation: the attention that the model is set to.
    """

    __slots__ = (
        "columns",
        "fields",
        "has_long_prefixes",
        "implementation",
        "layout",
        "pattern",
        "request",
        "unattended",
        "window",
    )

    def __init__(self, row: PackedRow, config: Config, implementation: str, seen: Seen) -> None:
        self.implementation = implementation
        self.unattended = row.unattended
        self.layout: MixerLayout | None = None
        self.request: Arguments = {}
        by_column = family_named(config.model_type).query_scales is not None
        self.columns = torch.from_numpy(row.columns()).to(row.indices.device) if by_column else None
        if isinstance(seen, tuple):
            back, ahead = seen
            # A window spans the holes in a mask, but FlashAttention drops them first.
            seen = row.visible(back, ahead, max(seen) > 0 and not is_flash(implementation))
        else:
            spans = seen[:, row.distinct]
            count = len(row.distinct)
            seen = np.zeros((2, len(row)), np.int64)
            seen[:, :count] = spans - row.distinct + row.depths[:count]
            back = int((row.depths - seen[0]).max()) if seen[0].any() else -1
            ahead = 0
        in_tokens = row.visible(back, ahead, by_column=False)
        self.window = (back, ahead) if np.array_equal(seen, in_tokens) else None
        self._hold(np.stack([row.ends, row.depths, *seen]))

    @classmethod
    def causal(cls, ends: Int64s, depths: Int64s, window: int | None) -> "PackedMask":
        """For a row that is no transformers model's. Each token sees `window` tokens, or all."""
        mask = cls.__new__(cls)
        mask.implementation = "sdpa"
        mask.unattended = mask.columns = mask.layout = None
        mask.request = {}
        back = -1 if window is None or window > depths.max(initial=0) else window - 1
        mask.window = back, 0
        first = np.zeros_like(depths) if back < 0 else np.maximum(depths - back, 0)
        mask._hold(np.stack([ends, depths, first, depths]))
        return mask

    def _hold(self, fields: Int64s) -> None:
        self.fields = torch.from_numpy(fields)
        self.pattern = Pattern.of(self.fields)
        self.has_long_prefixes = self.pattern.has_long_prefixes
