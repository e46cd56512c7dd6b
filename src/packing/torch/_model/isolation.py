"""`check_isolation`."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from packing import PackingError
from packing._core.inputs import whole_number
from packing._core.options import aligned
from packing.torch._data.collator import PackedCollator, settings_of
from packing.torch._data.images import find_rope_index
from packing.torch._model.layers import evaluating, main_output, stateful_layer, trial_tokens

_LENGTHS = (7, 5, 3)
_PAD_INSTEAD = "batch it with PackedBatchSampler(padded=True) and a padding collator"


def check_isolation(
    model: Any, collator: PackedCollator | None = None, *, row_length: int | None = None
) -> bool:
    """Whether a transformers model keeps packed samples apart. Only a trial can tell.

    True if changing one sample leaves the others' outputs as they were, and if those match the
    outputs of each sample alone. If not, a warning says why and what to do. It runs a few short
    rows in evaluation mode, and leaves the model and the random state as they were. Pass the model
    without a DDP wrapper.

    Args:
        row_length: also try a row this long. Pass your capacity: some models, such as Llama 4, go
            wrong only far along a row.
    """
    row_length = None if row_length is None else whole_number(row_length, "row_length", 1, 2**24)
    fault = isolation_fault(model, collator or PackedCollator(), row_length)
    if fault:
        warnings.warn(fault, stacklevel=2)
    return not fault


def isolation_fault(model: Any, collator: PackedCollator, row_length: int | None) -> str | None:
    table = model.get_input_embeddings().weight
    *samples, other = trial_tokens(model, (*_LENGTHS, _LENGTHS[0]))
    settings = settings_of(collator)
    collator = PackedCollator(  # a subclass may need fields that the trial's samples lack
        pad_token_id=settings.pad_token_id,
        align=settings.align,
        pad_to_multiple=min(settings.pad_to_multiple, 64),
        vision_positions=settings.vision_positions,
    )

    def run(module: Any, inputs: dict[str, Any]) -> torch.Tensor:
        moved = {k: v.to(table.device) if torch.is_tensor(v) else v for k, v in inputs.items()}
        output = main_output(module(**moved))
        if output.shape[:2] != inputs["input_ids"].shape:
            raise PackingError(
                f"the model gives shape {tuple(output.shape)}, not one output a token, so it "
                "would treat a packed row as one sample; check and run its base_model instead"
            )
        return output

    def packed(row: list[torch.Tensor], module: Any = model) -> list[torch.Tensor]:
        batch = collator(row)
        return collator.split(run(module, {k: v for k, v in batch.items() if k != "labels"}), batch)

    def alone(module: Any = model) -> list[torch.Tensor]:
        return [run(module, {"input_ids": each[None], "use_cache": False})[0] for each in samples]

    with evaluating(model), torch.no_grad():
        before, after = packed(samples), packed([other, *samples[1:]])
        rounding = max(torch.finfo(table.dtype).eps, torch.finfo(before[0].dtype).eps)
        if not _close(before[1:], after[1:], max(rounding, 1e-5)) or (
            not _close(before[1:], after[1:], 0)
            and _gradient_leaks(model, lambda: packed(samples)[1:])
        ):
            return _leak(model)
        # Rows of another shape add up in another order, so they get more room.
        tolerance = max(4 * rounding, 2e-3)
        if not _close(before, alone(), tolerance):
            return _misplaced(model, "in a packed row", "")
        if row_length is not None:
            times = -(-row_length // sum(aligned(n, settings.align) for n in _LENGTHS))
            decoder = model.get_decoder()  # the logits of a long row would be large
            if not _close(packed(samples * times, decoder), alone(decoder) * times, tolerance):
                return _misplaced(
                    model, f"far along a row of {row_length:,}", "lower the capacity, or "
                )
    return None


def _leak(model: Any) -> str:
    name = type(model).__name__
    if layer := stateful_layer(model):
        return (
            f"{name} carries state from one packed sample to the next, in {layer}; {_PAD_INSTEAD}"
        )
    way = (
        "PackedCollator(vision_positions=True)"
        if find_rope_index(model)
        else "enable_packing(model)"
    )
    return f"{name}'s attention lets packed samples see each other; try {way}, or {_PAD_INSTEAD}"


def _misplaced(model: Any, where: str, advice: str) -> str:
    return (
        f"{type(model).__name__} gives a sample other outputs {where}, as it does not take its "
        f"positions from position_ids alone; {advice}{_PAD_INSTEAD}"
    )


def _gradient_leaks(model: Any, later_outputs: Callable[[], list[torch.Tensor]]) -> bool:
    """Tells a faint leak from rounding, which moves outputs when experts' batches change."""
    embedded: list[torch.Tensor] = []

    def watch(_module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with (
        model.get_input_embeddings().register_forward_hook(watch),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        total = torch.cat(later_outputs()).float().square().sum()
        (gradient,) = torch.autograd.grad(total, embedded[:1])
    return bool(gradient[0, : _LENGTHS[0]].any())


def _close(first: list[torch.Tensor], second: list[torch.Tensor], tolerance: float) -> bool:
    ours, theirs = torch.cat(first).float(), torch.cat(second).float()
    return bool((ours - theirs).abs().max() <= tolerance * ours.abs().max())
