"""Audits a head: is our answer to a call the one that the model gives by itself?

On regrouped rows we compute the log-probabilities and the model's loss ourselves. That would be
wrong for a model that scales its logits in a new way, or adds a term to its loss. So a few made-up
rows run both ways, once for each form of call.
"""

from typing import Any

import torch
from torch import Tensor

from packing.torch._batch.names import IGNORED
from packing.torch._model.checks.limits import TIMES_ROUNDING, gap, nudged
from packing.torch._model.checks.sampling import as_in_training, made_up_rows
from packing.torch._model.core.inspection import nested_models
from packing.torch._model.core.state import unpacked
from packing.torch._model.core.warning import Obstacle
from packing.torch._model.heads.routers import router_totals
from packing.torch._step.heads import Call, Head, LanguageHead, Way, targets_of
from packing.torch._step.rows import TARGETS, join

# Between two ways to compute from the same numbers in float32, which is what losses use.
_EXACT = 1e-4


def find_head_difference(head: Head, call: Call, device: torch.device) -> Obstacle | None:
    if ways := head.in_both_ways(call, device):
        return _compare_values(head, *ways)
    return _compare_answers(head, call, device) if isinstance(head, LanguageHead) else None


def _compare_values(head: Head, theirs: Way, ours: Way) -> Obstacle | None:
    with as_in_training(head.model, False):
        found = ours()
        with unpacked(head.model):
            expected = theirs()
            with nudged(head.model, seed=0):
                rounded = theirs()
    for name, value in found.items():
        if (
            gap(value, expected[name])
            > TIMES_ROUNDING * gap(rounded[name], expected[name]) + _EXACT
        ):
            return Obstacle(f"its packed model gives other {name}")
    return None


def _compare_answers(head: LanguageHead, call: Call, device: torch.device) -> Obstacle | None:
    """Tries made-up rows with the arguments of `call`. Our answer has a loss that we compute."""
    model = head.model if head.is_sharded else getattr(head.ddp, "module", head.model)
    batch = made_up_rows(model, device)
    tried = _with_arguments_of(call, batch)
    targets = targets_of(tried)[TARGETS]
    routers: list[Any] = []
    watching = nested_models(head.inner)[-1].register_forward_hook(
        lambda _, __, output: routers.append(output.get("router_logits"))
    )

    def scores_of(output: Any) -> Tensor:
        if (scores := output.get("log_probs")) is None:
            logits = output.get("logits")
            if logits is None:  # a fused kernel keeps none
                logits = model(**batch, use_cache=False).logits
            scores = logits[:, : targets.shape[1]].float().log_softmax(dim=-1)
            scores = scores.gather(2, targets.clamp(min=0)[..., None].to(scores.device))[..., 0]
        found: Tensor = scores[targets.to(scores.device) != IGNORED]
        return found

    with as_in_training(model), watching:
        output = model(**tried)
        values = {"log_probs": scores_of(output)}
        if routers[0] and (chosen := getattr(head.config, "num_experts_per_tok", None)):
            values["router"] = router_totals(routers[0], None, batch["attention_mask"] != 0, chosen)
        answer = head.answer(tried, values)
        rows = head.rows(tried)
        ours = type(head)(model).run(join(rows, head.pad_id, device), rows, False)["log_probs"]
        with nudged(model, seed=0):
            rounding = gap(scores_of(model(**tried)), values["log_probs"])

    name = type(head.inner).__name__
    limit = TIMES_ROUNDING * rounding + _EXACT
    has_scores = output.get("log_probs") is not None or output.get("logits") is not None
    for field in ("aux_loss", "loss"):
        theirs = output.get(field)
        allowed = _EXACT if has_scores else limit
        if field in answer and (theirs is None or gap(answer[field], theirs) > allowed):
            return Obstacle(
                f"the loss of {name} is not plain cross-entropy and the router's usual loss"
            )
    if gap(ours, values["log_probs"]) > limit:
        return Obstacle(f"the head of {name} gives other values on regrouped rows")
    return None


def _with_arguments_of(call: Call, batch: dict[str, Tensor]) -> dict[str, Any]:
    """`batch`, with the call's flags, and made-up values for its labels and their count."""
    ids = batch["input_ids"]
    is_padding = batch["attention_mask"] == 0
    labels = ids.masked_fill(is_padding | (ids == ids[0, 2]), IGNORED)  # a real token has none too
    made_up = {
        "labels": labels,
        TARGETS: labels.roll(-1, 1).masked_fill(is_padding, IGNORED),
        "num_items_in_batch": ids.new_tensor(29),
    }
    flags = {name: flag for name, flag in call.items() if isinstance(flag, bool)}
    given = {name: value for name, value in made_up.items() if call.get(name) is not None}
    return {**batch, **flags, "use_cache": False, **given}
