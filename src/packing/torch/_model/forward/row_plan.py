"""Decides how one call of a decoder runs: as which packed row, or as it is.

A call runs as it is if packing would change its result or save nothing. Either way its tokens are
counted, and checked against any cap under which its batch was planned.
"""

from typing import NamedTuple

import numpy as np
import torch

from packing import PackingError
from packing._core.types import Int64s
from packing.torch._batch.caps import check_cap, has_caps
from packing.torch._batch.samples import Samples, has_equal_rows, tokens_of
from packing.torch._model.attention.deferred import MaskRequest
from packing.torch._model.attention.rules import Seen, read_spans, read_window
from packing.torch._model.checks.left_padding import reads_columns
from packing.torch._model.core.dropout import drops
from packing.torch._model.core.families import scales_by_width
from packing.torch._model.core.foreign import has_foreign_code
from packing.torch._model.core.inspection import adapts_by_row, pre_hooks, refuse_foreign_attention
from packing.torch._model.core.packed_row import PackedRow, plan_row
from packing.torch._model.core.state import Caller, ModelPacking, PackedCall, has_several_samples
from packing.torch._model.core.types import Arguments, Model
from packing.torch._model.core.warning import warn
from packing.torch._model.forward.inputs import Inputs, odd_argument, read_inputs

_MOST_KEPT = 0.98  # of a batch's tokens, if packing it on a GPU is to pay
_NONE = np.empty(0, np.int64)


class RowPlan(NamedTuple):
    inputs: Inputs
    row: PackedRow
    seen: dict[MaskRequest, Seen]  # what the tokens see under each mask that was deferred


def plan_call(
    decoder: Model, given: Arguments, call: PackedCall, requests: list[MaskRequest]
) -> RowPlan | None:
    """None if the call is to run as it is. Counts its tokens either way."""
    packing = decoder._packing
    hooks = pre_hooks(decoder)
    refuse_foreign_attention(decoder, hooks)
    cause = odd_argument(decoder, given)
    if cause or adapts_by_row(hooks):
        _as_it_is(packing, given, call, cause or "adapters that differ from row to row")
        return None
    is_causal = packing.is_causal and given.get("is_causal") is not False
    inputs = read_inputs(decoder, given, is_causal)
    if _must_run_as_it_is(decoder, given, call, inputs.samples):
        size = inputs.samples.size
        _count(packing, size, len(inputs.samples.indices), size)
        return None
    samples = inputs.samples
    row = None
    unread = _NONE
    seen = {}
    read = _read_padding(decoder, samples, call.read)
    if len(read) and not (is_causal and _attends_to_nothing(decoder, samples, read)):
        _as_it_is(packing, given, call, "labels or a pooling that read outputs at padding")
        return None
    if len(samples.indices):
        seen = {request: _seen(request, samples) for request in requests}
        if packing.ignores_left_padding and is_causal:
            inputs = inputs.from_position_zero()
        keys = inputs.keys(call) if packing.share_prefixes and is_causal else []
        if keys:
            keys += _other_keys(decoder, samples, keys, seen)
        if scales_by_width(decoder.config):
            unread = _farthest_padding(inputs)
        row = plan_row(samples, keys, inputs.positions.device, read, unread)
        if not is_collated(given, samples) and not _pays(row, call):
            row = None

    computed = samples.size if row is None else len(row)
    why = "it does not share prefixes; call enable_packing(model, share_prefixes=True)"
    if packing.share_prefixes:
        why = "it cannot tell that the rows' prefixes are the same; plan without share_prefixes"
    lengths = given.get("seq_lengths", torch.from_numpy(samples.lengths))
    unplanned = len(unread) + max(len(samples.indices) - int(lengths.sum()), 0)
    check_cap(_signatures(given, call, lengths), computed - unplanned, why)
    _count(packing, samples.size, len(samples.indices), computed)
    return None if row is None else RowPlan(inputs, row, seen)


def is_collated(given: Arguments, samples: Samples) -> bool:
    """Such a row always runs packed. With one sample, it may still need other positions."""
    return len(samples.lengths) > samples.shape[0] or "cu_seq_lens_q" in given


def _pays(row: PackedRow, call: PackedCall) -> bool:
    """On a GPU, the gathers cost more than a few tokens do. A planned call must keep its cap."""
    any_token_counts = row.indices.is_cpu or call.scoring or has_caps()
    return len(row) < row.samples.size * (1 if any_token_counts else _MOST_KEPT)


