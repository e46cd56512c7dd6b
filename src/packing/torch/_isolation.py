"""`check_isolation`."""

from collections.abc import Callable
from typing import Any

import torch

from packing import PackingError
from packing.torch._collator import PackedCollator

_LENGTHS = (7, 5, 3)


def check_isolation(model: Any, collator: PackedCollator | None = None) -> bool:
    """Whether a transformers model keeps packed samples apart. Only a trial can tell.

    True if changing one sample leaves the others' outputs as they were, and if those match the
    outputs of each sample alone. It runs a few short rows in evaluation mode, and leaves the model
    and the random state as they were. Pass the model without a DDP wrapper.
    """
    collator = collator or PackedCollator()
    table = model.get_input_embeddings().weight
    generator = torch.Generator().manual_seed(0)
    # Ids in the middle of the vocabulary are the least likely to be special tokens.
    low, high = len(table) // 4, max(3 * len(table) // 4, 2)
    samples = [torch.randint(low, high, (n,), generator=generator) for n in _LENGTHS]
    other = low + (samples[0] + 1 - low) % (high - low)

    def run(inputs: dict[str, Any]) -> torch.Tensor:
        moved = {k: v.to(table.device) if torch.is_tensor(v) else v for k, v in inputs.items()}
        output: torch.Tensor = model(**moved)[0]
        if output.shape[:2] != inputs["input_ids"].shape:
            raise PackingError(
                f"the model gives shape {tuple(output.shape)}, not one output a token, so it "
                "would treat a packed row as one sample; check and run its base_model instead"
            )
        return output

    def packed(row: list[torch.Tensor]) -> list[torch.Tensor]:
        batch = collator(row)
        return collator.split(run({k: v for k, v in batch.items() if k != "labels"}), batch)

    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            before, after = packed(samples), packed([other, *samples[1:]])
            alone = [run({"input_ids": sample[None], "use_cache": False})[0] for sample in samples]
        rounding = max(torch.finfo(table.dtype).eps, torch.finfo(before[0].dtype).eps)
        return (
            # Rows of another shape add up in another order, so they get more room.
            _close(before, alone, max(4 * rounding, 2e-3))
            and _close(before[1:], after[1:], max(rounding, 1e-5))
            and (
                _close(before[1:], after[1:], 0)
                or not _gradient_leaks(model, lambda: packed(samples)[1:])
            )
        )
    finally:
        for module, training in modes:
            module.training = training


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
