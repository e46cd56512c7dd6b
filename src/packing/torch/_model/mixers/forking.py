"""The fast way to run a mixer: on the packed row itself, with its state forked at each branch.

transformers sends these layers through functions of their module, which in turn call any kernels
from flash-linear-attention, causal-conv1d and mamba-ssm. In older versions a layer holds them as
attributes. Ours stand in for those functions, and call them on each level of the tree.
Gradients pass through the initial and final states, as all allow.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from packing.torch._model.core.mixer_layout import Batch, MixerLayout, gather, scatter
from packing.torch._model.core.packed_row import select
from packing.torch._model.core.types import Arguments, Layer
from packing.torch._model.core.warning import warn_slow

Kernel = Callable[..., Any]
_SWAPPING = threading.RLock()
_TAKES_CU_SEQLENS: dict[tuple[object, ...], bool] = {}  # by kernel, device and heads


def _convolve(
    function: Kernel,
    layout: MixerLayout,
    x: Tensor,
    weight: Tensor,
    *args: Any,
    **options: Any,
) -> Tensor:
    """`x` is `[1, channels, tokens]`."""
    reach = (weight.shape[-1] - 1) * options.get("dilation", 1)
    tokens, places = layout.get("with_history", x.device, reach)
    output: Tensor = function(gather(x.mT, tokens[None]).mT, weight, *args, **options)
    return output.mT.index_select(1, places).mT


def _scan(layout: MixerLayout, tensors: list[Tensor], run: Kernel, is_varlen: bool) -> Tensor:
    """`run(state, batch, *tensors)` must keep the state where the tensors are zeros."""
    made = layout.get("stretches", tensors[0].device, is_varlen)
    if is_varlen and len(made.batches) == 1:  # nothing is shared
        output: Tensor = run(None, made.batches[0], *tensors)[0]
        return output
    outputs = []
    states = list[Tensor]()
    for batch in made.batches:
        state = None if batch.parents is None else select(torch.cat(states), batch.parents)
        if is_varlen:
            taken = [select(tensor[0], batch.tokens[0])[None] for tensor in tensors]
        else:
            taken = [gather(tensor, batch.tokens) for tensor in tensors]
        output, last = run(state, batch, *taken)
        outputs.append(output)
        if batch.forks:
            states.append(last)
    return scatter(outputs, made.places)


def _delta_rule(
    function: Kernel, layout: MixerLayout, *given: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """With a `g` and a `beta` of zero, a token neither decays the state nor adds to it."""

    def run(state: Tensor | None, batch: Batch, *tensors: Tensor) -> Any:
        settings = {**options, "initial_state": state, "output_final_state": batch.forks}
        if batch.cu_seqlens is not None:
            settings["cu_seqlens"] = batch.cu_seqlens
        query, key, value, decay, step = tensors
        return function(query, key, value, g=decay, beta=step, **settings)

    tensors = [*given, g, beta]
    key = function, g.device, *((tensor.dtype, tensor.shape[2:]) for tensor in tensors)
    if key not in _TAKES_CU_SEQLENS:
        _TAKES_CU_SEQLENS[key] = _takes_cu_seqlens(run, tensors)
    return _scan(layout, tensors, run, _TAKES_CU_SEQLENS[key]), None


@torch.no_grad()
def _takes_cu_seqlens(run: Kernel, like: list[Tensor]) -> bool:
    """Whether two sequences in one row give what they give in two, from states of their own."""

    def made_up(real: Tensor) -> Tensor:
        values = torch.arange(8 * real[0, 0].numel(), device=real.device).sin()
        return values.view(2, 4, *real.shape[2:]).to(real)

    query, key, value, decay, step = map(made_up, like)
    tensors = [query, key, value, -decay.abs() / 8, step.abs()]
    in_rows = Batch(query, forks=True)
    offsets = torch.arange(3, device=like[0].device) * 4
    try:
        state = run(None, in_rows, *tensors)[1]
        expected = run(state, in_rows, *tensors)
        joined = (tensor.flatten(0, 1)[None] for tensor in tensors)
        found = run(state, in_rows._replace(cu_seqlens=offsets), *joined)
    except (RuntimeError, TypeError, ValueError):
        return False
    return all(
        ours.numel() == theirs.numel()
        and (ours.flatten() - theirs.flatten()).norm() <= 0.02 * theirs.norm()
        for ours, theirs in zip(found, expected, strict=True)
    )


def _mamba2(
    function: Kernel,
    layout: MixerLayout,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    **options: Any,
) -> Tensor:
    """The time steps are worked out first, so that the padding's can be zero."""
    bias = options.pop("dt_bias", None)
    least, most = options.pop("dt_limit", (0.0, torch.inf))
    dt = dt.float() if bias is None else dt.float() + bias.float()
    dt = torch.nn.functional.softplus(dt) if options.pop("dt_softplus", False) else dt

    def run(state: Tensor | None, _: Batch, x: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> Any:
        settings = {**options, "initial_states": state, "return_final_states": True}
        return function(x, dt, a, b, c, **settings)

    return _scan(layout, [x, dt.clamp(least, most), b, c], run, is_varlen=False)


def _declined(*_: object, **__: object) -> None:
    """A layer then calls the convolution and the scan one by one, as without this kernel."""


def _own_convolution(mixer: Layer, x: Tensor, *_: object, **__: object) -> Tensor:
    """What a layer computes where its attribute for the kernel is None."""
    return torch.nn.functional.silu(mixer.conv1d(x)[..., : x.shape[-1]])


_CONVOLUTION = "causal_conv1d_fn"
_FUSED = "mamba2_split_conv1d_scan_combined"
_STAND_INS: dict[str, Kernel] = {
    _CONVOLUTION: _convolve,
    "chunk_gated_delta_rule": _delta_rule,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    _FUSED: _declined,
}


def _globals(mixer: Layer) -> dict[str, Any]:
    names: dict[str, Any] = inspect.unwrap(type(mixer).forward).__globals__
    return names


def ignores_left_padding(mixer: Layer) -> bool:
    """Whether masked tokens leave the state at zero. Mamba also masks its convolution's output."""
    masks_twice = "mamba2_chunk_scan" in _globals(mixer)
    return not any(
        torch.is_tensor(getattr(module, "bias", None))
        for module in mixer.modules()
        if not (masks_twice and isinstance(module, torch.nn.Conv1d))
    )


def _kernels(mixer: Layer) -> tuple[dict[str, Any], dict[str, Kernel]]:
    """The namespace in which the mixer looks its functions up, and those that we stand in for."""
    names = vars(mixer) if _CONVOLUTION in vars(mixer) else _globals(mixer)
    found = {name: names[name] for name in _STAND_INS if names.get(name) is not None}
    if names is vars(mixer):
        found.setdefault(_CONVOLUTION, functools.partial(_own_convolution, mixer))
    else:
        found.pop("chunk_gated_delta_rule", None)  # an import, which no `forward` calls by name
    return names, found


def by_forking(mixer: Layer, layout: MixerLayout, given: Arguments) -> Any:
    """The mixer's output, or None if it goes around our functions, as kernels from the Hub may."""
    thread = threading.get_ident()
    called = set[str]()

    def stand_in(name: str, function: Kernel, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return function(*args, **kwargs)
        called.add(name)
        return _STAND_INS[name](function, layout, *args, **kwargs)

    with _SWAPPING:
        names, kernels = _kernels(mixer)
        expected = kernels.keys() - {_FUSED}
        scans = any(hasattr(module, "A_log") for module in mixer.modules())  # the state's decay
        if _CONVOLUTION in expected and len(expected) > scans:
            before = {name: names[name] for name in kernels}
            for name, function in kernels.items():
                names[name] = functools.partial(stand_in, name, function)
            try:
                output = mixer._unpacked_forward(**given)
            finally:
                names.update(before)
            if expected <= called:
                return output
    warn_slow(
        f"{type(mixer).__name__} runs each sample's whole path, which is slower, because it goes "
        "around transformers' own scan and convolution functions"
    )
    return None
