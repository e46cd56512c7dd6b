"""How each kind of head runs on regrouped rows, and what it then answers to a trainer's own call.

A head's values have one entry for each target, in the order of the rows, or one for each row.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from packing._core.types import Int64s
from packing.torch._model.core.inspection import outermost, pad_id_of
from packing.torch._model.core.sharding import find_ddp, is_sharded
from packing.torch._model.core.state import find_packing, reading
from packing.torch._model.heads.pooling import pooled_logits
from packing.torch._model.heads.routers import router_loss, router_totals
from packing.torch._model.heads.scoring import Scoring, score
from packing.torch._step.rows import TARGETS, Row, Unsupported, read_rows

Values = dict[str, Tensor]
Call = Mapping[str, Any]
Way = Callable[[], Values]  # to compute a call's values
BY_ROW = ("logits", "router")  # the values that have one entry for each row


class Head:
    """`model` is the one to call, in all its wrappers."""

    def __init__(self, model: Module) -> None:
        self.model = model
        self.inner = outermost(model)
        self.config = self.inner.config.get_text_config()
        self.pad_id = pad_id_of(self.inner)
        self.ddp = find_ddp(model)
        self.is_sharded = is_sharded(model)

    def arguments(self, batch: Call) -> Call:
        """The model's arguments, for joined rows."""
        return batch

    def rows(self, call: Call) -> list[Row]:
        raise NotImplementedError

    def run(self, batch: dict[str, Any], rows: Sequence[Row], routes: bool) -> Values:
        """The values for `rows`, joined as `batch`. The first has a gradient."""
        raise NotImplementedError

    def answer(self, call: Call, values: Values) -> Any:
        """What the model would return for `call`. With no values, something of the same form."""
        raise NotImplementedError

    def form_of(self, call: Call) -> tuple[object, ...]:
        """Calls of one form need one audit. All ranks get the same, whatever their rows."""
        names = []
        for name, value in call.items():
            is_for_loss = name in ("labels", TARGETS, "num_items_in_batch") and value is not None
            if is_for_loss or isinstance(value, bool):
                names.append(name)
        return tuple(sorted(names))

    def in_both_ways(self, call: Call, device: torch.device) -> tuple[Way, Way] | None:
        """For the audit of a framework's own head: its way to a call's values, and then ours."""
        return None

    def routes(self, call: Call) -> bool:
        """Whether the call has a router loss."""
        return False


class ScoreHead(Head):
    """A classifier, whose loss is the trainer's."""

    def rows(self, call: Call) -> list[Row]:
        rows = read_rows(call, {})
        if self.config.pad_token_id != self.pad_id or len(rows) != len(call["input_ids"]):
            raise Unsupported("its model has no pad_token_id, or its rows hold several samples")
        pooled = call["input_ids"] != self.pad_id
        if (mask := call.get("attention_mask")) is not None and (pooled & (mask == 0)).any():
            raise Unsupported("it pads with another token than the model's pad_token_id")
        return rows

    def run(self, batch: dict[str, Any], rows: Sequence[Row], routes: bool) -> Values:
        return {"logits": pooled_logits(self.model, batch)}

    def answer(self, call: Call, values: Values) -> Any:
        from transformers.modeling_outputs import SequenceClassifierOutput

        ids = call["input_ids"]
        nothing = ids.new_zeros(len(ids), self.inner.config.num_labels, dtype=torch.float32)
        return SequenceClassifierOutput(logits=values.get("logits", nothing))


