"""How each kind of head runs on regrouped rows, and what it then answers to a trainer's own call.

A head's values have one entry for each target, in the order of the rows, or one for each row.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packing._core.types import Int64s
from packing.torch._data.fields import IGNORED
from packing.torch._model.inputs import read_samples
from packing.torch._model.inspection import outermost
from packing.torch._model.routers import router_loss, router_totals
from packing.torch._model.row import plan_row
from packing.torch._model.scoring import SCORING, Scoring, score
from packing.torch._model.state import find_packing, reading
from packing.torch._trainers.steps.rows import TARGETS, Row, Unsupported, read_rows

Values = dict[str, Tensor]
Call = Mapping[str, Any]
BY_ROW = ("logits", "router")
_FUSED = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


class Head:
    """`model` is the one to call, in all its wrappers."""

    def __init__(self, model: Any) -> None:
        self.model, self.inner = model, outermost(model)
        self.config = self.inner.config.get_text_config()
        self.pad_id = max(getattr(self.config, "pad_token_id", None) or 0, 0)

    def rows(self, call: Call) -> list[Row]:
        raise NotImplementedError

    def run(self, batch: dict[str, Any], rows: Sequence[Row], routes: bool) -> Values:
        """The values for `rows`, joined as `batch`. The first has a gradient."""
        raise NotImplementedError

    def answer(self, call: Call, values: Values) -> Any:
        """What the model would return for `call`. With no values, something of the same form."""
        raise NotImplementedError

    def routes(self, call: Call) -> bool:
        """Whether the call has a router loss."""
        return False

    def check(self, call: Call, model: Any) -> None:
        """Raises `Unsupported` if `model` would answer such a call in another way than we do."""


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
        return {"logits": self.model(**batch, use_cache=False).logits}

    def answer(self, call: Call, values: Values) -> Any:
        from transformers.modeling_outputs import SequenceClassifierOutput

        ids = call["input_ids"]
        nothing = ids.new_zeros(len(ids), self.inner.config.num_labels, dtype=torch.float32)
        return SequenceClassifierOutput(logits=values.get("logits", nothing))


class _LanguageHead(Head):
    def rows(self, call: Call) -> list[Row]:
        name = "labels" if call.get(TARGETS) is None else TARGETS
        shapes = [getattr(call.get(each), "shape", None) for each in (name, "input_ids")]
        if shapes[0] is None or shapes[0] != shapes[1]:
            raise Unsupported("its batches have no labels with the shape of input_ids")
        rows = read_rows(call, _targets(call))
        packing = find_packing(self.inner)
        if any(map(Row.blind, rows)) and not (packing and packing.zeroes_left_padding(self.config)):
            raise Unsupported("it has labels that are predicted from padding")
        return rows

    def routes(self, call: Call) -> bool:
        asked = call.get("output_router_logits")
        return bool(getattr(self.config, "output_router_logits", False) if asked is None else asked)

    def _loss(self, call: Call, values: Values, count: Any) -> tuple[Tensor, Tensor | None]:
        """The mean loss over `count` labels with any router loss in it, and the latter."""
        loss, aux = -values["log_probs"].sum() / count, None
        if self.routes(call):
            aux = loss.new_zeros(())
            if "router" in values:
                aux = router_loss(values["router"], self.config.num_experts_per_tok)
            loss = loss + getattr(self.config, "router_aux_loss_coef", 0.0) * aux
        return loss, aux

    def _reading(self, batch: Call, sources: Int64s) -> Any:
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


class FusedHead(_LanguageHead):
    """TRL's head. It gets each distinct pair of a position and its target once."""

    def run(self, batch: dict[str, Any], rows: Sequence[Row], routes: bool) -> Values:
        sources, targets = _flat_targets(rows, batch["input_ids"].shape[1])
        kept, copies = self._distinct(batch, rows, sources, targets)
        device = batch["input_ids"].device
        given: dict[str, Any] = {
            name: torch.from_numpy(each[kept][None]).to(device) for name, each in targets.items()
        }
        scoring = Scoring(
            model=self.inner,
            shape=batch["input_ids"].shape,
            sources=sources[kept],
            targets=given[TARGETS][0],
            by_target=True,
        )
        given |= {"output_router_logits": True} if routes else {}
        token = SCORING.set(scoring)
        try:
            with self._reading(batch, sources):
                output = self.model(**batch, **given, fused_lm_head=True)
        finally:
            SCORING.reset(token)
        values = {name: output[name][0, copies] for name in _FUSED if name in output}
        return {**values, **self._router(scoring, batch)}

    def _distinct(
        self, batch: Call, rows: Sequence[Row], sources: Int64s, targets: dict[str, Int64s]
    ) -> tuple[Any, Any]:
        """The first of each set of equal targets, and each target's place among those."""
        packing = find_packing(self.inner)
        if not (packing and packing.share_prefixes) or any(
            row.media or row.blind() for row in rows
        ):
            return slice(None), slice(None)
        keys = [batch[name] for name in rows[0].columns]
        if "position_ids" not in batch:
            keys.append(torch.arange(keys[0].shape[1]).expand(keys[0].shape))
        none = sources[:0]
        tokens = plan_row(read_samples(batch, True), keys, "cpu", none, none).inverse.numpy()
        pairs = tokens[sources] << 32 | targets[TARGETS]
        _, kept, copies = np.unique(pairs, return_index=True, return_inverse=True)
        if all(np.array_equal(each[kept][copies], each) for each in targets.values()):
            return kept, torch.from_numpy(copies)
        return slice(None), slice(None)

    def answer(self, call: Call, values: Values) -> Any:
        from trl.trainer.utils import FusedCausalLMOutput

        mask = _targets(call)[TARGETS] != IGNORED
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


