"""`check_isolation`: the trial, for collated rows.

A collated row holds several samples end to end, and an unpacked model must keep them apart by their
positions alone. Many models do, and some silently do not. So we run a few samples in one row and
alone, and compare.
"""

import contextlib
import contextvars
import itertools

import torch
from torch import Tensor
from torch.nn import Module

from packing import PackingError
from packing._core.inputs import whole_number
from packing._core.options import aligned
from packing.torch._batch.images import find_rope_index
from packing.torch._data.collator import PackedCollator, settings_of
from packing.torch._model.checks.trial import LEAK, Trial, distance, isolated, main_output
from packing.torch._model.core import inspection
from packing.torch._model.core.sharding import entry_point
from packing.torch._model.core.state import find_packing
from packing.torch._model.core.types import Arguments, Model
from packing.torch._model.core.warning import Obstacle, warn

PAD_INSTEAD = "batch it with PackedBatchSampler(padded=True) and a padding collator"
TRYING = contextvars.ContextVar("trying", default=False)  # whether the call is the trial's own
ADDS_TOKENS = Obstacle(
    "the model's soft prompt would stand before a row's first sample only", PAD_INSTEAD
)


def check_isolation(
    model: Module, collator: PackedCollator | None = None, *, row_length: int | None = None
) -> bool:
    """Whether a transformers model keeps packed samples apart as it is now, by a trial.

    True if nothing passes from one sample to another, and if their outputs match those of each
    sample alone. If not, a warning says why and what to do. It runs a few short rows in evaluation
    mode, and leaves the model and the random state as they were.

    Args:
        row_length: also try a row this long. Pass your capacity: some models, such as Llama 4, go
            wrong only far along a row.
    """
    row_length = None if row_length is None else whole_number(row_length, "row_length", 1, 2**24)
    fault = isolation_fault(model, collator or PackedCollator(), row_length)
    if fault:
        warn(f"{fault.cause}; {fault.advice}")
    return not fault


def isolation_fault(
    model: Module, collator: PackedCollator, row_length: int | None
) -> Obstacle | None:
    """Why the model must not run collated rows, if so. Raises `CannotRun` if it runs nothing."""
    trial = Trial(model)
    inner = inspection.outermost(model)
    if inspection.adds_tokens(model):
        return ADDS_TOKENS
    *outer, decoder = inspection.nested_models(inner)
    if find_packing(model) is None and any(map(inspection.builds_masks, outer)):
        return _advice(inner, "'s masks misplace the images in a packed row")
    row = settings_of(collator)
    collator = PackedCollator(  # a subclass may want fields that the trial's samples lack
        pad_token_id=row.pad_token_id,
        align=row.align,
        pad_to_multiple=min(row.pad_to_multiple, 64),
        vision_positions=row.vision_positions,
    )
    with entry_point(model, inner) as root:

        def run(inputs: Arguments) -> Tensor:
            """The decoder's hidden states. The logits of a long row would be large."""
            moved = {
                name: value.to(trial.device) if torch.is_tensor(value) else value
                for name, value in inputs.items()
            }
            if inner.get_output_embeddings() is not None and inner._supports_logits_to_keep():
                moved["logits_to_keep"] = 1
            found: list[Tensor] = []
            with contextlib.ExitStack() as stack:
                stack.callback(TRYING.reset, TRYING.set(True))
                stack.enter_context(
                    decoder.register_forward_hook(lambda _, __, out: found.append(main_output(out)))
                )
                scores = main_output(root(**moved))
            if scores.ndim < 3:
                raise PackingError(
                    f"the model gives shape {tuple(scores.shape)}, not one output per token; check "
                    "and run its base_model instead"
                )
            return found[0]

        def collated(samples: list[Tensor]) -> list[Tensor]:
            batch = collator(samples)
            return collator.split(
                run({name: value for name, value in batch.items() if name != "labels"}), batch
            )

        def alone(samples: list[Tensor]) -> list[Tensor]:
            return [run({"input_ids": sample[None], "use_cache": False})[0] for sample in samples]

        try:
            fault = trial.fault(collated, alone)
        except PackingError:
            raise
        except Exception as error:
            return _advice(inner, f" refuses a collated row ({error!r})")
        if fault is not None:
            leak = "'s attention lets packed samples see each other"
            return _advice(inner, leak if fault == LEAK else _misplaced("in a packed row"))
        if row_length is not None:
            widths = (aligned(len(sample), row.align) for sample in itertools.cycle(trial.samples))
            ends = enumerate(itertools.accumulate(widths), 1)
            count = next(count for count, end in ends if end >= row_length)
            order = [index % len(trial.samples) for index in range(count)]
            with isolated(model):
                found = collated([trial.samples[index] for index in order])
                singly = alone(trial.samples)
            gaps = (
                distance([output], [singly[index]])
                for output, index in zip(found, order, strict=True)
            )
            if not all(gap <= trial.tolerance for gap in gaps):
                return _advice(inner, _misplaced(f"far along a row of {row_length:,}"))
    return None


def _misplaced(where: str) -> str:
    return f" gives a sample other outputs {where}, as its positions are not position_ids alone"


def _advice(model: Model, cause: str) -> Obstacle:
    if layer := inspection.stateful_layer(model):
        cause = f" carries state from one packed sample to the next, in {layer}"
    way = "enable_packing(model)"
    if find_rope_index(model):
        way = "PackedCollator(vision_positions=True)"
    return Obstacle(f"{type(model).__name__}{cause}", f"try {way}, or {PAD_INSTEAD}")