def _must_run_as_it_is(
    decoder: Model, given: Arguments, call: PackedCall, samples: Samples
) -> bool:
    """Whether code that we do not know could tell a packed call from a padded one."""
    caller: Caller = decoder._packing.caller
    if caller.is_known or is_collated(given, samples) or call.scoring or call.pools:
        return False
    # A loss may pass a row twice, to compare two draws of dropout.
    if (
        decoder._packing.share_prefixes
        and has_equal_rows(call.given or given)
        and _may_draw(decoder)
    ):
        return True
    shows_padding = len(samples.indices) < samples.size and not call.hides_padding
    if shows_padding and caller.on_padding and torch.is_grad_enabled():
        caller.on_padding()
    return shows_padding


def _may_draw(decoder: Model) -> bool:
    """A user's own hook or layer may draw random numbers with no rate that we could see."""
    return drops(decoder) or has_foreign_code(decoder)


def _count(packing: ModelPacking, padded: int, real: int, computed: int) -> None:
    trained = computed * torch.is_grad_enabled()
    packing.counts.update(padded=padded, real=real, computed=computed, trained=trained)


def _seen(request: MaskRequest, samples: Samples) -> Seen:
    rule = request.arguments["mask_function"]
    window = read_window(rule, request.arguments.get("local_size"))
    return window or read_spans(rule, samples, of_batch=True)


def _other_keys(
    decoder: Model, samples: Samples, keys: list[torch.Tensor], seen: dict[MaskRequest, Seen]
) -> list[torch.Tensor]:
    """What else a token's outputs depend on: the rest of its image, and its left padding."""
    found = []
    for spans in seen.values():
        if not isinstance(spans, tuple):  # a window looks no further ahead than the token itself
            _, lasts = spans
            found.append(samples.ahead(keys, lasts))
    padding = samples.indices[samples.offsets[:-1]] - samples.starts
    if padding.any() and reads_columns(decoder):
        found.append(samples.as_key(padding.repeat(samples.lengths)))
    return found


def _as_it_is(packing: ModelPacking, given: Arguments, call: PackedCall, cause: str) -> None:
    edges = given.get("cu_seq_lens_q")
    if has_several_samples(given) or (edges is not None and len(edges) > 2):
        raise PackingError(
            f"this call has {cause}, so the samples of its collated row would not be kept apart; "
            "leave that out, or pad the samples"
        )
    size = tokens_of(given).shape[:2].numel()
    mask = given.get("attention_mask")
    real = int(mask.count_nonzero()) if torch.is_tensor(mask) and mask.ndim == 2 else size
    check_cap(
        _signatures(given, call), size, f"it has {cause}; change that, or plan with padded=True"
    )
    _count(packing, size, real, size)
    warn(
        f"this call runs unpacked, because it has {cause}. Its results are the same, but it gains "
        "no speed. To get the gain, make the call without that."
    )


def _signatures(given: Arguments, call: PackedCall, *others: object) -> list[object]:
    return [call.given.get("input_ids"), *map(given.get, ("input_ids", "attention_mask")), *others]


def _read_padding(decoder: Model, samples: Samples, read: torch.Tensor | None) -> Int64s:
    """The indices of the padding whose outputs the model's own head or pooler reads."""
    wanted = np.zeros(samples.shape, bool)
    if read is not None and read.shape == samples.shape:
        wanted |= read.cpu().numpy()
    wanted[:, :1] |= getattr(decoder, "pooler", None) is not None
    return np.flatnonzero(wanted & ~samples.real)


def _attends_to_nothing(decoder: Model, samples: Samples, padding: Int64s) -> bool:
    """Whether this padding all comes before its rows' tokens, and attention gives zeros there."""
    row_starts = padding - padding % samples.shape[1]
    before = samples.indices.searchsorted(padding) - samples.indices.searchsorted(row_starts)
    return decoder._packing.zeroes_left_padding(decoder.config) and not before.any()


def _farthest_padding(inputs: Inputs) -> Int64s:
    """The index of the highest position, if only padding has it."""
    highest = inputs.positions.reshape(inputs.samples.size, -1).amax(dim=1).cpu().numpy()
    is_padding = highest.max() > highest[inputs.samples.indices].max()
    return np.array([highest.argmax()]) if is_padding else _NONE
