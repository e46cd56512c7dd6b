"""The wrapper around a decoder's `forward`."""

import contextlib
import dataclasses
import inspect
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from packing import PackingError
from packing.torch._model.inputs import Call, one_token_for_no_rows, read_call, why_not
from packing.torch._model.row import Row, plan_row
from packing.torch._model.switch import Wrapped, WrappedAttention, attending_to

_CACHES = ("cache", "past_key_values")


class NoCache:
    """What a packed call gives for a cache. With None, decoding would go on from nothing."""


def uses_flash(config: Any) -> bool:
    return "flash" in (config._attn_implementation or "")


def _needs_cache(given: dict[str, Any]) -> bool:
    """Apart from the planning, so that `generate` still compiles to one graph."""
    caches = [given.pop(name, None) for name in _CACHES]
    if any(isinstance(cache, NoCache) for cache in caches):
        raise PackingError(
            "a packed call keeps no cache; pass use_cache=True to each call that needs one"
        )
    return any(cache is not None for cache in caches) or bool(given.get("use_cache"))


@contextlib.contextmanager
def _noise_as_padded(table: Any, stretch: float) -> Iterator[None]:
    """NEFTune divides its noise by the root of a row's length, which packing stretches."""
    alpha = getattr(table, "neftune_noise_alpha", None)
    if alpha:
        table.neftune_noise_alpha = alpha * math.sqrt(stretch)
    try:
        yield
    finally:
        if alpha:
            table.neftune_noise_alpha = alpha


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _watch_padding(spread: torch.Tensor, row: Row) -> None:
    """Only the gradient tells that a head or a loss reads our zeros."""
    is_padding = row.targets == len(row)

    def look(gradient: torch.Tensor | None) -> None:
        if gradient is None:
            return
        if (gradient.flatten(1).any(dim=1) & is_padding.to(gradient.device)).any():
            warnings.warn(
                "the loss reads outputs at padding, which are not the unpacked model's. Set a "
                "label that follows padding to -100, and pool at a real token",
                stacklevel=1,
            )

    spread.register_hook(look)  # type: ignore[no-untyped-call]


def _without_rows(output: Any) -> Any:
    if torch.is_tensor(output):
        return output[:0]
    if isinstance(output, Mapping):
        return type(output)(**{name: _without_rows(each) for name, each in output.items()})
    return type(output)(map(_without_rows, output)) if isinstance(output, tuple | list) else output


