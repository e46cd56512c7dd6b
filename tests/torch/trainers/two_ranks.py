"""`pack_trainer` on two gloo ranks. `test_pack_trainer.py` starts this under torchrun, once."""

import contextlib
import functools
import gc
import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState
from datasets import Dataset
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils

from packing import PackingError
from packing.torch import pack_trainer
from packing.torch._distributed.exchange import Ranks
from tests.support.architectures import image_sample
from tests.support.models import IMAGE, VIDEO
from tests.support.trainers import (
    PROMPTS,
    build,
    compare,
    dpo,
    grpo,
    kto,
    plain,
    reward,
    sft,
    text,
    tokens_with_gradients,
)
from tests.torch.trainers.test_audit import tile
from tests.torch.trainers.test_computing_less import rewarded
from tests.torch.trainers.test_own_code import penalty, prepared, with_loss
from tests.torch.trainers.test_pack_trainer import MOE, image_rows

# Three groups of four on two ranks, so one is split. The prompts' widths differ between ranks.
SPLIT = {"gradient_accumulation_steps": 3, "max_steps": 2}


def under_ddp():
    compare(grpo, name="gpt2", disable_dropout=True, beta=0.1, num_iterations=2, **SPLIT)
    compare(grpo, {"capacity": 50}, top_entropy_quantile=0.5, **MOE, **SPLIT)
    for make in (dpo, kto, reward, plain):
        compare(make)
    compare(dpo, {"capacity": 50}, eval_strategy="epoch")
    compare(plain, **image_rows("llava", [1, 1, 2] * 6))


def own_losses(**settings):
    """Rank 1 leaves some rows out, so its call is not the predicted one."""

    def uneven(trainer, model, inputs, stock):
        if dist.get_rank() and trainer.accelerator.sync_gradients:
            inputs = {**inputs, "labels": inputs["labels"].masked_fill(inputs["labels"] > 30, -100)}
        return stock(inputs).asinh()

    compare(sft, kind=with_loss(sft, uneven), **settings)
    compare(grpo, kind=with_loss(grpo, lambda *given: given[3]().exp()), **SPLIT, **settings)


def a_weight_that_only_the_loss_reads():
    def make(model, *arguments, **settings):
        model.scale = torch.nn.Parameter(torch.ones(()))
        return sft(model, *arguments, **settings)

    def scaled(trainer, model, inputs, stock):
        return stock() * trainer.model.scale + penalty(model)

    compare(make, kind=with_loss(sft, scaled), ddp_find_unused_parameters=False)


def media_move_and_every_rank_runs_each_tower(**settings):
    """Few rows have an image or a video, but each of the trainer's micro-batches has both."""
    rows = []
    for at in range(16):
        rows.append(image_sample("qwen2_5_vl", 1 + at % 2, [5, 6] * 9, [7 + at] * (1 + at)))
        if at % 2:
            ids = [VIDEO if each == IMAGE else each for each in rows[-1]["input_ids"]]
            rows[-1] = {
                "input_ids": ids,
                "mm_token_type_ids": [2 * (each == VIDEO) for each in ids],
                "pixel_values_videos": rows[-1]["pixel_values"],
                "video_grid_thw": rows[-1]["image_grid_thw"],
            }
    given = image_rows("qwen2_5_vl", [])
    given["given"]["train_dataset"] = rows
    settings.update(train_sampling_strategy="sequential", remove_unused_columns=False)
    for options in ({}, {"capacity": 70}):
        _, stats = compare(plain, options, **given, **settings)
        assert stats["computed_tokens"] < stats["real_tokens"] or options, stats


def idle_rows_leave_the_ranks_level(**settings):
    """Rank 0's group has equal rewards."""

    def reward(**_):
        return [at**0.5 * dist.get_rank() for at in range(8)]

    counts, long = [], {"num_generations": 8, "max_completion_length": 40, "max_steps": 1}
    make = prepared(rewarded(reward), lambda x: counts.append(tokens_with_gradients(x)))
    compare(make, **long, **settings)
    both = [0, 0]
    dist.all_gather_object(both, sum(counts[1]))
    assert max(both) < 1.3 * min(both) and max(both) < 0.7 * sum(counts[0]), (both, counts)
    compare(rewarded(lambda **_: [1.0] * 8), least_move=0, max_steps=1, **settings)


