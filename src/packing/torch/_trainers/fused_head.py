"""Runs TRL's fused head on regrouped rows.

From 1.15, TRL's trainers call their model with `fused_lm_head=True`. They get log-probabilities and
entropies, and no logits. We keep that head, and give it only the hidden states that predict a
target. Rows that share a prompt and begin their response alike need such a state only once.
"""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from packing._core.types import Int64s
from packing.torch._batch.moving import HOST
from packing.torch._batch.names import IGNORED
from packing.torch._batch.samples import read_samples
from packing.torch._model.core.patching import overriding
from packing.torch._model.core.state import find_packing
from packing.torch._model.heads.scoring import Scoring
from packing.torch._step.heads import Call, LanguageHead, Values, flat_targets, targets_of
from packing.torch._step.rows import TARGETS, Row, join, origins_of

_FUSED = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
# TRL's head works in a buffer of up to `_TILE_TARGETS` by the words that this name gives.
_TILE_WORDS = "_CHUNKED_LOGPROB_CHUNK_SIZE"
_TILE_TARGETS = 4096
_LEAST_WORDS = 1024


class FusedHead(LanguageHead):
    """TRL's head. It gets each distinct pair of a position and its target once."""

    _most_targets = 1  # in one of the trainer's own calls

    def rows(self, call: Call) -> list[Row]:
        rows = super().rows(call)
        self._most_targets = max(self._most_targets, sum(len(row.sources) for row in rows))
        return rows

    def run(self, batch: dict[str, Any], rows: Sequence[Row], routes: bool) -> Values:
        sources, targets = flat_targets(rows, batch["input_ids"].shape[1])
        kept, copies = self._distinct(rows, sources, targets)
        device = batch["input_ids"].device
        given: dict[str, Any] = {
            name: torch.from_numpy(target[kept][None]).to(device, non_blocking=True)
            for name, target in targets.items()
        }
        scoring = Scoring(
            model=self.inner,
            shape=batch["input_ids"].shape,
            sources=sources[kept],
            targets=given[TARGETS][0],
            by_target=True,
        )
        if routes:
            given["output_router_logits"] = True
        with self._reading(batch, sources), scoring.announced(), self._tiled(len(scoring.sources)):
            output = self.model(**batch, **given, fused_lm_head=True)
        if isinstance(copies, np.ndarray):
            copies = torch.from_numpy(copies).to(output.log_probs.device, non_blocking=True)
        values = {name: output[name][0, copies] for name in _FUSED if name in output}
        return {**values, **self._router(scoring, batch)}

    def _tiled(self, targets: int) -> contextlib.AbstractContextManager[None]:
        """More targets get fewer words at a time, so that the buffer is no larger than it was."""
        module = sys.modules["trl.trainer.utils"]
        words = getattr(module, _TILE_WORDS, 0)
        room = self._most_targets * min(words, self.config.vocab_size)
        while words > _LEAST_WORDS and words * min(targets, _TILE_TARGETS) > room:
            words //= 2
        return overriding(module, **{_TILE_WORDS: words})

    def alone(self, call: Call) -> Values:
        """The values for one call, run by itself."""
        rows = self.rows(call)
        packing = find_packing(self.inner)
        batch = join(rows, self.pad_id, call["input_ids"].device)
        if packing is not None:
            packing.counts["padded"] += call["input_ids"].numel() - batch["input_ids"].numel()
        count = sum(len(row.sources) for row in rows)
        return {name: value[:count] for name, value in self.run(batch, rows, False).items()}

    def _distinct(
        self, rows: Sequence[Row], sources: Int64s, targets: dict[str, Int64s]
    ) -> tuple[Any, Any]:
        """The first of each set of equal targets, and each target's place among those."""
        packing = find_packing(self.inner)
        if not (packing and packing.share_prefixes) or any(map(Row.unattended, rows)):
            return slice(None), slice(None)
        batch = join([row.without_media() for row in rows], self.pad_id, HOST)
        keys = list(batch.values())
        keys.append(origins_of(rows))
        if "position_ids" not in batch:
            keys.append(torch.arange(keys[0].shape[1]).expand(keys[0].shape))
        samples = read_samples(batch, is_causal=True)
        tokens = samples.merged(keys).inverse[samples.indices.searchsorted(sources)]
        pairs = tokens << 32 | targets[TARGETS]
        _, kept, copies = np.unique(pairs, return_index=True, return_inverse=True)
        if all(np.array_equal(target[kept][copies], target) for target in targets.values()):
            return kept, copies
        return slice(None), slice(None)

    def answer(self, call: Call, values: Values) -> Any:
        from trl.trainer.utils import FusedCausalLMOutput

        mask = targets_of(call)[TARGETS] != IGNORED
        if not values:
            values = {name: torch.zeros(int(mask.sum()), device=mask.device) for name in _FUSED}
            values["is_top1"] = values["is_top1"].bool()
        fields: dict[str, Any] = {
            name: values[name].new_zeros(mask.shape).masked_scatter(mask, values[name])
            for name in _FUSED
            if name in values
        }
        count = call.get("num_items_in_batch")
        loss, aux = self._loss(call, values, mask.sum().clamp(min=1) if count is None else count)
        return FusedCausalLMOutput(loss=loss, label_mask=mask, aux_loss=aux, **fields)
