"""The trial: do samples that run together give what they should, and stay apart?

`enable_packing` trusts no model by its name. It runs five short samples packed and untouched, and
compares their outputs and gradients. The samples form two groups with no token id in common. A
gradient from one group's outputs to the other's ids is a leak, which no rounding can hide.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from packing import PackingError
from packing._core.errors import with_context
from packing.torch._model.checks.columns import counts_columns
from packing.torch._model.checks.snapshot import Traces, leaving_no_trace
from packing.torch._model.core.dropout import (
    devices_of,
    drawing_from,
    random_state,
    without_dropout,
)
from packing.torch._model.core.inspection import nested_models, outermost
from packing.torch._model.core.patching import overriding
from packing.torch._model.core.sharding import CannotRun, entry_point, is_sharded
from packing.torch._model.core.state import (
    Caller,
    ModelPacking,
    find_packing,
    reading,
    switched_off,
)
from packing.torch._model.core.types import Model
from packing.torch._model.core.warning import warn_slow, without_warnings

Runner = Callable[[list[Tensor]], list[Tensor]]  # from samples' ids to their `[tokens, n]` outputs

# The first two samples begin alike, and so do the last two. The first two have ids of their own.
_LENGTHS = (12, 8, 7, 8, 6)
_COLUMNS = (0, 0, 5, 2, 2)
_SHARED = 5
LEAK = "its samples see each other"


class _Result(NamedTuple):
    outputs: list[Tensor]
    gradients: Tensor | None  # `[group of outputs, group of ids, ids, hidden]`


class Trial:
    """Runs a few short samples in two ways, and compares them."""

    def __init__(self, model: Module, device: torch.device | None = None) -> None:
        self.model = model
        self.table = outermost(model).get_input_embeddings()
        weight = self.table.weight
        self.device = device or (torch.device("cpu") if weight.is_meta else weight.device)
        # Ids from the middle of the vocabulary are the least likely to be special.
        size = getattr(self.table, "num_embeddings", len(weight))
        self.low = size // 4
        self.span = max(min(size // 4, 16), 1)
        generator = torch.Generator().manual_seed(0)
        self.samples = [
            self.low + torch.randint(self.span, (n,), generator=generator, device="cpu")
            for n in _LENGTHS
        ]
        for sample in self.samples[2:]:
            sample += self.span
        for first, second in (self.samples[:2], self.samples[-2:]):
            second[:_SHARED] = first[:_SHARED]
        self.tolerance = tolerance(model, self.device)

    def fault(self, tried: Runner, reference: Runner) -> str | None:
        """What is wrong with `tried`, if anything. The model stays as it was."""
        with isolated(self.model):
            expected = self._reference(reference)
            found = self._run(tried, expected.gradients is not None)
            if not _is_finite(*found.outputs, found.gradients):
                return "it gives NaN or infinite values"
            if self._leaks(tried, found):
                return LEAK
            if not (gap := distance(found.outputs, expected.outputs)) <= self.tolerance:
                return f"its outputs differ by {gap:.2%}"
            if found.gradients is not None and expected.gradients is not None:
                gap = distance([found.gradients], [expected.gradients])
                if not gap <= 10 * self.tolerance:
                    return f"its gradients differ by {gap:.2%}"
        return None

    def _reference(self, run: Runner) -> _Result:
        try:
            result = self._run(run, False)
            result.outputs[0].sum().item()  # weights on the meta device fail only here
        except Exception as error:
            raise CannotRun(f"the untouched model does not run ({error!r})") from error
        if not _is_finite(*result.outputs):
            raise PackingError(f"the untouched model gives NaN or infinite values{self._source()}")
        # A backward pass would disturb sharded weights, and keep all offloaded ones.
        if not is_sharded(self.model) and not any(
            weight.is_meta for weight in self.model.parameters()
        ):
            with contextlib.suppress(RuntimeError):  # some quantised layers have none
                traced = self._run(run, True)
                return traced if _is_finite(traced.gradients) else result
        return result

    def _source(self) -> str:
        """The first weight that holds such values, if this rank has them all."""
        weights = () if is_sharded(self.model) else self.model.named_parameters()
        names = (name for name, weight in weights if not weight.is_meta and not _is_finite(weight))
        return next((f", and {name} holds some" for name in names), "")

    def _run(self, run: Runner, with_gradients: bool) -> _Result:
        if not with_gradients:
            return _Result(run(self.samples), None)
        offsets: list[Tensor] = []  # zeros, added to each id's embedding

        def add_offsets(_: object, inputs: Any, output: Tensor) -> Tensor:
            if not offsets:
                zeros = output.new_zeros(2 * self.span + 2, output.shape[-1])
                offsets.append(zeros.requires_grad_())
            rows = (inputs[0].to(output.device) - self.low + 1).clamp(0, 2 * self.span + 1)
            return output + offsets[0][rows]

        with self.table.register_forward_hook(add_offsets), torch.enable_grad():
            outputs = run(self.samples)
            gradients: list[Tensor] = []
            for group in (torch.cat(outputs[:2]), torch.cat(outputs[2:])):
                generator = torch.Generator().manual_seed(0)
                weights = torch.randn(group.shape, generator=generator, device="cpu")
                gradients += torch.autograd.grad(
                    group, offsets, weights.to(group), retain_graph=True
                )
        by_group = torch.stack(gradients)[:, 1:-1].reshape(2, 2, self.span, -1)
        return _Result([output.detach() for output in outputs], by_group)

    def _leaks(self, run: Runner, found: _Result) -> bool:
        """By tests that rounding cannot hide: no gradient passes between samples, or no change."""
        if found.gradients is not None:
            return bool(found.gradients[0, 1].any() or found.gradients[1, 0].any())
        changed = [sample.clone() for sample in self.samples]
        for sample in changed[:2]:  # but not where they branch, which would reorder a packed row
            sample[1:_SHARED] += self.span
            sample[_SHARED + 1 :] += self.span
        # Experts' batches change size, and quantised layers may scale by the whole batch.
        names = " ".join(type(module).__name__ for module in self.model.modules())
        is_quantised = hasattr(outermost(self.model), "hf_quantizer")
        is_loose = "Expert" in names or "Moe" in names or is_quantised
        gap = distance(run(changed)[2:], found.outputs[2:])
        return not gap <= (self.tolerance if is_loose else 1e-6)


def _is_finite(*tensors: Tensor | None) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors if tensor is not None)


@contextlib.contextmanager
def isolated(model: Module, training: bool = False) -> Iterator[Traces]:
    """No gradients, dropout or warnings, and then everything as it was."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():  # `eval()` would also swap any kernels from the Hub
            stack.callback(setattr, module, "training", module.training)
            module.training = training or _is_4_bit(module)
        if packing := find_packing(model):
            stack.enter_context(overriding(packing, counts=Counter(), caller=Caller()))
        stack.enter_context(drawing_from(random_state(devices_of(model))))
        # Autocast keeps its copy of each weight, and one that we make has no gradient.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        for setting in (torch.no_grad(), reading(None), without_dropout(model), without_warnings()):
            stack.enter_context(setting)
        yield stack.enter_context(leaving_no_trace(model))


