"""A decoder's `forward`: pack the inputs, run one row, and unpack the outputs.

Under `torch.compile`, only the decoder's own code is traced, and a call with a cache.
"""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from packing import PackingError
from packing.torch._batch.samples import one_token_for_no_rows, tokens_of
from packing.torch._model.attention.deferred import padding_of, replaced, requests_in
from packing.torch._model.attention.mask import PackedMask
from packing.torch._model.attention.switch import AttentionCall, attending_to
from packing.torch._model.checks.left_padding import ignores_left_padding
from packing.torch._model.checks.trial import try_at_first_call
from packing.torch._model.core.families import neftune_as_padded
from packing.torch._model.core.mixer_layout import MixerLayout
from packing.torch._model.core.packed_row import repad, select
from packing.torch._model.core.patching import close, patch_layer
from packing.torch._model.core.state import (
    CACHES,
    LAYOUT,
    NoCache,
    StateChooser,
    by_name,
    is_generating,
    open_call,
)
from packing.torch._model.core.types import Arguments, Model
from packing.torch._model.forward.prefill import may_be_prefill, prefill
from packing.torch._model.forward.row_plan import RowPlan, is_collated, plan_call
from packing.torch._model.mixers.layers import laid_out


def decoder_forward(decoder: Model, /, *args: Any, **kwargs: Any) -> Any:
    packing = vars(decoder).get("_packing")
    given = by_name(decoder, args, kwargs)
    if packing is None or not packing.is_on or tokens_of(given) is None:
        return decoder._unpacked_forward(*args, **kwargs)
    if is_generating(given):
        if may_be_prefill(decoder, given):
            return prefill(decoder, given)
        return decoder._unpacked_forward(*args, **kwargs)
    return _run(decoder, given)


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator, no-untyped-call]
def _run(decoder: Model, given: Arguments) -> Any:
    if decoder._packing.caller.is_other_thread:
        return decoder._unpacked_forward(**given)
    this = _DecoderPass(decoder, given)
    try:
        output = decoder._unpacked_forward(**this.arguments)
    finally:
        close(this.stack)
    return this.unpacked(output)