def compared_steps(**settings):
    trainer, _ = compare(grpo, {"compare": 2}, beta=0.1, **SPLIT, **settings)
    for each in trainer.state.log_history[:2]:
        assert 0 < each["packing/gradient_difference"] < 1e-4 > each["packing/rounding"] > 0


def ranks_get_equal_work():
    rows = [{"input_ids": [3 + at, *range(3, 6 + 40 * (at % 4 < 2))]} for at in range(16)]
    options = {"given": {"train_dataset": rows}, "train_sampling_strategy": "sequential"}
    _, stats = compare(plain, **options)
    assert stats["real_tokens"] == (32 if dist.get_rank() else 352)
    assert stats["computed_tokens"] == 192


def a_rank_may_have_no_rows():
    rows = Dataset.from_dict({"prompt": PROMPTS, "completion": [f" {text(2, 4)}"] * 3})
    one = {"per_device_train_batch_size": 1, "given": {"train_dataset": rows.select([0] * 6)}}
    compare(sft, **one)
    compare(sft, {"capacity": 9}, **{**one, "given": {"train_dataset": rows}})


def a_fault_on_one_rank_raises_on_all():
    def fail(*_):
        is_audit = trainer.model._packing.counts is not counts
        if dist.get_rank() and torch.is_grad_enabled() and not is_audit:
            raise ArithmeticError("planted")

    for options in ({}, {"share_prefixes": False, "capacity": 10**4}, {"capacity": 50}):
        trainer = pack_trainer(build(sft), check=False, **options)
        counts = trainer.model._packing.counts
        trainer.model.model.norm.register_forward_hook(fail)
        expected = ArithmeticError if dist.get_rank() else PackingError
        with pytest.raises(expected, match="planted"):
            trainer.train()


def code_on_one_rank_only():
    """As `WANDB_WATCH=all`, a timer and a callback that logs scores add on rank 0."""

    def watch(trainer):
        if not dist.get_rank():
            trainer.model.register_forward_hook(lambda *_: None)
            for weight in trainer.model.parameters():
                weight.register_hook(lambda _: None)

    def time(trainer):
        stock = trainer.compute_loss
        if not dist.get_rank():
            trainer.compute_loss = lambda *given, **options: stock(*given, **options)

    def score(trainer):
        class Scoring(transformers.TrainerCallback):
            def on_step_end(self, *_, model, **__):
                ids = torch.arange(3, 23).repeat(4, 1)
                with torch.no_grad():
                    trainer._get_per_token_logps_and_entropies(model, ids, ids > 0, 5, 1)

        if not dist.get_rank():
            trainer.add_callback(Scoring())

    compare(prepared(grpo, watch), tells=..., beta=0.1, **SPLIT)
    compare(prepared(dpo, watch), {"capacity": 50}, tells=..., eval_strategy="epoch")
    compare(prepared(sft, time))
    compare(prepared(grpo, score), **SPLIT)


def messages_go_over_gloo():
    """The default group passes for one of NCCL's, which cannot send from the host."""
    ranks, send = Ranks(2, dist.get_rank(), torch.device("meta")), dist.all_to_all_single
    with (
        mock.patch.object(dist, "get_backend_config", lambda _: "cuda:nccl"),
        mock.patch.object(dist, "all_to_all_single", wraps=send) as sent,
    ):
        assert ranks.gather(ranks.rank) == ranks.gather(ranks.rank) == [0, 1]
    (group,) = {call.kwargs["group"] for call in sent.call_args_list}
    assert group is not dist.group.WORLD and dist.get_backend(group) == "gloo"


