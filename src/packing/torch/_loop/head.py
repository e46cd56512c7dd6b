"""The head of a loop's step: each wanted token's log-probability, and no logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import Module

from packing.torch._model.heads.scoring import score
from packing.torch._step.heads import Call, Head, Values, flat_targets
from packing.torch._step.rows import TARGETS, Row


class LoopHead(Head):
    """Its one call holds rows that are read already."""

    def __init__(self, model: Module, temperature: float, entropy: bool) -> None:
        super().__init__(model)
        self._options = {"temperature": temperature, "entropy": entropy}

    @staticmethod
    def call_of(rows: list[Row]) -> Call:
        return {"rows": rows, "input_ids": torch.empty(0, device="cpu")}

    def rows(self, call: Call) -> list[Row]:
        return list(call["rows"])

    def run(self, batch: dict[str, Any], rows: Sequence[Row], routes: bool) -> Values:
        ids = batch["input_ids"]
        sources, targets = flat_targets(rows, ids.shape[1])
        wanted = torch.from_numpy(targets[TARGETS]).to(ids.device, non_blocking=True)
        given = {**batch, "use_cache": False}
        _, scores = score(self.model, given, sources, wanted, **self._options)
        return dict(zip(("log_probs", "entropy"), scores, strict=False))