class LanguageHead(Head):
    def rows(self, call: Call) -> list[Row]:
        name = "labels" if call.get(TARGETS) is None else TARGETS
        shape = getattr(call.get(name), "shape", None)
        if shape is None or shape != getattr(call.get("input_ids"), "shape", None):
            raise Unsupported("its batches have no labels with the shape of input_ids")
        rows = read_rows(call, targets_of(call))
        packing = find_packing(self.inner)
        reads_padding = any(map(Row.unattended, rows))
        if reads_padding and not (packing and packing.zeroes_left_padding(self.config)):
            raise Unsupported("it has labels that are predicted from padding")
        return rows

    def routes(self, call: Call) -> bool:
        asked = call.get("output_router_logits")
        return bool(getattr(self.config, "output_router_logits", False) if asked is None else asked)

    def _loss(
        self, call: Call, values: Values, count: int | Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The mean loss over `count` labels with any router loss in it, and the latter."""
        loss = -values["log_probs"].sum() / count
        aux = None
        if self.routes(call):
            aux = loss.new_zeros(())
            if "router" in values:
                aux = router_loss(values["router"], self.config.num_experts_per_tok)
            loss = loss + self._router_weight() * aux
        return loss, aux

    def _router_weight(self) -> float:
        return float(getattr(self.config, "router_aux_loss_coef", 0.0))

    def _reading(self, batch: Call, sources: Int64s) -> AbstractContextManager[None]:
        """Tells the decoder which outputs are read, since some may be those of padding."""
        read = torch.zeros(batch["input_ids"].shape, dtype=torch.bool)
        read.view(-1)[sources] = True
        return reading(read)

    def _router(self, scoring: Scoring, batch: Call) -> Values:
        if not scoring.router_logits:
            return {}
        chosen = self.config.num_experts_per_tok
        real = batch["attention_mask"] != 0
        return {"router": router_totals(scoring.router_logits, scoring.tokens, real, chosen)}


class CausalHead(LanguageHead):
    """A causal model's own head and loss."""

    def run(self, batch: dict[str, Any], rows: Sequence[Row], routes: bool) -> Values:
        sources, targets = flat_targets(rows, batch["input_ids"].shape[1])
        wanted = torch.from_numpy(targets[TARGETS]).to(batch["input_ids"].device, non_blocking=True)
        given = {**batch, "use_cache": False, **({"output_router_logits": True} if routes else {})}
        with self._reading(batch, sources):
            scoring, scores = score(self.model, given, sources, wanted)
        return {"log_probs": scores[0], **self._router(scoring, batch)}

    def _router_weight(self) -> float:
        """The model copies it from its config, and then reads its own copy."""
        return float(getattr(self.inner, "router_aux_loss_coef", super()._router_weight()))

    def answer(self, call: Call, values: Values) -> Any:
        if not values:
            device = next(filter(torch.is_tensor, call.values())).device
            return {"loss": torch.zeros((), device=device)}
        count = call.get("num_items_in_batch")
        count = len(values["log_probs"]) if count is None else count
        return {"loss": self._loss(call, values, count)[0]}


def targets_of(call: Call) -> dict[str, Tensor]:
    """The labels and any supports, by the column that predicts them."""
    shift = int(call.get(TARGETS) is None)
    found = {TARGETS: call["labels" if shift else TARGETS], "support_ids": call.get("support_ids")}
    return {name: values[:, shift:] for name, values in found.items() if values is not None}


def flat_targets(rows: Sequence[Row], width: int) -> tuple[Int64s, dict[str, Int64s]]:
    """All targets, and their sources in the flattened batch. There is at least one."""
    sources = np.concatenate([at * width + row.sources for at, row in enumerate(rows)])
    targets = {name: _joined([row.targets[name] for row in rows]) for name in rows[0].targets}
    if len(sources):
        return sources, targets
    # The head must still run, since other ranks wait for its gradient.
    zeros = {name: np.zeros((1, *values.shape[1:]), np.int64) for name, values in targets.items()}
    return np.flatnonzero(rows[0].columns["attention_mask"])[:1], zeros


def _joined(parts: list[Int64s]) -> Int64s:
    """Each batch pads its sets of candidates with -1, to a width of its own."""
    if parts[0].ndim > 1:
        width = max(part.shape[1] for part in parts)
        parts = [
            np.pad(part, ((0, 0), (0, width - part.shape[1])), constant_values=-1) for part in parts
        ]
    return np.concatenate(parts)