class CausalHead(_LanguageHead):
    """A causal model's own head and loss."""

    def run(self, batch: dict[str, Any], rows: Sequence[Row], routes: bool) -> Values:
        sources, targets = _flat_targets(rows, batch["input_ids"].shape[1])
        wanted = torch.from_numpy(targets[TARGETS]).to(batch["input_ids"].device)
        given = {**batch, "use_cache": False, **({"output_router_logits": True} if routes else {})}
        with self._reading(batch, sources):
            scoring, scores = score(self.model, given, sources, wanted)
        return {"log_probs": scores[0], **self._router(scoring, batch)}

    def answer(self, call: Call, values: Values) -> Any:
        if not values:
            return {"loss": torch.zeros((), device=next(self.inner.parameters()).device)}
        count = call.get("num_items_in_batch")
        return {
            "loss": self._loss(call, values, len(values["log_probs"]) if count is None else count)[
                0
            ]
        }

    def check(self, call: Call, model: Any) -> None:
        """Some models add other terms to their loss, or ignore some arguments."""
        ids = torch.arange(12, device=call["input_ids"].device).view(2, 6) % 5
        ids += self.inner.get_input_embeddings().num_embeddings // 4
        tried = {"input_ids": ids, "labels": ids.masked_fill(ids == ids[0, 2], IGNORED)}
        tried |= {TARGETS: tried["labels"].flip(1), "num_items_in_batch": ids.new_tensor(29)}
        tried = {name: each for name, each in tried.items() if call.get(name) is not None}
        routes = {"output_router_logits": True} if self.routes(call) else {}
        with torch.no_grad():
            output = model(**tried, **routes, use_cache=False)
        if output.get("logits") is not None and output.get("loss") is not None:
            labels = _targets(tried)[TARGETS]
            logits = output.logits[:, : labels.shape[1]][labels != IGNORED].float()
            found = logits.log_softmax(dim=-1).gather(1, labels[labels != IGNORED, None])
            values = {"log_probs": found}
            chosen = getattr(self.config, "num_experts_per_tok", None)
            if output.get("router_logits") and chosen:
                values["router"] = router_totals(output.router_logits, None, ids >= 0, chosen)
            if torch.isclose(self.answer({**tried, **routes}, values)["loss"], output.loss.float()):
                return
        raise Unsupported(f"the loss of {type(self.inner).__name__} is not plain cross-entropy")


def _targets(call: Call) -> dict[str, Tensor]:
    """The labels and any supports, by the column that predicts them."""
    shift = int(call.get(TARGETS) is None)
    found = {TARGETS: call["labels" if shift else TARGETS], "support_ids": call.get("support_ids")}
    return {name: each[:, shift:] for name, each in found.items() if each is not None}


def _flat_targets(rows: Sequence[Row], width: int) -> tuple[Int64s, dict[str, Int64s]]:
    """All targets, and their sources in the flattened batch. There is at least one."""
    sources = np.concatenate([at * width + row.sources for at, row in enumerate(rows)])
    targets = {
        name: np.concatenate([row.targets[name] for row in rows]) for name in rows[0].targets
    }
    if len(sources):
        return sources, targets
    # The head must still run, since other ranks wait for its gradient.
    zeros = {name: np.zeros((1, *each.shape[1:]), np.int64) for name, each in targets.items()}
    return np.flatnonzero(rows[0].columns["attention_mask"])[:1], zeros
