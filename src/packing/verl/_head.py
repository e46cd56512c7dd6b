"""Reads verl's micro-batches as rows, and runs verl's own head on regrouped ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from verl.utils import tensordict_utils as tu
from verl.utils.model import extract_multi_modal_inputs

from packing._core.types import Int64s
from packing.torch._batch.names import TOKEN_KINDS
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
    kept: Any = None
    copies: Any = None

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
        self._position_axes = (
            data["position_ids"].values().shape[:-1] if data["position_ids"].dim() > 2 else ()
        )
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
            kinds = enumerate(self._placeholders, 1)
            columns[TOKEN_KINDS] = np.sum([kind * (ids.numpy() == x) for kind, x in kinds], axis=0)
        read = np.arange(len(ids)) if self._reads is None else self._reads(call).cpu().numpy()
        labels = self._labels(call, ids.numpy(), edges)
        joined = Row(columns=columns, sources=read, targets={TARGETS: labels[read]}, media={})
        rows = map(joined.cut, edges, edges[1:])
        return list(map(self._with_media, rows, call.get("multi_modal_inputs", [None] * len(call))))

    def _with_media(self, row: Row, inputs: object) -> Row:
        if not (media := extract_multi_modal_inputs([inputs])):
            return row
        if self._placeholders:
            media = {name: each for name, each in media.items() if name != "images_seqlens"}
        tokens = row.columns.keys() & {"input_ids", TOKEN_KINDS}
        (found,) = read_rows(
            media | {x: torch.from_numpy(row.columns[x][None]) for x in tokens}, {}
        )
        columns = row.columns | {k: v for k, v in found.columns.items() if k not in row.columns}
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
            name: each
            for name, each in batch.items()
            if name not in (*_POSITIONS[1:], _TEMPERATURE)
        }
        if _POSITIONS[-1] in batch:
            given["position_ids"] = torch.stack([batch[name] for name in _POSITIONS])
        elif "position_ids" not in batch:  # an audit's rows of text
            ids = batch["input_ids"]
            columns = torch.arange(ids.shape[1], device=ids.device)
            given["position_ids"] = columns.repeat(*self._position_axes, len(ids), 1)
            given |= self._smallest_image(ids) if self._placeholders else {}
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
        temperatures = temperatures if len(temperatures) else np.ones(1).view(np.int64)
        scoring = _Distinct(
            model=self.inner,
            shape=ids.shape,
            sources=sources,
            targets=torch.from_numpy(targets[TARGETS]).to(ids.device),
            by_target=True,
            keys=np.stack([targets[TARGETS], temperatures]),
            labels=ids.new_empty(0),
        )
        given |= {TARGETS: scoring.labels} if self._settings["use_fused_kernels"] else {}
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
        return {name: each.values()[copies] for name, each in found.items()}

    def alone(self, rows: Sequence[Row], device: torch.device) -> Values:
        """The values for one micro-batch, run by itself."""
        found = self.run(join(rows, self.pad_id, device), rows, False)
        return {name: each[: sum(len(x.sources) for x in rows)] for name, each in found.items()}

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
            return {name: each.values() for name, each in output.items()}

        return by_verl, lambda: whole.alone(whole.rows(call), device)

    def nested(self, call: Call, rows: Sequence[Row], values: Values) -> Values:
        """The outputs as verl's losses take them. Those that are not needed are zeros."""
        ids = call["input_ids"]
        sizes = [len(row.columns["input_ids"]) for row in rows]
        if self._reads is not None:
            read = np.concatenate(
                [x.sources + at for x, at in zip(rows, np.cumsum([0, *sizes]), strict=False)]
            )
            places = torch.from_numpy(read).to(ids.device)
            values = {
                k: v.new_zeros(sum(sizes)).index_copy(0, places, v) for k, v in values.items()
            }
        nested = torch.nested.nested_tensor_from_jagged
        return {name: nested(each, ids.offsets()) for name, each in values.items()}