def _is_4_bit(module: Module) -> bool:
    """In evaluation mode on some CPUs, bitsandbytes repacks such weights, and they never train."""
    return any(hasattr(weight, "quant_state") for weight in module.parameters(recurse=False))


def tolerance(model: Module, device: torch.device) -> float:
    """Rows of another shape add up in another order. A GPU may multiply in TensorFloat-32."""
    is_half = outermost(model).get_input_embeddings().weight.element_size() < 4
    is_wrapped = any(
        "_original_forward" in vars(module) for module in model.modules()
    )  # in autocast
    if is_half or is_wrapped or torch.is_autocast_enabled(device.type):
        return 0.1
    return 1e-4 if device.type == "cpu" else 1e-2


def distance(found: list[Tensor], expected: list[Tensor]) -> float:
    ours = torch.cat(found).double().cpu()
    theirs = torch.cat(expected).double().cpu()
    return float((ours - theirs).norm() / theirs.norm().clamp(min=1e-30))


def main_output(output: Any) -> Tensor:
    """The logits or hidden states, which a router's loss may stand before."""
    values = output.values() if isinstance(output, dict) else output
    return next(value for value in values if isinstance(value, Tensor) and value.ndim > 1)


def try_packing(model: Any, packing: ModelPacking) -> None:
    """Raises unless the packed model agrees with itself unpacked, now or at its first call."""
    inner = outermost(model)
    try:
        with entry_point(model, inner.base_model) as root:
            _compare(Trial(model), root, nested_models(inner)[-1], packing)
    except CannotRun:  # its weights are not loaded, say, or FlashAttention has no GPU yet
        packing.needs_trial = True