class _DecoderPass:
    """The decoder's part of a call: from planning until its outputs are padded again."""

    plan: RowPlan | None
    arguments: Arguments

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __init__(self, decoder: Model, given: Arguments) -> None:
        for layer, forward in decoder._packing.layers.items():
            patch_layer(layer, forward)
        with contextlib.ExitStack() as stack:
            self.decoder = decoder
            self.call = stack.enter_context(open_call(decoder._packing))
            self._plan(decoder, given)
            if self.plan is not None:
                self._begin(self.plan, stack)
            if self.call.scoring is not None or self.call.pools:
                self.arguments = {**self.arguments, "return_dict": True}
            self.stack = stack.pop_all()

    def _plan(self, decoder: Model, given: Arguments) -> None:
        self.call.deferral.close()
        given = {**given, **self.call.withheld}
        self.call.withheld = {}
        if decoder._packing.needs_trial:
            try_at_first_call(decoder, tokens_of(given).device)
        if decoder._packing.ignores_left_padding is None and decoder._packing.share_prefixes:
            found = ignores_left_padding(decoder, tokens_of(given).device)
            decoder._packing.ignores_left_padding = found
        self.masks = given.get("attention_mask")
        padding = padding_of(self.masks, decoder.config._attn_implementation)
        if padding is not self.masks:
            given = {**given, "attention_mask": padding}
        stand_in = one_token_for_no_rows(given)
        self.is_empty = stand_in is not None
        if stand_in:
            self.masks = None
        self.given = self.arguments = {**self.call.boundaries, **(stand_in or given)}
        self.plan = plan_call(decoder, self.given, self.call, requests_in(self.masks))
        if self.plan is None and requests_in(self.masks):
            name = decoder.config._attn_implementation or "eager"
            masks = replaced(
                self.masks, lambda request: request.fulfilled(name), lambda other: other
            )
            self.arguments = {**self.given, "attention_mask": masks}
        if self.plan is None and self.call.caches:
            self.arguments = {**self.arguments, "use_cache": True}
        self.call.row = None if self.plan is None else self.plan.row

    def _begin(self, plan: RowPlan, stack: contextlib.ExitStack) -> None:
        self.arguments = {**plan.inputs.arguments(plan.row), "return_dict": True}
        if "use_cache" in self.decoder._argument_names:
            self.arguments["use_cache"] = False
        samples = plan.inputs.samples
        lengths = self.given.get("seq_lengths", samples.lengths)
        width = int(lengths.max()) if is_collated(self.given, samples) and len(lengths) else 0
        stretch = len(plan.row) / (width or samples.shape[1])
        config = self.decoder.config
        packing = self.decoder._packing
        masks = None
        name = config._attn_implementation or "eager"
        if plan.seen:
            masks = replaced(
                self.masks,
                lambda request: PackedMask(plan.row, config, name, plan.seen[request]),
                lambda _: None,
            )
        if isinstance(masks, dict):
            self.arguments["attention_mask"] = masks
            masks = None
        layout = MixerLayout(plan.row, name) if packing.mixers or packing.attends_by_paths else None
        if layout is not None:
            self.arguments[LAYOUT] = layout
            stack.enter_context(laid_out(packing, layout))
        paths = layout if packing.attends_by_paths else None
        attention = AttentionCall(row=plan.row, implementation=name, mask=masks, paths=paths)
        stack.enter_context(attending_to(attention, config))
        stack.enter_context(neftune_as_padded(self.decoder.get_input_embeddings(), stretch))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def unpacked(self, output: Any) -> Any:
        if self.call.scoring is not None:
            return self._scored(self.call.scoring, output)
        if self.call.pools and self.call.read is not None:
            places = self.call.read.flatten().nonzero()[:, 0]
            places = places if self.plan is None else self.plan.row.inverse[places]
            states = select(output.last_hidden_state.flatten(0, 1), places)
            return type(output)(last_hidden_state=states[:, None])
        if self.plan is not None:
            fields = self._fields(self.plan, output)
            if "pooler_output" in output:
                fields["pooler_output"] = self.decoder.pooler(fields["last_hidden_state"])
            if self._would_cache():
                known = {field.name for field in dataclasses.fields(output)}
                fields.update({name: NoCache() for name in CACHES if name in known})
            output = type(output)(**fields)
            as_dict = self.given.get("return_dict")
            if not (self.decoder.config.return_dict if as_dict is None else as_dict):
                output = output.to_tuple()
        return _without_rows(output) if self.is_empty else output

    def _scored(self, scoring: StateChooser, output: Any) -> Any:
        """Only the states that predict a target. The routers' logits stay packed, too."""
        scoring.router_logits = output.get("router_logits")
        states = scoring.choose(output.last_hidden_state, self.call.row)
        return type(output)(last_hidden_state=states)

    def _fields(self, plan: RowPlan, output: Any) -> Arguments:
        """The outputs in the padded shape."""
        if self.call.has_head and not self.is_empty:
            self.decoder._packing.head_skips = True
        names = [name for name in output if name != "pooler_output"]
        return {name: self._spread(plan, output[name]) for name in names}

    def _spread(self, plan: RowPlan, value: Any) -> Any:
        """`[1, tokens, ...]` to `[B, T, ...]`, and a router's `[tokens, n]` to `[B * T, n]`."""
        row = plan.row
        if isinstance(value, tuple | list):
            return type(value)(self._spread(plan, item) for item in value)
        if value is None:
            return None
        if torch.is_tensor(value) and value.ndim > 2 and value.shape[:2] == (1, len(row)):
            spread = repad(value.squeeze(0), row.inverse)
            return spread.view(*row.samples.shape, *value.shape[2:])
        if torch.is_tensor(value) and value.ndim == 2 and len(value) == len(row):
            return repad(value, row.inverse)
        raise PackingError(f"{type(self.decoder).__name__} has an output that is not per token")

    def _would_cache(self) -> bool:
        decoder = self.decoder
        recomputes = decoder.training and getattr(decoder, "gradient_checkpointing", False)
        is_default = self.given.get("use_cache") is None
        return (
            (self.call.caches or (is_default and getattr(decoder.config, "use_cache", False)))
            and decoder._packing.is_causal
            and not (recomputes and torch.is_grad_enabled())
        )


def _without_rows(output: Any) -> Any:
    if torch.is_tensor(output):
        return output[:0]
    if isinstance(output, Mapping):
        return type(output)(**{name: _without_rows(value) for name, value in output.items()})
    return type(output)(map(_without_rows, output)) if isinstance(output, tuple | list) else output
