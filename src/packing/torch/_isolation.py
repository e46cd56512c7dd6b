"""`check_isolation`."""

from typing import Any

import torch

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
    finally:
        for module, training in modes:
            module.training = training
    rounding = max(torch.finfo(table.dtype).eps, torch.finfo(before[0].dtype).eps)
    # Rows of another shape add up in another order, so they get more room.
    return _close(before[1:], after[1:], max(rounding, 1e-5)) and _close(
        before, alone, max(4 * rounding, 2e-3)
    )


def _close(first: list[torch.Tensor], second: list[torch.Tensor], tolerance: float) -> bool:
    ours, theirs = torch.cat(first).float(), torch.cat(second).float()
    return bool((ours - theirs).abs().max() <= tolerance * ours.abs().max())