class PackedDecoder(Wrapped):
    def __init__(
        self, module: Any, layers: list[Any], share_prefixes: bool, is_causal: bool
    ) -> None:
        super().__init__(module)
        self.layers = [WrappedAttention(layer) for layer in layers]
        self.share_prefixes, self.is_causal, self.is_on = share_prefixes, is_causal, True
        self.counts: Counter[str] = Counter()
        found = inspect.signature(type(module).forward).parameters.values()
        self.names = [each.name for each in found if each.kind is each.POSITIONAL_OR_KEYWORD][1:]
        module._packing = self

    def remove(self) -> None:
        self.is_on = False  # for the case that another library has wrapped this since
        del self.module._packing
        for layer in self.layers:
            layer.remove()
        super().remove()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(self.names, args, strict=False)), **kwargs}
        if self.is_on and (stand_in := one_token_for_no_rows(given)) is not None:
            return _without_rows(self(**stand_in))
        planned = self._plan(given) if self.is_on and not _needs_cache(given) else None
        if planned is None:
            return self.__wrapped__(*args, **kwargs)
        call, row = planned
        config, arguments = self.module.config, call.arguments(row)
        as_dict = arguments.pop("return_dict", None)
        wants_cache = arguments.get("use_cache") is None and self._caches_by_default()
        arguments.update(return_dict=True)
        if "use_cache" in self.names:
            arguments.update(use_cache=False)
        with _noise_as_padded(self.module.get_input_embeddings(), len(row) / call.shape[1]):
            output = self._run(arguments, row)
        output = self._unpacked(output, call, row, wants_cache)
        return output if (config.return_dict if as_dict is None else as_dict) else output.to_tuple()

    def _caches_by_default(self) -> bool:
        module = self.module
        recomputes = module.training and getattr(module, "gradient_checkpointing", False)
        return (
            self.is_causal
            and getattr(module.config, "use_cache", False)
            and not (recomputes and torch.is_grad_enabled())
        )

    def _run(self, arguments: dict[str, Any], row: Row) -> Any:
        config, device = self.module.config, row.sources.device
        if uses_flash(config) and row.key_tokens is None:
            ends = torch.tensor(np.cumsum([0, *row.keys]), dtype=torch.int32, device=device)
            arguments.update(cu_seq_lens_q=ends, cu_seq_lens_k=ends)
            return self.__wrapped__(
                **arguments, max_length_q=max(row.keys), max_length_k=max(row.keys)
            )
        # A mask of ones keeps transformers from looking for samples in the positions.
        ones = torch.ones(1, len(row), dtype=torch.long, device=device)
        with attending_to(row, config):
            return self.__wrapped__(**arguments, attention_mask=ones)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _plan(self, given: dict[str, Any]) -> tuple[Call, Row] | None:
        """None if the call is to run as it is."""
        if given.get("output_attentions", self.module.config.output_attentions):
            return None
        declared = {name: given.pop(name) for name in self.names if name in given}
        if declared.get("input_ids") is None and declared.get("inputs_embeds") is None:
            return None
        if cause := why_not(self.module, declared):
            warnings.warn(f"this call runs unpacked, because it has {cause}", stacklevel=2)
            return None

        call = read_call(
            self.module, declared, given, self.is_causal and given.get("is_causal") is not False
        )
        samples, row = call.samples, None
        if len(samples.places):
            may_share = self.share_prefixes and given.get("is_causal") is not False
            traits = call.traits() if may_share else []
            row = plan_row(samples, traits, call.positions.device, self._farthest_padding(call))
            # A collated row of one sample may still need other positions, as RoBERTa's does.
            is_plain = len(samples.offsets) - 1 == call.shape[0] and "cu_seq_lens_q" not in given
            if is_plain and len(row) >= samples.size:
                row = None
        computed = samples.size if row is None else len(row)
        self.counts.update(padded=samples.size, real=len(samples.places), computed=computed)
        return None if row is None else (call, row)

    def _farthest_padding(self, call: Call) -> int | None:
        """Some rotary embeddings scale by the highest position in the batch, padding included."""
        rope = str(getattr(self.module.config, "rope_parameters", ""))
        if "dynamic" not in rope and "longrope" not in rope:
            return None
        highest = call.positions.reshape(call.samples.size, -1).amax(dim=1).cpu().numpy()
        return int(highest.argmax()) if highest.max() > highest[call.samples.places].max() else None

    def _unpacked(self, output: Any, call: Call, row: Row, wants_cache: bool) -> Any:
        def unpack(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return type(value)(map(unpack, value))
            if value is None:
                return None
            if torch.is_tensor(value) and value.ndim > 2 and value.shape[:2] == (1, len(row)):
                spread = row.scatter(value.squeeze(0))
                if spread.requires_grad and len(call.samples.places) < call.samples.size:
                    _watch_padding(spread, row)
                return spread.view(*call.shape, *value.shape[2:])
            if torch.is_tensor(value) and value.ndim == 2 and len(value) == len(row):
                return row.scatter(value)  # a router's logits
            raise PackingError(
                f"{type(self.module).__name__} has an output that is not one a token"
            )

        fields = {name: unpack(value) for name, value in output.items() if name != "pooler_output"}
        if "pooler_output" in output:
            fields["pooler_output"] = self.module.pooler(fields["last_hidden_state"])
        if wants_cache:
            known = {field.name for field in dataclasses.fields(output)}
            fields.update({name: NoCache() for name in _CACHES if name in known})
        return type(output)(**fields)
