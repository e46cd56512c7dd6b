"""Reads verl's micro-batches as rows, and runs verl's own head on regrouped ones.

verl's batches are nested tensors with no padding, and its head gives a log-probability for every
token. We hand that head one row of only the tokens that the loss reads, each distinct one once. Its
results are then spread back into the nested form that the loss expects.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from verl.utils import tensordict_utils as tu
from verl.utils.model import extract_multi_modal_inputs

from packing._core.types import Int64s
from packing.torch._batch.names import IMAGE, TOKEN_KINDS, VIDEO
from packing.torch._model.core.packed_row import PackedRow
from packing.torch._model.heads.scoring import Scoring
from packing.torch._step.heads import Call, Head, Values, Way, flat_targets
from packing.torch._step.rows import TARGETS, Row, Unsupported, join, read_rows

_POSITIONS = ("position_ids", "time", "height", "width")  # verl's axes, for a model with images
# As the bits of a float64. It is a column, since rows that differ in it share no logits.
_TEMPERATURE = "temperature"
_OUTPUTS = ("calculate_entropy", "calculate_sum_pi_squared", "use_fused_kernels")


def setting(data: Call, name: str, default: Any = False) -> Any:
    return tu.get_non_tensor_data(data=data, key=name, default=default)


@dataclass(kw_only=True, eq=False)
class _Distinct(Scoring):
    """Hands the head each distinct pair of a packed token and its target once."""

    keys: Int64s  # `[fields, targets]`
    labels: Tensor  # filled when the pairs are known, before a fused head reads it
    kept: Int64s = field(init=False)  # the first target of each distinct pair
    copies: Int64s = field(init=False)  # by target: its place among those

    def choose(self, hidden: Tensor, row: PackedRow | None = None) -> Tensor:
        tokens = self.sources if row is None else row.inverse.cpu().numpy()[self.sources]
        order = np.lexsort([*self.keys, tokens])
        is_first = np.diff(np.vstack([self.keys, tokens])[:, order], prepend=-1).any(axis=0)
        self.kept = order[is_first]
        self.copies = np.empty_like(order)
        self.copies[order] = is_first.cumsum() - 1
        self.sources = self.sources[self.kept]
        self.labels.set_(self.targets[self.kept][None])  # type: ignore[call-overload]
        return super().choose(hidden, row)


class VerlHead(Head):
    """For one batch, `data`. A call is one of verl's micro-batches.

    Args:
        reads: the indices of a micro-batch's tokens whose outputs are needed. None is for all.
    """

    def __init__(self, engine: Any, data: Call, reads: Callable[[Call], Tensor] | None) -> None:
        super().__init__(engine.module)
        self._engine = engine
        self._reads = reads
        self._data = data
        positions = data["position_ids"]
        self._position_axes = positions.values().shape[:-1] if positions.dim() > 2 else ()
        self._settings = {name: setting(data, name) for name in _OUTPUTS}
        self._temperature = None if torch.is_tensor(data[_TEMPERATURE]) else data[_TEMPERATURE]
        # verl patches the `forward` of the models whose images are laid out as Qwen's are.
        is_patched = type(self.inner.base_model).forward.__module__.startswith("verl.")
        names = ("image_token_id", "video_token_id") if is_patched else ()
        self._placeholders = [getattr(self.inner.config, name, None) for name in names]

    def rows(self, call: Call) -> list[Row]:
        ids = call["input_ids"].values().cpu().long()
        edges = call["input_ids"].offsets().cpu().numpy()
        positions = call["position_ids"].values().cpu().long().numpy()
        if positions.shape not in ((len(ids),), (len(_POSITIONS), len(ids))):
            raise Unsupported("its position_ids have a shape that we do not know")
        temperatures = torch.as_tensor(call[_TEMPERATURE], dtype=torch.float64).expand(len(call))
        columns = {
            "input_ids": ids.numpy(),
            "attention_mask": np.ones(len(ids), np.int64),
            _TEMPERATURE: temperatures.cpu().numpy().repeat(np.diff(edges)).view(np.int64),
            **dict(zip(_POSITIONS, positions.reshape(-1, len(ids)), strict=False)),
        }
        if self._placeholders:
            image_id, video_id = self._placeholders
            is_image = ids.numpy() == image_id
            is_video = ids.numpy() == video_id
            columns[TOKEN_KINDS] = IMAGE * is_image + VIDEO * is_video
        read = np.arange(len(ids)) if self._reads is None else self._reads(call).cpu().numpy()
        labels = self._labels(call, ids.numpy(), edges)
        joined = Row(columns=columns, sources=read, targets={TARGETS: labels[read]}, media={})
        rows = map(joined.cut, edges, edges[1:])
        return list(map(self._with_media, rows, call.get("multi_modal_inputs", [None] * len(call))))

    def _with_media(self, row: Row, inputs: object) -> Row:
        if not (media := extract_multi_modal_inputs([inputs])):
            return row
        if self._placeholders:
            media = {name: value for name, value in media.items() if name != "images_seqlens"}
        names = row.columns.keys() & {"input_ids", TOKEN_KINDS}
        tokens = {name: torch.from_numpy(row.columns[name][None]) for name in names}
        (found,) = read_rows(media | tokens, {})
        columns = dict(row.columns)
        for name, column in found.columns.items():
            columns.setdefault(name, column)
        return replace(row, columns=columns, media=found.media, origins=found.origins)

    def _labels(self, call: Call, ids: Int64s, edges: Int64s) -> Int64s:
        """verl rolls its ids, so that a row's last token has a label too."""
        labels = np.roll(ids, -1)
        lengths = np.diff(edges)
        if self._settings["use_fused_kernels"] and not setting(call, "use_remove_padding", True):
            pad_id = setting(call, "pad_token_id", 0)  # it rolls each padded row by itself
            labels[edges[1:] - 1] = np.where(lengths == lengths.max(), ids[edges[:-1]], pad_id)
        return labels

    def arguments(self, batch: Call) -> dict[str, Any]:
        """The model's arguments, for joined rows."""
        given = {
            name: value
            for name, value in batch.items()
            if name not in (*_POSITIONS[1:], _TEMPERATURE)
        }
        if _POSITIONS[-1] in batch:
            given["position_ids"] = torch.stack([batch[name] for name in _POSITIONS])
        elif "position_ids" not in batch:  # an audit's rows of text
            ids = batch["input_ids"]
            columns = torch.arange(ids.shape[1], device=ids.device)
            given["position_ids"] = columns.repeat(*self._position_axes, len(ids), 1)
            # A model whose vocabulary lacks the placeholder can have no images.
            if self._placeholders and self.inner.config.image_token_id < self.config.vocab_size:
                given |= self._smallest_image(ids)
        if self._settings["use_fused_kernels"]:
            given |= {_TEMPERATURE: self._temperature, "return_dict": True}
        return given

    def _smallest_image(self, ids: Tensor) -> dict[str, Tensor]:
        """One for the first row's last token, since verl's Qwen2-VL fails on text alone."""
        vision = self.inner.config.vision_config
        side = vision.spatial_merge_size
        size = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        ids = ids.clone()
        ids[0, -1] = self.inner.config.image_token_id
        return {
            "input_ids": ids,
            "pixel_values": torch.ones(side**2, size, device=ids.device),
            "image_grid_thw": ids.new_tensor([[1, side, side]]),
        }

    def run(self, batch: dict[str, Any], rows: Sequence[Row], routes: bool) -> Values:
        ids = batch["input_ids"]
        given = self.arguments(batch)
        sources, targets = flat_targets(rows, ids.shape[1])
        temperatures = np.concatenate([row.columns[_TEMPERATURE][row.sources] for row in rows])
        if not len(temperatures):  # the head then runs on one made-up target
            temperatures = np.ones(1).view(np.int64)
        scoring = _Distinct(
            model=self.inner,
            shape=ids.shape,
            sources=sources,
            targets=torch.from_numpy(targets[TARGETS]).to(ids.device),
            by_target=True,
            keys=np.stack([targets[TARGETS], temperatures]),
            labels=ids.new_empty(0),
        )
        if self._settings["use_fused_kernels"]:
            given[TARGETS] = scoring.labels
        with scoring.announced():
            output = self.model(**given, use_cache=False)

        for name in ("log_probs", "entropy"):
            # verl's Triton head gives flat values, and it would squeeze a single one away.
            if (values := getattr(output, name, None)) is not None and values.ndim == 1:
                setattr(output, name, values[None])

        temperatures = temperatures[scoring.kept].view(np.float64)
        described = {
            "input_ids_rmpad_rolled": scoring.labels[0],
            "temperature_rmpad": torch.from_numpy(temperatures).float().to(ids.device),
            "temperature_is_one": bool((temperatures == 1).all()),
            "pad_size": 0,
        }
        edges = ids.new_tensor([0, len(temperatures)])
        one_row = {"input_ids": torch.nested.nested_tensor_from_jagged(scoring.labels[0], edges)}
        data = tu.get_tensordict(one_row, self._settings)
        found = self._engine.prepare_model_outputs(output, described, data, None)
        copies = torch.from_numpy(scoring.copies).to(ids.device)
        return {name: value.values()[copies] for name, value in found.items()}

    def alone(self, rows: Sequence[Row], device: torch.device) -> Values:
        """The values for one micro-batch, run by itself."""
        found = self.run(join(rows, self.pad_id, device), rows, False)
        count = sum(len(row.sources) for row in rows)
        return {name: value[:count] for name, value in found.items()}

    def form_of(self, call: Call) -> tuple[object, ...]:
        return tuple(self._settings.values())

    def in_both_ways(self, call: Call, device: torch.device) -> tuple[Way, Way]:
        """On the two shortest rows. Any with media go first, since all ranks must run the tower."""
        whole = VerlHead(self._engine, self._data, None)
        rows = whole.rows(call)
        order = sorted(range(len(rows)), key=lambda row: (not rows[row].media, rows[row].width))
        call = tu.index_select_tensor_dict(call, order[:2])

        def by_verl() -> Values:
            output = self._engine.forward_step(call, None, forward_only=True)[1]["model_output"]
            return {name: value.values() for name, value in output.items()}

        return by_verl, lambda: whole.alone(whole.rows(call), device)

    def nested(self, call: Call, rows: Sequence[Row], values: Values) -> Values:
        """The outputs as verl's losses take them. Those that are not needed are zeros."""
        ids = call["input_ids"]
        if self._reads is not None:
            *starts, tokens = itertools.accumulate((row.width for row in rows), initial=0)
            read = [start + row.sources for start, row in zip(starts, rows, strict=True)]
            places = torch.from_numpy(np.concatenate(read)).to(ids.device)
            values = {
                name: value.new_zeros(tokens).index_copy(0, places, value)
                for name, value in values.items()
            }
        nested = torch.nested.nested_tensor_from_jagged
        return {name: nested(value, ids.offsets()) for name, value in values.items()}
