"""verl's FSDP engine for language models, on the step.

verl makes its micro-batches as it always does. Their rows run on a plan, and then its loss gets
each micro-batch's own outputs, in order. Wherever that cannot be exact, verl's own method runs.
"""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from transformers.models.glm4v.modeling_glm4v import Glm4vTextAttention
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLAttention
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VLAttention
from verl.utils.device import get_device_id
from verl.workers.engine import FSDPEngineWithLMHead

from packing import PackingError
from packing.torch._distributed.exchange import Ranks
from packing.torch._model.checks.sampling import as_in_training, made_up_rows, sample
from packing.torch._model.core.sharding import entry_point
from packing.torch._model.core.warning import Obstacle, warn_once
from packing.torch._model.enabling import disable_packing, enable_packing
from packing.torch._step.rows import Unsupported
from packing.torch._step.run import Run
from packing.torch._step.step import Step
from packing.torch._step.tally import SAVED_SHARE, Tally
from packing.verl._batch import Batch, Loss, Output
from packing.verl._head import VerlHead, setting
from packing.verl._obstacles import find_obstacle
from packing.verl._reporting import report_gains, warn_of_packing_off

# verl replaces these with attention that always calls FlashAttention.
_REPLACED = (Glm4vTextAttention, Qwen2_5_VLAttention, Qwen2VLAttention)
_ATTENTION = {kind: kind.forward for kind in _REPLACED}


class PackedEngine(FSDPEngineWithLMHead):  # type: ignore[misc]
    """Its model is packed only while a batch runs."""

    def initialize(self) -> None:
        super().initialize()
        self.ranks = Ranks(
            self.get_data_parallel_size(),
            self.get_data_parallel_rank(),
            torch.device(get_device_id()),
            self.get_data_parallel_group(),
        )
        self.updates = Run(self.ranks)
        self._scorings = Run(self.ranks)  # the passes for log-probabilities
        self._scorings.auditor.can_differentiate = False
        self._refusal: Obstacle | None = None  # why the model cannot be packed at all
        self._attends_by_paths: bool | None = None  # as its trial found
        self.whole_update: Tally | None = None  # counts over all of an update's mini-batches
        report_gains()

    def forward_backward_batch(
        self, data: Any, loss_function: Loss | None, forward_only: bool = False
    ) -> Any:
        obstacle = self._refusal or self.updates.auditor.fault or self._scorings.auditor.fault
        obstacle = obstacle or self.ranks.first(find_obstacle(self, data))
        if obstacle is None:
            try:
                with self._packed(data), torch.set_grad_enabled(not forward_only):
                    return self._run(Batch(self, data, loss_function, trains=not forward_only))
            except Unsupported as error:
                obstacle = error.obstacle
        if self.rank == 0:
            warn_of_packing_off(obstacle)
        result = super().forward_backward_batch(data, loss_function, forward_only)
        if not forward_only:
            result["metrics"][SAVED_SHARE] = [0.0]
        return result

    @contextlib.contextmanager
    def _packed(self, data: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for kind, forward in _ATTENTION.items():
                stack.callback(setattr, kind, "forward", kind.forward)
                kind.forward = forward  # type: ignore[method-assign]
            stack.callback(disable_packing, self.module)
            try:
                self._enable(VerlHead(self, data, None))
            except PackingError as error:  # a model that cannot be packed is not tried again
                self._refusal = Obstacle(f"its model cannot be packed: {error.reason}")
                raise Unsupported(*self._refusal) from error
            yield

    def _enable(self, head: VerlHead) -> None:
        model = self.module
        enable_packing(model, share_prefixes=True, check=False)
        packing = head.inner._packing
        packing.ignores_left_padding = False  # verl's rows have none, so that needs no trial
        if self._attends_by_paths is None:
            packing.needs_trial = True  # it runs within a call, when FSDP has gathered the weights
            with self.autocast(), entry_point(model, model), as_in_training(model, False):
                sample(model, head.arguments(made_up_rows(model, self.ranks.device)))
            self._attends_by_paths = packing.attends_by_paths
        packing.attends_by_paths = self._attends_by_paths

    def autocast(self) -> torch.autocast:
        dtype = self._autocast_dtype
        return torch.autocast(self.ranks.device.type, dtype, enabled=dtype != torch.float32)

    def _run(self, batch: Batch) -> Any:
        run = self.updates if batch.trains else self._scorings
        run.auditor.arguments = batch.head.arguments
        with self.autocast():
            run.begin_step([self.module], has_readers=not batch.traits.is_trusted)
        with self.ranks.guard():
            step = Step(
                run,
                batch.head,
                batch.calls,
                largest=max(batch.sizes),
                loss=batch.traits,
                backend=_Backend(self, defers=len(batch.calls) > 1) if batch.trains else None,
                setting=self.autocast,
            )
        step.audit()
        with run.tally.counting(self.module, padded=sum(batch.sizes)):
            run.tally.is_listening = False
            if not step.is_worth_it or (batch.trains and self._keeps_rows(batch)):
                self._run_in_place(batch, step)
                run.tally.add(step.rows.rows)
            elif batch.trains:
                step.train(
                    lambda call, values: batch.loss(step.rows, call, values),
                    batch.predictor(step.rows),
                )
            else:
                step.infer()
                for call in range(len(batch.calls)):
                    batch.loss(step.rows, call, step.rows.of_call(call))
        result: Output = batch.result()
        if batch.trains:
            if self.whole_update is not None:
                self.whole_update.add_step_of(run.tally)
            run.end_step()
            result["metrics"] |= {name: [value] for name, value in run.tally.metrics().items()}
        else:
            run.restart()
        return result

    def _keeps_rows(self, batch: Batch) -> bool:
        """A fused head that FSDP2 shards by itself is never called, and so is never reduced."""
        layer = batch.head.inner.get_output_embeddings()
        is_alone = setting(batch.data, "use_fused_kernels") and isinstance(layer, FSDPModule)
        keeps = is_alone and self.ranks.count > 1 and layer.weight.requires_grad
        if keeps and self.rank == 0:
            warn_once(
                "verl keeps its own micro-batches, because its fused head under FSDP2 takes each "
                "shard's gradient from one rank's rows. The results are its own, but it gains less "
                "speed. To gain more, set use_fused_kernels=False or strategy=fsdp."
            )
        return bool(keeps)

    def _run_in_place(self, batch: Batch, step: Step) -> None:
        """verl's own micro-batches, packed inside the model."""
        for call, rows in enumerate(step.rows.rows):
            is_last = call == len(batch.calls) - 1
            with self._gradient_sync_context(is_last_micro_batch=is_last or not batch.trains):
                with self.autocast():
                    values = batch.head.alone(rows, self.ranks.device)
                loss = batch.loss(step.rows, call, values)
                if batch.trains:
                    loss.backward()  # type: ignore[no-untyped-call]


class _Backend:
    """verl's backward pass. Each loss has been scaled for float16 already."""

    is_collective = True
    holds_graphs = True
    steps_in_backward = False

    def __init__(self, engine: PackedEngine, *, defers: bool) -> None:
        """FSDP keeps whole gradients until it reduces them, so it `defers` only if verl would."""
        self._context = engine._gradient_sync_context
        self._defers = defers

    def unsynced(self) -> Any:
        return self._context(is_last_micro_batch=not self._defers)

    def backward(self, loss: Tensor, *, syncs: bool, weights: Collection[Tensor] = ()) -> None:
        with contextlib.nullcontext() if syncs else self.unsynced():
            loss.backward()  # type: ignore[no-untyped-call]
