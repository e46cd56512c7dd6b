"""verl's FSDP engine for language models, on the step.

verl makes its micro-batches as it always does. Their rows run on a plan, and then its loss gets
each micro-batch's own outputs, in order.
"""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from transformers.models.glm4v.modeling_glm4v import Glm4vTextAttention
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLAttention
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VLAttention
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_id
from verl.workers.config import HFModelConfig
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead
from verl.workers.engine.utils import detach_tree, postprocess_batch_func, prepare_micro_batches

from packing import PackingError
from packing._private_names import missing
from packing.torch._distributed.exchange import Ranks
from packing.torch._model.checks.trial import distance, isolated, tolerance
from packing.torch._model.core.families import scales_by_width
from packing.torch._model.core.inspection import adds_tokens, outermost
from packing.torch._model.core.sharding import entry_point
from packing.torch._model.core.state import ModelPacking, find_packing, switched_off
from packing.torch._model.enabling import disable_packing, enable_packing
from packing.torch._step.gradients import GradientCache
from packing.torch._step.heads import Call, Values
from packing.torch._step.planning import Planner, call_tokens, cost_of
from packing.torch._step.regrouping import Regrouping
from packing.torch._step.rows import Row, Unsupported
from packing.torch._step.tally import Tally
from packing.torch._step.verify import check_guards, check_rows, real_rows
from packing.verl._head import VerlHead, setting
from packing.verl._losses import KnownLoss

Loss = Callable[..., tuple[Tensor, dict[str, Any]]]
Output = dict[str, Any]
# verl replaces these with attention that always calls FlashAttention.
_ATTENTION = {x: x.forward for x in (Glm4vTextAttention, Qwen2_5_VLAttention, Qwen2VLAttention)}


def register() -> None:
    """Takes the place of verl's class. Its registry refuses a second one for a key."""
    for by_device in EngineRegistry._engines["language_model"].values():
        by_device |= {k: PackedEngine for k, v in by_device.items() if v is FSDPEngineWithLMHead}
    # The SFT trainer on Ray sends its workers a finished config, which must import us there too.
    HFModelConfig.__getstate__ = lambda config: {**vars(config), "_engine": PackedEngine}


