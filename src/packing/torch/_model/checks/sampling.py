"""Runs a model on a few rows for a check, and takes a sample of its states and gradients.

A check runs in the middle of training, so it must be cheap and leave every `.grad` as it was. It
keeps about a thousand values of each gradient, and none of its backward pass reaches the optimizer.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from packing.torch._batch.images import placeholder_ids
from packing.torch._model.checks.hooks import without_gradient_hooks
from packing.torch._model.checks.snapshot import Traces
from packing.torch._model.checks.trial import isolated, main_output
from packing.torch._model.core.foreign import is_foreign
from packing.torch._model.core.inspection import nested_models, outermost, pad_id_of
from packing.torch._model.core.patching import keeping_tensors, overriding
from packing.torch._model.core.sharding import (
    find_ddp,
    is_deepspeed,
    is_fsdp,
    is_sharded,
    local,
    reducing_gradients,
)

Batch = Mapping[str, Any]  # a model's arguments, with `input_ids` and `attention_mask`
_SHORT_WIDTH = 24
_OFFSETS = 16  # tokens whose ids are equal modulo this share one offset
_SAMPLED_VALUES = 1024  # of each weight's gradient
_MOST_DIFFERENTIATED = 2**25  # values of weights, the smallest weights first
_CHECKPOINT = functools.partial(checkpoint, use_reentrant=False)


class Sample(NamedTuple):
    states: Tensor  # `[real tokens, hidden]`: the decoder's outputs
    gradients: list[Tensor]  # for the embeddings, and then for some weights


def made_up_rows(model: nn.Module, device: torch.device, variant: int = 0) -> dict[str, Tensor]:
    """Three short rows, with padding. The first two begin alike. Each variant has other tokens."""
    size = outermost(model).config.get_text_config().vocab_size
    numbers = torch.arange(24, device="cpu").view(3, 8) * (7 + variant) + variant
    ids = numbers % max(min(size // 4, 19), 1) + size // 4
    ids[1, :4] = ids[0, :4]
    mask = torch.arange(8, device="cpu") < torch.tensor([[8], [6], [5]], device="cpu")
    return _on_device(ids.where(mask, pad_id_of(model)), mask, device)


def short_rows(model: nn.Module, call: Batch, device: torch.device) -> dict[str, Tensor]:
    """The last text of a real call's first row, and a shorter row that begins like them."""
    ids = call.get("input_ids")
    mask = call.get("attention_mask")
    if not torch.is_tensor(ids) or ids.ndim != 2 or not len(ids):
        return made_up_rows(model, device)
    has_mask = torch.is_tensor(mask) and mask.shape == ids.shape
    tokens = (ids[0][mask[0] != 0] if has_mask else ids[0]).cpu()  # type: ignore[index]
    is_text = ~torch.isin(tokens, tokens.new_tensor(placeholder_ids(outermost(model))))
    tokens = tokens[is_text][-_SHORT_WIDTH:]
    width = len(tokens)
    if width < 8:
        return made_up_rows(model, device)
    rows = torch.stack([tokens, torch.cat([tokens[: width // 3], tokens[width // 3 :].flip(0)])])
    is_real = torch.arange(width, device="cpu") < rows.new_tensor([[width], [width * 2 // 3]])
    return _on_device(rows.where(is_real, pad_id_of(model)), is_real, device)


def _on_device(ids: Tensor, mask: Tensor, device: torch.device) -> dict[str, Tensor]:
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


@contextlib.contextmanager
def as_in_training(model: nn.Module, training: bool = True) -> Iterator[Traces]:
    """The setting for `sample`: training mode if the model trains, and no trace afterwards."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():  # `autograd.grad` cannot pass a reentrant checkpoint
            function = vars(module).get("_gradient_checkpointing_func")
            if function and getattr(function, "keywords", {}).get("use_reentrant", True):
                stack.enter_context(overriding(module, _gradient_checkpointing_func=_CHECKPOINT))
        stack.enter_context(keeping_tensors())
        stack.enter_context(without_gradient_hooks(model))
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # or each run is a new graph
        is_trained = any(weight.requires_grad for weight in model.parameters())
        yield stack.enter_context(isolated(model, training and is_trained))


def sample(model: nn.Module, batch: Batch, scale: float | None = None) -> Sample:
    """One call. With a `scale`, also a backward pass from a made-up loss times that."""
    inner = outermost(model)
    offsets: list[Tensor] = []  # zeros, added to the embeddings so that they have a gradient
    outputs: list[Tensor] = []

    def add_offsets(_: nn.Module, inputs: Any, embeddings: Tensor) -> Tensor:
        if not offsets:
            offsets.append(embeddings.new_zeros(_OFFSETS, embeddings.shape[-1]).requires_grad_())
        return embeddings + offsets[0][inputs[0].to(embeddings.device) % _OFFSETS]

    # FSDP gathers weights in hooks. Otherwise we go around a user's outer hooks and wrappers,
    # which may want labels, and see no packed row anyway.
    model = getattr(find_ddp(model), "module", model)  # DDP's `forward` is a collective
    if is_deepspeed(model):  # an engine would take our backward pass for one of the step's
        model = model.get_submodule("module")
    call = model if is_sharded(model) else (inner if is_foreign(model) else model).forward
    options = {"logits_to_keep": 1} if "logits_to_keep" in inner._argument_names else {}
    with (
        inner.get_input_embeddings().register_forward_hook(add_offsets),
        nested_models(inner)[-1].register_forward_hook(
            lambda _, __, output: outputs.append(main_output(output))
        ),
        torch.set_grad_enabled(scale is not None),
        reducing_gradients(model),
        _keeping_gradients(model),
    ):
        torch.clear_autocast_cache()  # its copies of the weights may have no gradient
        output = call(**batch, **options, use_cache=False)
        is_real = batch["attention_mask"].to(outputs[0].device) != 0
        states = outputs[0][:, -is_real.shape[1] :][is_real].float()
        if scale is None:
            return Sample(states, [])
        directions = torch.arange(states.numel(), device=states.device).view_as(states).sin()
        loss = (states * directions).sum() * scale
        # FSDP and ZeRO-3 begin a backward pass at the model's own outputs.
        for value in tree_leaves(output):
            if torch.is_tensor(value) and value.requires_grad:
                loss = loss + value.flatten()[:0].sum().to(loss)
        return Sample(states.detach(), _gradients(model, loss, offsets[0]))


def _gradients(model: nn.Module, loss: Tensor, offsets: Tensor) -> list[Tensor]:
    found: Any
    if any(map(is_fsdp, model.modules())):
        # FSDP frees a layer only once its weights have their gradient.
        loss.backward()  # type: ignore[no-untyped-call]
        weights = [offsets, *(weight for weight in model.parameters() if weight.requires_grad)]
        nothing = offsets.new_zeros(0)
        found = [nothing if weight.grad is None else local(weight.grad) for weight in weights]
    else:
        # DDP and ZeRO would keep whatever reached `.grad`.
        found = torch.autograd.grad(loss, [offsets, *_smallest(model)], materialize_grads=True)
    samples = []
    for gradient in found:
        step = gradient.numel() // _SAMPLED_VALUES | 1  # odd, so that it visits many columns
        samples.append(gradient.flatten()[::step].to(torch.float32, copy=True))
    return samples


def _smallest(model: nn.Module) -> Iterator[nn.Parameter]:
    """The trained weights whose gradients fit in little memory. Under ZeRO-3, none."""
    if is_sharded(model):
        return
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    total = 0
    for weight in sorted(trained, key=Tensor.numel):
        total += weight.numel()
        if total <= _MOST_DIFFERENTIATED:
            yield weight


@contextlib.contextmanager
def _keeping_gradients(model: nn.Module) -> Iterator[None]:
    """Puts every `.grad` back. A layer may call `backward` within its own backward pass."""
    if not torch.is_grad_enabled():
        yield
        return
    before = {weight: weight.grad for weight in model.parameters()}
    model.zero_grad()
    try:
        yield
    finally:
        model.zero_grad()
        for weight, gradient in before.items():
            if gradient is not None:
                weight.grad = gradient
