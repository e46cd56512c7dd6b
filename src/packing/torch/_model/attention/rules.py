"""Reads the rule of a transformers mask: a function that tells whether a query sees a key.

We never build the mask. We ask the rule about a few pairs of tokens, to learn whether it is a plain
window, or else which span each token sees. Any other rule is refused.
"""

import inspect
from collections.abc import Callable

import numpy as np
import torch

from packing import PackingError
from packing._core.types import Int64s
from packing.torch._batch.samples import Samples

Rule = Callable[..., torch.Tensor]
Seen = tuple[int, int] | Int64s  # what tokens see: a window, or the spans of `read_spans`
UNKNOWN_PATTERN = "its attention has a pattern that we do not reproduce"


def read_window(rule: Rule, local_size: int | None) -> tuple[int, int] | None:
    """How far back and ahead the rule lets every token see. None if it is no such rule."""
    if local_size == 0:  # Qwen2-MoE makes such a mask when it has no sliding layers
        return 0, 0
    if _tensors_of(rule):
        return None
    edge = local_size or 2**20
    places = torch.tensor(
        [0, 1, 2, *(n * edge + step for n in (1, 2) for step in (-1, 0, 1, 2))], device="cpu"
    )
    gaps = places[:, None] - places
    seen = rule(places[0], places[0], places[:, None], places)
    for is_causal in (True, False):
        back = -1 if local_size is None else local_size - is_causal
        near = gaps.abs() <= (4 * edge if back < 0 else back)
        if (seen == (near & (gaps >= 0) if is_causal else near)).all():
            return back, 0 if is_causal else back
    raise PackingError(UNKNOWN_PATTERN)


def read_spans(rule: Rule, samples: Samples, *, of_batch: bool) -> Int64s:
    """`[2, tokens]`: the first and the last of the samples' tokens that each sees.

    A rule `of_batch` was made for the padded batch. Any other was made for one row with no padding,
    and may know nothing of its tokens. Llama 4's chunks are such a rule.
    """
    tensors = _tensors_of(rule)
    if not of_batch and any(tensor.numel() > 1 for tensor in tensors):
        raise PackingError(UNKNOWN_PATTERN)
    lows = samples.offsets[:-1].repeat(samples.lengths)  # by token: the first of its sample
    highs = (samples.offsets[1:] - 1).repeat(samples.lengths)  # and the last
    places = np.divmod(samples.indices, samples.shape[1])
    if not of_batch:
        places = np.zeros_like(lows), samples.indices - samples.indices[lows]
    device = tensors[0].device if tensors else "cpu"
    rows, columns, low, high = (
        torch.from_numpy(array).to(device) for array in (*places, lows, highs)
    )

    def sees(keys: torch.Tensor) -> torch.Tensor:
        return rule(rows, rows.new_zeros(()), columns, columns[keys])

    own = torch.arange(len(lows), device=device)
    spans = []
    for limit in (low, high):  # a binary search between a key that is seen and one that is not
        near = own
        far = limit + (1 if limit is high else -1)
        for _ in range(int(samples.lengths.max()).bit_length()):
            middle = near + (far - near).div(2, rounding_mode="trunc")
            is_seen = sees(middle)
            near = middle.where(is_seen, near)
            far = far.where(is_seen, middle)
        spans.append(near)
    # The search takes the span to have no holes, so some scattered keys put that to the test.
    scattered = [low + own * prime % (high + 1 - low) for prime in (7919, 104729)]
    for keys in (own, low, high, *scattered):
        if not torch.equal(sees(keys), (spans[0] <= keys) & (keys <= spans[1])):
            raise PackingError(UNKNOWN_PATTERN)
    found: Int64s = torch.stack(spans).cpu().numpy()
    return found


def _tensors_of(value: object) -> list[torch.Tensor]:
    if inspect.isfunction(value):
        value = [cell.cell_contents for cell in value.__closure__ or ()]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_of(item)]
    return [value] if isinstance(value, torch.Tensor) else []