class PackedEngine(FSDPEngineWithLMHead):  # type: ignore[misc]
    """Its model is packed only while a batch runs."""

    def initialize(self) -> None:
        super().initialize()
        size, rank = self.get_data_parallel_size(), self.get_data_parallel_rank()
        device = torch.device(get_device_id())
        self._ranks = Ranks(size, rank, device, self.get_data_parallel_group())
        self._checked, self._told = set[bool](), set[str]()
        self._fault: str | None = None
        self._attends_by_paths = self._has_mispredicted = False
        if workers := sys.modules.get("verl.workers.engine_workers"):
            _report_as_numbers(workers.TrainingWorker)

    def forward_backward_batch(
        self, data: Any, loss_function: Loss | None, forward_only: bool = False
    ) -> Any:
        if (cause := self._fault or missing("verl") or self._obstacle(data)) is None:
            try:
                with self._packed() as packing, torch.set_grad_enabled(not forward_only):
                    return self._run(packing, data, loss_function, not forward_only)
            except Unsupported as error:
                cause = str(error)
        self._tell(f"verl runs as it is, with packing off, because {cause}")
        return super().forward_backward_batch(data, loss_function, forward_only)

    def _tell(self, message: str) -> None:
        if message not in self._told and self.rank == 0:
            warnings.warn(message, stacklevel=2)
        self._told.add(message)

    def _obstacle(self, data: Call) -> str | None:
        config = outermost(self.module).config.get_text_config()
        distils = ("distillation_use_topk", "distillation_only")
        causes = {
            "Ulysses gives each rank a part of every row": self.use_ulysses_sp,
            "its distillation reads the logits": any(setting(data, name) for name in distils),
            "it trains for quantisation": self._qat_enabled,
            "it offloads activations": self.model_config.enable_activation_offload,
            "its adapter adds tokens": adds_tokens(self.module),
            "its rotary embeddings depend on a batch's width": scales_by_width(config),
            "its batches are padded": not data["input_ids"].is_nested,
        }
        return next((cause for cause, holds in causes.items() if holds), None)

    @contextlib.contextmanager
    def _packed(self) -> Iterator[ModelPacking]:
        with contextlib.ExitStack() as stack:
            for kind, forward in _ATTENTION.items():
                stack.callback(setattr, kind, "forward", kind.forward)
                kind.forward = forward  # type: ignore[method-assign]
            with self._refusing():
                enable_packing(self.module, share_prefixes=True, check=False)
            stack.callback(disable_packing, self.module)
            packing = find_packing(self.module)
            assert packing is not None
            packing.ignores_left_padding = False  # verl's rows have none, so it needs no trial
            packing.attends_by_paths |= self._attends_by_paths
            yield packing

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        """A model that cannot be packed is not tried again."""
        try:
            yield
        except PackingError as error:
            self._fault = str(error).rsplit("; ", 1)[0]
            raise Unsupported(self._fault) from error

    def _autocast(self) -> torch.autocast:
        dtype = self._autocast_dtype
        return torch.autocast(self._ranks.device.type, dtype, enabled=dtype != torch.float32)

    def _split(self, data: Any) -> tuple[list[Any], Any]:
        """verl's own micro-batches, with the counts that its losses divide by."""
        tokens, group = data["loss_mask"].sum().to(self._ranks.device), self._ranks.group
        torch.distributed.all_reduce(tokens, group=group)
        counts = {"sp_size": 1, "batch_num_tokens": tokens.item(), "dp_size": self._ranks.count}
        tu.assign_non_tensor(data, **counts)
        return prepare_micro_batches(data=data, dp_group=group, same_micro_num_in_dp=True)  # type: ignore[no-any-return]

    def _run(self, packing: ModelPacking, data: Any, loss: Loss | None, trains: bool) -> Any:
        (calls, indices), known = self._split(data), KnownLoss(loss if trains else None)
        returns_outputs = not trains or setting(data, "return_model_output")
        head = VerlHead(self, data, None if returns_outputs else known.reads)
        lengths = [call["input_ids"].offsets().diff() for call in calls]
        is_padded = not setting(data, "use_remove_padding", True)
        sizes = [int(x.max() * len(x) if is_padded else x.sum()) for x in lengths]
        planner = Planner(
            capacity=None,
            largest=max(sizes),
            shares=True,
            cost=cost_of(head.inner.config),
            call_tokens=call_tokens(head.inner.config, self._ranks.device),
            is_multimodal=head.config is not head.inner.config,
            is_collective=True,
            trains=trains,
            is_additive=not trains or (known.is_additive and not self._has_mispredicted),
        )
        with self._ranks.guard():
            rows = Regrouping(head, calls, self._ranks, planner, list(map(known.idle, calls)))
        if trains not in self._checked:
            self._check(packing, VerlHead(self, data, None), rows, trains)

        def step(at: int, values: Values) -> tuple[Tensor, Output]:
            """The rest of verl's `forward_step`."""
            call = calls[at].to(self._ranks.device)
            outputs = head.nested(call, rows.rows[at], values)
            value, metrics = torch.ones(()), dict[str, Any]()
            if loss is not None:
                with self._autocast():
                    value, metrics = loss(
                        model_output=outputs, data=call, dp_group=self._ranks.group
                    )
            kept = {"model_output": detach_tree(outputs)} if returns_outputs else {}
            scaled = self.scaler.scale(value) if trains and self.scaler else value
            return scaled, {**kept, "loss": value.detach(), "metrics": metrics}

        tally = Tally(self._ranks)
        with tally.counting(self.module):
            tally.is_listening, padded = False, packing.counts["padded"] + sum(sizes)
            if not rows.plan.is_faster or (trains and self._keeps_rows(head, data)):
                outputs = self._in_place(head, rows.rows, step, trains)
            elif trains:
                outputs = self._train(rows, step)
            else:
                with self._autocast():
                    rows.infer()
                outputs = [step(at, rows.of_call(at))[1] for at in range(len(calls))]
            packing.counts["padded"] = padded
        outputs = [each | {"loss": each["loss"].item()} for each in outputs]
        result = postprocess_batch_func(output_lst=outputs, indices=indices, data=data)
        if trains:
            tally.add(rows.rows)
            tally.end_step()
            result["metrics"] |= {name: [each] for name, each in tally.metrics().items()}
        return result

    def _keeps_rows(self, head: VerlHead, data: Call) -> bool:
        """A fused head that FSDP2 shards by itself is never called, and so is never reduced."""
        layer = head.inner.get_output_embeddings()
        is_alone = setting(data, "use_fused_kernels") and isinstance(layer, FSDPModule)
        if keeps := is_alone and self._ranks.count > 1 and layer.weight.requires_grad:
            self._tell(
                "verl keeps its own micro-batches, packed inside the model, because its fused head "
                "under FSDP2 takes each shard's gradient from one rank's rows. That is slower than "
                "regrouping them; set use_fused_kernels=False or strategy=fsdp"
            )
        return bool(keeps)

    def _in_place(
        self, head: VerlHead, calls: list[list[Row]], step: Callable[..., Any], trains: bool
    ) -> list[Output]:
        """verl's own micro-batches, packed inside the model."""
        outputs = []
        for at, call in enumerate(calls, 1):
            with self._gradient_sync_context(is_last_micro_batch=at == len(calls) or not trains):
                with self._autocast():
                    values = head.alone(call, self._ranks.device)
                loss, output = step(at - 1, values)
                if trains:
                    loss.backward()
            outputs.append(output)
        return outputs

    def _train(self, rows: Regrouping, step: Callable[..., Any]) -> list[Output]:
        def predict(at: int, values: Values) -> Values:
            device = self._ranks.device
            leaves = {k: v.detach().to(device).requires_grad_() for k, v in values.items()}
            found = torch.autograd.grad(step(at, leaves)[0], [*leaves.values()], allow_unused=True)
            return {name: x for name, x in zip(leaves, found, strict=True) if x is not None}

        plan, outputs = rows.plan, []
        cache = GradientCache(rows, _Backend(self, len(rows.calls) > 1), self._autocast, [])
        cache.forward(predict if plan.is_one_pass else None)
        for at in range(len(rows.calls)):
            loss, output = step(at, cache.outputs(at))
            cache.backward(loss, lambda _: None)
            outputs.append(output)
        pending = set[int]().union(*self._ranks.gather(cache.pending()))
        predicted = range(plan.idle, len(plan.slots) - 1) if plan.is_one_pass else ()
        self._has_mispredicted |= not pending.isdisjoint(predicted)
        cache.replay(pending, syncs=True)
        return outputs

    def _check(self, packing: ModelPacking, head: VerlHead, rows: Regrouping, trains: bool) -> None:
        """The first pass of each kind compares real rows with verl's own results."""
        model, device, call = self.module, self._ranks.device, rows.calls[0]
        with self._refusing(), self._autocast(), entry_point(model, model):
            causes = []
            if not self._checked:
                with isolated(model), switched_off(packing):
                    theirs = self.forward_step(call, None, forward_only=True)[1]["model_output"]
                with isolated(model):
                    packing.needs_trial = True
                    ours = head.alone(head.rows(call), device)
                packing.needs_trial, self._attends_by_paths = False, packing.attends_by_paths
                gaps = [distance([ours[name]], [theirs[name].values()]) for name in ours]
                is_same = all(gap <= max(tolerance(model, device), 1e-3) for gap in gaps)
                causes.append(None if is_same else "its packed model gives other outputs")
            if trains:
                batch = head.arguments(self._common_rows(rows))
                causes += [check_guards(model, batch, False), check_rows(model, batch)]
        self._checked.add(trains)
        self._fault = next((x for each in self._ranks.gather(causes) for x in each if x), None)
        if self._fault:
            raise Unsupported(self._fault)

    def _common_rows(self, rows: Regrouping) -> Call:
        """One rank's rows for all, since they must all run the same towers."""
        ranks, own = self._ranks, [row for each in rows.rows for row in each]
        batch = real_rows(own, rows.plan.capacity, rows.head.pad_id, ranks.device)
        counts = ranks.gather(len(batch))
        sender = counts.index(max(counts))
        batch = ranks.gather(batch if ranks.rank == sender else None)[sender]
        return {k: v.to(ranks.device) if torch.is_tensor(v) else v for k, v in batch.items()}


class _Backend:
    """verl's backward pass. Each loss has been scaled for float16 already."""

    is_collective = holds_graphs = True

    def __init__(self, engine: PackedEngine, defers: bool) -> None:
        """FSDP keeps whole gradients until it reduces them, so it `defers` only if verl would."""
        self._context, self._defers = engine._gradient_sync_context, defers

    def unsynced(self) -> Any:
        return self._context(is_last_micro_batch=not self._defers)

    def backward(self, loss: Tensor, *, syncs: bool, weights: Collection[Tensor] = ()) -> None:
        with contextlib.nullcontext() if syncs else self.unsynced():
            loss.backward()  # type: ignore[no-untyped-call]


@functools.cache
def _report_as_numbers(kind: Any) -> None:
    """A worker lists each metric by rank, and the SFT trainer hands its loggers such lists."""
    gathered = kind._postprocess_output

    def postprocess(worker: object, output: Output, **options: Any) -> Any:
        names = [name for name in output["metrics"] if name.startswith("packing/")]
        ours = {name: output["metrics"].pop(name)[0] for name in names}
        result = gathered(worker, output, **options)
        tu.get(result, "metrics").update(ours)
        return result

    kind._postprocess_output = postprocess
