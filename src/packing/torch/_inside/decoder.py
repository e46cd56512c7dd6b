"""The wrapper around a decoder's `forward`."""

import dataclasses
import inspect
import warnings
from collections import Counter
from typing import Any

import numpy as np
import torch

from packing import PackingError
from packing.torch._inside.inputs import Call, read_call, why_not
from packing.torch._inside.row import Row, plan_row
from packing.torch._inside.switch import Wrapped, WrappedAttention, attending_to

_CACHES = ("cache", "past_key_values")


class NoCache:
    """What a packed call gives for a cache. With None, decoding would go on from nothing."""


def uses_flash(config: Any) -> bool:
    return "flash" in (config._attn_implementation or "")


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
        planned = self._plan(args, kwargs) if self.is_on else None
        if planned is None:
            return self.__wrapped__(*args, **kwargs)
        call, row = planned
        config, arguments = self.module.config, call.arguments(row)
        as_dict = arguments.pop("return_dict", None)
        wants_cache = arguments.get("use_cache") is None and getattr(config, "use_cache", False)
        arguments.update(return_dict=True)
        if "use_cache" in self.names:
            arguments.update(use_cache=False)
        if uses_flash(config) and row.key_tokens is None:
            ends = torch.tensor(
                np.cumsum([0, *row.keys]), dtype=torch.int32, device=row.sources.device
            )
            arguments.update(cu_seq_lens_q=ends, cu_seq_lens_k=ends)
            output = self.__wrapped__(
                **arguments, max_length_q=max(row.keys), max_length_k=max(row.keys)
            )
        else:
            # A mask of ones keeps transformers from looking for samples in the positions.
            ones = torch.ones(1, len(row), dtype=torch.long, device=row.sources.device)
            with attending_to(row, config):
                output = self.__wrapped__(**arguments, attention_mask=ones)
        output = self._unpacked(output, call, row, wants_cache and self.is_causal)
        return output if (config.return_dict if as_dict is None else as_dict) else output.to_tuple()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, Row] | None:
        """None if the call is to run as it is."""
        given = {**dict(zip(self.names, args, strict=False)), **kwargs}
        caches = [cache for name in _CACHES if (cache := given.pop(name, None)) is not None]
        if any(isinstance(cache, NoCache) for cache in caches):
            raise PackingError(
                "a packed call keeps no cache; pass use_cache=True to each call that needs one"
            )
        if (
            caches
            or given.get("use_cache")
            or given.get("output_attentions", self.module.config.output_attentions)
        ):
            return None
        declared = {name: given.pop(name) for name in self.names if name in given}
        if declared.get("input_ids") is None and declared.get("inputs_embeds") is None:
            return None
        if cause := why_not(declared):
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
            if len(row) >= samples.size and len(samples.offsets) - 1 == call.shape[0]:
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
                return row.scatter(value.squeeze(0)).view(*call.shape, *value.shape[2:])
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
