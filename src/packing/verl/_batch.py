"""One batch of verl's: its own micro-batches, and its loss on the values that the step gives.

This is what is left of verl's `forward_backward_batch` and `forward_step` without the model's call.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from verl.utils import tensordict_utils as tu
from verl.workers.engine.fsdp import transformer_impl

from packing.torch._step.heads import Call, Values
from packing.torch._step.predicting import Predictor, gradients_of
from packing.torch._step.regrouping import Regrouping
from packing.torch._step.rows import Row
from packing.torch._step.traits import LossTraits
from packing.verl._head import VerlHead, setting
from packing.verl._losses import KnownLoss

Loss = Callable[..., tuple[Tensor, dict[str, Any]]]
Output = dict[str, Any]


class Batch:
    """All ranks make one together.

    Attributes:
        calls: verl's micro-batches.
        sizes: the tokens that verl would compute for each.
    """

    def __init__(self, engine: Any, data: Any, loss: Loss | None, *, trains: bool) -> None:
        self._engine = engine
        self._loss = loss
        self._device = engine.ranks.device
        self._group = engine.get_data_parallel_group()
        self.data = data
        self.trains = trains
        self.calls, self._indices = self._split()
        self._outputs: list[Output] = []
        self._returns_outputs = not trains or setting(data, "return_model_output")

        known = KnownLoss(loss if trains else None)
        self.head = VerlHead(engine, data, None if self._returns_outputs else known.reads)
        # verl's losses get no model, so even a user's own cannot change it.
        self.traits = LossTraits(
            is_additive=known.is_additive, idle=list(map(known.idle, self.calls))
        )
        lengths = [call["input_ids"].offsets().diff() for call in self.calls]
        is_padded = not setting(data, "use_remove_padding", True)
        self.sizes = [int(rows.max() * len(rows) if is_padded else rows.sum()) for rows in lengths]

    def _split(self) -> tuple[list[Any], list[list[int]] | None]:
        """verl's own micro-batches, with the counts that its losses divide by."""
        tokens = self.data["loss_mask"].sum().to(self._device)
        torch.distributed.all_reduce(tokens, group=self._group)
        ranks = self._engine.get_data_parallel_size()
        tu.assign_non_tensor(self.data, sp_size=1, batch_num_tokens=tokens.item(), dp_size=ranks)
        return transformer_impl.prepare_micro_batches(  # type: ignore[no-any-return]
            data=self.data, dp_group=self._group, same_micro_num_in_dp=True
        )

    def loss(self, rows: Regrouping, call: int, values: Values) -> Tensor:
        """A micro-batch's real loss. Its metrics and outputs are kept for `result`."""
        loss, output = self._evaluate(self.calls[call], rows.rows[call], values)
        self._outputs.append(output)
        return loss

    def _evaluate(self, data: Call, rows: Sequence[Row], values: Values) -> tuple[Tensor, Output]:
        data = data.to(self._device)  # type: ignore[attr-defined]
        outputs = self.head.nested(data, rows, values)
        loss = torch.ones(())
        metrics: dict[str, Any] = {}
        if self._loss is not None:
            with self._engine.autocast():
                loss, metrics = self._loss(model_output=outputs, data=data, dp_group=self._group)
        output = {"loss": loss.detach(), "metrics": metrics}
        if self._returns_outputs:
            output["model_output"] = transformer_impl.detach_tree(outputs)
        scaler = self._engine.scaler
        return scaler.scale(loss) if self.trains and scaler else loss, output

    def predictor(self, rows: Regrouping) -> Predictor:
        """verl's losses divide by the whole batch's counts, so one run serves a whole slot."""
        counter = itertools.count()
        indices = self._indices or [[next(counter) for _ in call] for call in rows.rows]

        def predict(slot: int) -> Values:
            if not (places := rows.places_in(slot)):
                return {}
            chosen = [indices[place.call][place.row] for place in places]
            data = tu.index_select_tensor_dict(self.data, chosen)
            own = [rows.rows[place.call][place.row] for place in places]
            values = Values()
            for name, value in rows.values.items():
                values[name] = value[rows.indices(name, slot)].to(self._device)
            return gradients_of(lambda given: self._evaluate(data, own, given)[0], values)

        return predict

    def result(self) -> Any:
        outputs = [output | {"loss": output["loss"].item()} for output in self._outputs]
        return transformer_impl.postprocess_batch_func(
            output_lst=outputs, indices=self._indices, data=self.data
        )