def try_at_first_call(decoder: Model, device: torch.device) -> None:
    """The trial from within a real call, under its autocast, and with its weights gathered."""
    packing = decoder._packing
    packing.needs_trial = False
    try:
        _compare(Trial(decoder, device), None, decoder, packing)
    except BaseException as error:
        packing.needs_trial = True
        if not isinstance(error, PackingError):
            raise
        place = f"{type(decoder).__name__} cannot be packed: "
        raise with_context(error, place=place, advice="call disable_packing") from error.__cause__


def _compare(trial: Trial, root: Module | None, decoder: Model, packing: ModelPacking) -> None:
    """If our attention fails, the model's own gets a trial too, on each sample's whole path."""
    try:
        _compare_once(trial, root, decoder, packing)
    except PackingError as error:
        if isinstance(error, CannotRun) or packing.attends_by_paths or not packing.is_causal:
            raise
        packing.attends_by_paths = True
        try:
            _compare_once(trial, root, decoder, packing)
        except PackingError:
            packing.attends_by_paths = False
            raise error from error.__cause__
        name = type(decoder).__name__
        warn_slow(f"{name} attends over each sample's whole path, which is slower: {error}")


def _compare_once(trial: Trial, root: Module | None, decoder: Model, packing: ModelPacking) -> None:
    """Runs padded batches through `root`, or else straight through the decoder's `forward`."""

    def padded(samples: list[Tensor]) -> list[Tensor]:
        ids, mask = torch.zeros(2, len(samples), max(_LENGTHS), dtype=torch.long, device="cpu")
        ids += max(trial.low - 1, 0)  # the padding token's embedding may be zeros, and hide a leak
        for row, sample in enumerate(samples):
            start = 0 if getattr(decoder, "pooler", None) else _COLUMNS[row]  # it reads column 0
            columns = slice(start, start + len(sample))
            ids[row, columns] = sample
            mask[row, columns] = 1
        inputs = {"input_ids": ids.to(trial.device), "attention_mask": mask.to(trial.device)}
        outputs: list[Any] = []
        if root is None:
            outputs.append(decoder.forward(**inputs, use_cache=False))
        else:
            with decoder.register_forward_hook(lambda _, __, output: outputs.append(output)):
                root(**inputs, use_cache=False)
        hidden = main_output(outputs[0])
        return list(hidden[mask.to(hidden.device) > 0].split(_LENGTHS))  # type: ignore[no-untyped-call]

    def unpacked(samples: list[Tensor]) -> list[Tensor]:
        with switched_off(packing):
            return padded(samples)

    call = packing.call
    packing.call = None
    try:
        fault = trial.fault(padded, unpacked)
        with isolated(trial.model):
            if not fault and counts_columns(decoder, lambda: padded(trial.samples)):
                fault = "it counts a row's columns itself, and ignores position_ids there"
            if not packing.counts:
                padded(trial.samples)
            if not packing.counts["computed"] < packing.counts["padded"]:
                fault = "it builds its own masks before its decoder is called"
    except PackingError:
        raise
    except Exception as error:
        raise PackingError(f"it does not run on a packed row ({error!r})") from error
    finally:
        packing.call = call
    if fault:
        raise PackingError(f"a packed trial differs from the padded one: {fault}")