def whole_at_once(make, options, **settings):
    """The most layers whose weights, and gradients, FSDP1 holds whole: untouched, and ours."""
    found = []
    for packs in (lambda trainer: trainer, functools.partial(pack_trainer, **options)):
        trainer = packs(build(make, changes={"num_hidden_layers": 6}, max_steps=1, **settings))
        counts = []

        def count(trainer=trainer, counts=counts):
            flat = [x._flat_param for x in FSDP.fsdp_modules(trainer.model) if x._has_params]
            weights = sum(x._full_param_padded.untyped_storage().size() > 0 for x in flat)
            grads = sum(x.grad is not None and x.grad.shape != x._sharded_size for x in flat)
            counts.append((weights, grads))

        reshard = _runtime_utils._pre_backward_hook
        with mock.patch.object(
            _runtime_utils, "_pre_backward_hook", lambda *x, f=count, g=reshard: (g(*x), f())[0]
        ):
            trainer.train()
        found.append(tuple(map(max, zip(*counts, strict=True))))
    return found


def with_a_static_graph():
    compare(sft, {"capacity": 50}, ddp_static_graph=True, gradient_accumulation_steps=1)


def with_one_more_microbatch_on_a_rank():
    uneven = {"accelerator_config": {"even_batches": False}, "gradient_accumulation_steps": 6}
    for options in ({}, {"share_prefixes": False}):
        compare(plain, options, **uneven)


@contextlib.contextmanager
def cpus_that_shard():
    """Accelerate offers FSDP on every kind of device but CPUs, so these pass for one."""
    kinds = {**DistributedType.__members__, "MULTI_NEURON": DistributedType.MULTI_CPU}
    AcceleratorState._reset_state()
    with mock.patch("accelerate.state.DistributedType", types.SimpleNamespace(**kinds)):
        yield


def under_fsdp1():
    fsdp = {"fsdp": True, "fsdp_config": {"version": 1, "sync_module_states": False}}
    on_the_cpu = mock.patch.object(Accelerator, "device", torch.device("cpu"))
    with cpus_that_shard(), on_the_cpu:
        trainer, _ = compare(grpo, beta=0.1, **SPLIT, **fsdp)
        assert type(trainer.model).__name__ == "FullyShardedDataParallel"
        compare(plain, {"capacity": 50}, **fsdp)
        own_losses(**fsdp)
        compared_steps(**fsdp)
        media_move_and_every_rank_runs_each_tower(**fsdp)
        theirs, ours = whole_at_once(
            plain,
            {"capacity": 45},
            gradient_accumulation_steps=1,
            per_device_train_batch_size=4,
            **fsdp,
        )
        assert ours[0] <= theirs[0] < 6 and ours[1] <= theirs[1], (theirs, ours)


def under_fsdp():
    fsdp = {"fsdp": True, "fsdp_config": {"version": 2}}
    with cpus_that_shard():
        trainer, _ = compare(grpo, beta=0.1, num_iterations=2, **SPLIT, **fsdp)
        assert hasattr(trainer.model.model.layers[0].mlp.up_proj.weight, "placements")
        compare(grpo, {"capacity": 50}, **MOE, **SPLIT, **fsdp)
        compare(dpo, {"capacity": 50}, **fsdp)
        compare(plain, **fsdp)
        compare(prepared(sft, tile), activation_checkpointing=False, **fsdp)
        own_losses(**fsdp)
        compared_steps(**fsdp)
        media_move_and_every_rank_runs_each_tower(**fsdp)
        idle_rows_leave_the_ranks_level(**fsdp)


CHECKS = [
    under_ddp,
    own_losses,
    compared_steps,
    media_move_and_every_rank_runs_each_tower,
    idle_rows_leave_the_ranks_level,
    a_weight_that_only_the_loss_reads,
    ranks_get_equal_work,
    a_rank_may_have_no_rows,
    a_fault_on_one_rank_raises_on_all,
    code_on_one_rank_only,
    messages_go_over_gloo,
    with_a_static_graph,
    with_one_more_microbatch_on_a_rank,
    under_fsdp,
    under_fsdp1,
]

if __name__ == "__main__":
    gc.freeze()
    dist.init_process_group("gloo")
    for check in (each for each in CHECKS if each.__name__ in (sys.argv[2:] or [each.__name__])):
        check()
        print(f"passed {check.__name__}", flush=True)
    gc.collect()  # DDP must go before the group
    dist.destroy_process_group()
