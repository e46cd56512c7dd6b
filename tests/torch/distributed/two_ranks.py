"""Checks that run on two gloo ranks. `test_distributed.py` starts this under torchrun, once."""

import gc
import itertools
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard, prepare_data_loader
from tensordict import TensorDict
from torch.distributed import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy, pad
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import (
    Trainer,
    TrainingArguments,
    get_linear_schedule_with_warmup,
    get_wsd_schedule,
)

from packing import OversizeError, PackingError, StreamPacker, pack_stream, schedule
from packing.compat.verl import rearrange_micro_batches
from packing.torch import (
    PackedBatchSampler,
    PackedCollator,
    PackedTrainerMixin,
    check_agreement,
    check_isolation,
    enable_packing,
    equal_counts,
    gather,
    loss_scale,
    microbatches,
    packing_stats,
    prepare_loader,
    scatter,
    sum_loss,
    token_logprobs,
)
from packing.torch._distributed.exchange import Ranks
from tests.support.architectures import leaky, padded_batch, small
from tests.support.comparing import by_logits
from tests.support.models import lengths_of, rollouts, tiny_model, tiny_vision_model

SAMPLES = rollouts(11)
LENGTHS = lengths_of(SAMPLES)
LOSS_TOKENS = [sample["loss_tokens"] for sample in SAMPLES]


def unpacked_gradient(model, samples, by):
    losses = [
        model(torch.tensor([s["input_ids"]]), labels=torch.tensor([s["labels"]])).loss
        for s in samples
    ]
    weights = torch.tensor([s["loss_tokens"] if by == "token" else 1 for s in samples])
    return torch.autograd.grad(
        (torch.stack(losses) * weights).sum() / weights.sum(), list(model.parameters())
    )


def check_gradient(parallel, batches, scales, samples, by):
    parallel.zero_grad()
    for batch, scale in zip(batches, scales, strict=False):
        logits = parallel(**batch).logits[0, :-1]
        losses = pad(cross_entropy(logits, batch["labels"][0, 1:], reduction="none"), (1, 0))
        (sum_loss(losses, batch["labels"] != -100, batch, by) * scale).backward()
    ours = [parameter.grad for parameter in parallel.parameters()]
    torch.testing.assert_close(
        ours, list(unpacked_gradient(parallel.module, samples, by)), atol=1e-5, rtol=1e-4
    )


def gradients_do_not_depend_on_the_split(_):
    rank = dist.get_rank()
    for name, attention in itertools.product(["llama", "gpt2"], ["eager", "sdpa"]):
        parallel = DistributedDataParallel(tiny_model(name, attention))
        for by, (capacity, multiple, align) in itertools.product(
            ["token", "sample"], [(200, 1, 1), (32, 1, 4), (24, 7, 1)]
        ):
            collate = PackedCollator(align=align, pad_to_multiple=8)
            options = {"multiple_of": multiple, "align": align, "loss_tokens": LOSS_TOKENS}
            plan = schedule(LENGTHS, capacity, ranks=2, shortfall="empty", **options)
            batches = [collate([SAMPLES[i] for i in each]) for each in plan[rank]]
            check_gradient(parallel, batches, itertools.repeat(loss_scale(plan, by)), SAMPLES, by)

            sampler = PackedBatchSampler(LENGTHS, 32, multiple_of=2, loss_tokens=LOSS_TOKENS)
            loader = DataLoader(SAMPLES, batch_sampler=sampler, collate_fn=PackedCollator())
            window = [SAMPLES[i] for each in sampler.plan for batch in each[:2] for i in batch]
            check_gradient(
                parallel, loader, itertools.islice(sampler.loss_scales(by), 2), window, by
            )


def scatter_and_gather(_):
    rank = dist.get_rank()
    table = torch.arange(11_000).reshape(11, -1)
    rows = [table[i, :n] for i, n in enumerate(LENGTHS)]
    plan = schedule(LENGTHS, 40, ranks=2, subset=range(1, 11), loss_tokens=LOSS_TOKENS)
    share = scatter(*((rows, plan) if rank == 1 else (None, None)), src=1)
    assert (share.indices, loss_scale(share)) == (plan[rank], loss_scale(plan))
    own = [row for batch in share for row in batch]
    assert all(row.untyped_storage().nbytes() == row.nbytes for row in own)
    expected = [None, *(row.tolist() for row in rows[1:])]
    assert gather([row.tolist() for row in own], share) == (None if rank else expected)
    assert gather([row.tolist() for row in own], plan, dst=None) == expected
    for dtype in (torch.uint16, torch.float8_e4m3fn, torch.bfloat16, torch.bool):
        odd = [torch.ones(n % 3, 2).to(dtype) for n in LENGTHS]
        share = scatter(odd, schedule(LENGTHS, 40, ranks=2))
        torch.testing.assert_close(
            gather(itertools.chain(*share), share, dst=None), odd, atol=0, rtol=0
        )


def tensors_travel_as_their_own_bytes(_):
    ranks = Ranks.of(dist.new_group([0, 1]))
    table = torch.arange(10_000.0, requires_grad=True).view(100, 100)
    views = [table[3, :5], table[:, 7], table[:1, 7], table[2, 2], table[:0], table[:2, :3].T]
    found = ranks.gather(views)
    assert found[ranks.rank] is views
    torch.testing.assert_close(found[1 - ranks.rank], views, atol=0, rtol=0)
    for each in found[1 - ranks.rank]:
        assert each.untyped_storage().nbytes() == each.nbytes and not each.requires_grad


def streams_get_equal_counts(_):
    rank = dist.get_rank()
    bins = list(pack_stream([5] * (4 + 6 * rank), 10, length=int))
    assert list(equal_counts(bins, list)) == bins + [[]] * (5 - len(bins))
    with pytest.raises(OversizeError if rank else PackingError):
        list(equal_counts(pack_stream([5, 11 * rank], 10, length=int), list))


def a_stream_never_resumes_with_another_ranks_items(folder):
    def filled(*items):
        packer = StreamPacker(10, length=int)
        for item in items:
            packer.add(item)
        return packer

    rank = dist.get_rank()
    checkpoint.save({f"stream-{rank}": filled(3 + rank)}, checkpoint_id=f"{folder}/own")
    checkpoint.load({f"stream-{rank}": (loaded := filled())}, checkpoint_id=f"{folder}/own")
    assert list(loaded.flush()) == [[3 + rank]]

    checkpoint.save({"stream": filled(3 + rank)}, checkpoint_id=f"{folder}/one")
    try:
        checkpoint.load({"stream": (loaded := filled())}, checkpoint_id=f"{folder}/one")
        assert list(loaded.flush()) == [[3 + rank]]
    except PackingError as error:
        assert "a key of its own" in str(error)


def a_prepared_scheduler_never_ends_early(_):
    def rates(make, factor):
        accelerator = Accelerator(cpu=True)
        sampler = PackedBatchSampler([5] * 28, 10)
        loader = prepare_loader(accelerator, DataLoader(range(28), batch_sampler=sampler))
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 1.0)
        optimizer, scheduler = accelerator.prepare(optimizer, make(optimizer, factor * len(loader)))
        found = []
        for _ in loader:
            found += scheduler.get_last_lr()
            optimizer.step()
            scheduler.step()
        return found

    schedulers = torch.optim.lr_scheduler

    def after_warming_up(optimizer, steps):
        phases = (
            schedulers.LinearLR(optimizer, 0.1, 1, 2),
            schedulers.CosineAnnealingLR(optimizer, steps - 2),
        )
        return schedulers.SequentialLR(optimizer, list(phases), [2])

    for make in (
        after_warming_up,
        lambda optimizer, steps: get_wsd_schedule(optimizer, 0, 2, steps, min_lr_ratio=0.1),
        lambda optimizer, steps: get_linear_schedule_with_warmup(optimizer, 0, steps),
        lambda optimizer, steps: schedulers.LambdaLR(optimizer, lambda x: max(1 - x / steps, 0)),
        lambda optimizer, steps: schedulers.LinearLR(optimizer, 1.0, 0.0, steps),
        schedulers.CosineAnnealingLR,
    ):
        found = rates(make, 2)
        assert len(found) == 7 and min(found) > 0
        with pytest.raises(PackingError, match="num_processes times the steps"):
            rates(make, 1)


def only_on_rank_1():
    assert dist.get_rank() == 1


class Unreadable:
    def __reduce__(self):
        return only_on_rank_1, ()


def errors_reach_every_rank(_):
    rank = dist.get_rank()
    first = dist.new_group([0])
    if rank:
        with pytest.raises(PackingError, match="not in the group"):
            scatter(None, None, group=first)
    else:
        assert scatter("a", schedule([1], 1), group=first) == [["a"]]
    plan = schedule(LENGTHS, 40, ranks=2)
    check_agreement(plan)
    check_agreement(PackedBatchSampler(LENGTHS, 40))
    for error, message, call in [
        (PackingError, "got 2 samples", lambda: scatter([1, 2], plan)),
        (PackingError, "must pass the samples", lambda: scatter(None, None)),
        (PackingError, "for 1 ranks", lambda: scatter(SAMPLES, schedule(LENGTHS, 40))),
        (PackingError, "rank 0 failed.*pickle", lambda: scatter([threading.Lock()] * 11, plan)),
        (
            OversizeError,
            "over the capacity",
            lambda: scatter(SAMPLES, lambda: schedule(LENGTHS, 5)),
        ),
        (
            PackingError,
            "rank 1 passed 0",
            lambda: gather([] if rank else itertools.chain(*plan[0]), plan),
        ),
        (PackingError, "rank 0 failed", lambda: scatter([Unreadable()] * 11, plan)),
        (
            PackingError,
            "rank 0 failed",
            lambda: gather([Unreadable() for each in plan[rank] for _ in each], plan),
        ),
        (PackingError, "src is 2", lambda: scatter(SAMPLES, plan, src=2 + rank)),
        (PackingError, "plans differ", lambda: check_agreement(schedule(LENGTHS, 40 + rank))),
    ]:
        with pytest.raises(error, match=message):
            call()


def accelerate_neither_shards_again_nor_loses_state(folder):
    def prepared():
        accelerator = Accelerator(cpu=True)
        sampler = PackedBatchSampler([5] * 16, 10)
        loader = DataLoader(range(16), batch_sampler=sampler, collate_fn=list, num_workers=1)
        return accelerator, loader, prepare_loader(accelerator, loader)

    accelerator, plain, loader = prepared()
    first = list(loader)
    assert len(loader) == len(first) == 4
    second = []
    for batch in loader:
        second.append(batch)
        if len(second) == 1:
            accelerator.save_state(folder)
    assert first != second
    dist.barrier()
    accelerator, plain, loader = prepared()
    accelerator.load_state(folder)
    assert list(loader) == second[1:]
    with pytest.raises(PackingError, match="a second time"):
        list(accelerator.prepare(plain))
    for replicas, dispatch in ((2, True), (1, True), (1, False)):
        sampler = PackedBatchSampler([5] * 14, 10, num_replicas=replicas)
        with pytest.raises(PackingError, match="prepare_loader"):
            other = DataLoader(range(14), batch_sampler=sampler)
            prepare_data_loader(other, "cpu", put_on_device=True, dispatch_batches=dispatch)
    # Past the first guard, as if Accelerate had renamed its parts.
    renamed = type("Other", (BatchSamplerShard,), {})
    with pytest.raises(PackingError, match="a second time"):
        list(renamed(PackedBatchSampler([5] * 16, 10), 2, dist.get_rank(), even_batches=False))
    with pytest.raises(AttributeError, match="no skip_first_batches"):
        accelerator.skip_first_batches(loader, 1)

    # The docs' rule for a scheduler: it ends with the epoch.
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    steps = len(loader) * accelerator.num_processes
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps))
    rates = []
    for _ in loader:
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert rates == pytest.approx([1, 0.75, 0.5, 0.25])


class PackedTrainer(PackedTrainerMixin, Trainer):
    def training_step(self, model, inputs, *rest):
        self.seen.append(inputs["index"].tolist() if "index" in inputs else [])
        return super().training_step(model, inputs, *rest)


def trainer_serves_every_sample_and_resumes(folder):
    samples = rollouts(40)

    def train(checkpoint=None):
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            num_train_epochs=2,
            gradient_accumulation_steps=2,
            save_steps=1,
            report_to="none",
            disable_tqdm=True,
        )
        sampler = PackedBatchSampler(lengths_of(samples), 50, multiple_of=2)
        trainer = PackedTrainer(
            tiny_model(), arguments, train_dataset=samples, batch_sampler=sampler
        )
        trainer.seen = []
        trainer.train(resume_from_checkpoint=checkpoint)
        dist.barrier()
        return trainer, sampler

    whole, sampler = train()
    expected = []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        expected += sampler
    assert whole.seen == expected
    step = len(sampler) // 2 + 1
    resumed, _ = train(f"{folder}/checkpoint-{step}")
    assert resumed.seen == expected[2 * step :]
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())

    # An odd count, so that Accelerate repeats samples to even out the ranks.
    predicted = whole.predict(samples[:21])
    for sample, logits, labels in zip(samples[:21], *predicted[:2], strict=True):
        length = len(sample["labels"])
        assert labels[:length].tolist() == sample["labels"] and (labels[length:] == -100).all()
        alone = whole.model(torch.tensor([sample["input_ids"]])).logits[0]
        torch.testing.assert_close(torch.tensor(logits[:length]), alone, atol=1e-4, rtol=1e-4)


def trainer_resumes_on_more_ranks_and_weighs_by_label(folder):
    def make(model, samples, **settings):
        quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
        arguments = TrainingArguments(folder, optim="sgd", **quiet, **settings)
        trainer = PackedTrainer(model, arguments, train_dataset=samples, capacity=50)
        trainer.seen = []
        return trainer

    resumed = make(tiny_model(), rollouts(21), num_train_epochs=1)
    resumed.train("tests/promises/checkpoint-2")  # saved by one rank
    served = [None, None]
    dist.all_gather_object(served, list(itertools.chain(*resumed.seen)))
    assert sorted([0, 14, 19, 1, 5, 7, 10, 12, *served[0], *served[1]]) == list(range(21))

    model, unpacked = (tiny_vision_model("qwen3_vl") for _ in range(2))
    samples = [{**s, "input_ids": [n % 40 for n in s["input_ids"]]} for s in SAMPLES]
    make(
        model,
        samples,
        max_steps=1,
        gradient_accumulation_steps=4,
        learning_rate=1.0,
        max_grad_norm=0,
    ).train()
    losses = [
        unpacked(torch.tensor([s["input_ids"]]), labels=torch.tensor([s["labels"]])).loss
        * s["loss_tokens"]
        for s in samples
    ]
    (sum(losses) / sum(LOSS_TOKENS)).backward()
    torch.optim.SGD(unpacked.parameters(), lr=1).step()
    torch.testing.assert_close(model.state_dict(), unpacked.state_dict(), atol=1e-5, rtol=1e-4)


def a_packed_model_under_ddp_and_fsdp(_):
    rank, batch = dist.get_rank(), padded_batch()
    follows_a_token = batch["attention_mask"] * batch["attention_mask"].roll(1, 1) > 0
    batch["labels"] = batch["input_ids"].where(follows_a_token, -100)
    plain = small("qwen3")
    plain(**batch).loss.backward()
    own = {name: rows[5:] if rank else rows[:5] for name, rows in batch.items()}

    def sharded(model):
        mesh = init_device_mesh("cpu", (2,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        return model

    for wrap in (DistributedDataParallel, sharded):
        model = wrap(enable_packing(small("qwen3"), share_prefixes=True))
        parts = microbatches(own, 45, group=dist.group.WORLD, share_prefixes=True)
        assert len(parts) == 2
        for part, weight in zip(parts, parts.loss_weights(), strict=True):
            (model(**part).loss * weight).backward()
        ours = [p.grad.full_tensor() if wrap is sharded else p.grad for p in model.parameters()]
        torch.testing.assert_close(ours, [p.grad for p in plain.parameters()], atol=1e-5, rtol=1e-4)

    for message, bad, capacity in [
        ("over the capacity", own, 23),
        ("3 rows is too few", own, 24),
        ("has 1 rows", {**own, "text": ["a"] * (1 if rank else 5)}, 45),
    ]:
        with pytest.raises(PackingError, match=message):
            microbatches(bad, capacity, group=dist.group.WORLD)


def the_trial_leaves_a_sharded_model_whole(_):
    batch, mesh = padded_batch(), init_device_mesh("cpu", (2,))

    def gradients(model):
        optimizer = torch.optim.SGD(model.parameters())
        model(**batch).logits[batch["attention_mask"] > 0].square().mean().backward()
        found = [p.grad for p in optimizer.param_groups[0]["params"]]
        return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in found]

    def sharded(model):
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        return model

    def fails_if_packed(_, inputs):
        assert inputs[0].shape[0] > 1

    faulty, broken = sharded(leaky(small("llama"))), sharded(small("llama"))
    broken.model.layers[1].mlp.register_forward_pre_hook(fails_if_packed)
    for model, cause in (faulty, "see each other"), (broken, "does not run on a packed row"):
        with pytest.raises(PackingError, match=cause):
            enable_packing(model)
    whole, by_its_decoder = sharded(small("llama")), sharded(small("llama"))
    assert check_isolation(whole)
    enable_packing(whole, share_prefixes=True)
    enable_packing(by_its_decoder.model, share_prefixes=True)
    expected = gradients(small("llama"))
    for model in broken, whole, by_its_decoder:
        torch.testing.assert_close(gradients(model), expected, atol=1e-5, rtol=1e-3)
    assert packing_stats(whole) == packing_stats(by_its_decoder)
    torch.testing.assert_close(gradients(faulty), gradients(leaky(small("llama"))))


def an_unprepared_model_keeps_samples_apart(_):
    samples = [{"input_ids": each["input_ids"]} for each in rollouts(4)]
    mine = samples[:1] if dist.get_rank() else samples[1:]

    def sharded(model):
        return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

    for name, wrap in itertools.product(("mamba", "llama"), (DistributedDataParallel, sharded)):
        whole, model = tiny_model(name, "eager"), tiny_model(name, "eager")
        for each in samples:
            (whole(torch.tensor([each["input_ids"]])).logits.square().mean(-1).sum() / 2).backward()
        parallel = wrap(model)
        parallel(**PackedCollator()(mine)).logits.square().mean(-1).sum().backward()
        found = [p.grad for p in model.parameters()]
        found = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in found]
        torch.testing.assert_close(
            found, [p.grad for p in whole.parameters()], atol=1e-4, rtol=1e-3
        )


def token_logprobs_through_wrappers(_):
    def sharded(units):
        def wrap(model):
            for unit in (*model.model.layers, *units(model), model):
                fully_shard(unit)
            return model

        return wrap

    whole = padded_batch(240)  # the ranks' heads run in different numbers of pieces
    mine = {name: each[1:] if dist.get_rank() else each[:1] for name, each in whole.items()}
    plain = small("granite", logits_scaling=2.0, tie_word_embeddings=False)
    (by_logits(plain, **whole).sum() / 2).backward()
    heads = (lambda _: (), lambda m: [m.lm_head], lambda m: [[m.model.norm, m.lm_head]])
    for wrap, packs in itertools.product((DistributedDataParallel, *map(sharded, heads)), (0, 1)):
        model = small("granite", logits_scaling=2.0, tie_word_embeddings=False)
        wrapped = wrap(enable_packing(model, share_prefixes=True) if packs else model)
        for _ in range(2):
            model.zero_grad()
            found = token_logprobs(wrapped, **mine)
            found.sum().backward()
            torch.testing.assert_close(found, by_logits(plain, **mine), atol=1e-4, rtol=1e-4)
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            gradient = ours.grad.full_tensor() if hasattr(ours.grad, "placements") else ours.grad
            assert (gradient - theirs.grad).norm() <= 1e-4 * theirs.grad.norm()


def microbatches_have_one_class_a_slot(_):
    rank, world = dist.get_rank(), dist.group.WORLD
    kinds = ["text"] * 3 + ["image"] * 6 if rank else ["image"] * 3 + ["text"] * 4
    batch = {"attention_mask": torch.ones(len(kinds), 5), "kind": kinds}
    for options, count in [({}, 5), ({"seed": 4}, 5), ({"multiple_of": 2}, 6)]:
        parts = microbatches(batch, 10, group=world, classes="kind", **options)
        slots = [None, None]
        dist.all_gather_object(slots, [set(part["kind"]) for part in parts])
        assert slots[0] == slots[1]
        assert list(map(len, slots[0])) == [1] * count
    with pytest.raises(PackingError, match="the class 'video' has 0 items"):
        microbatches(batch, 10, group=world, classes=[*kinds[:-1], "video" if rank else "text"])
    with pytest.raises(PackingError, match="the same seed"):
        microbatches(batch, 10, group=world, classes="kind", seed=rank)


def verl_ranks_agree_on_the_count(_):
    rows = 12 if dist.get_rank() else 7
    mask = torch.ones(rows, 6, dtype=torch.int64)
    batch = TensorDict({"input_ids": mask, "attention_mask": mask}, batch_size=rows)
    for options, count in [
        ({}, 4),
        ({"num_batches_divided_by": 3}, 6),
        ({"same_micro_num_in_dp": False}, 4 if dist.get_rank() else 3),
    ]:
        assert len(rearrange_micro_batches(batch, 20, dist.group.WORLD, **options)[0]) == count


CHECKS = [
    a_stream_never_resumes_with_another_ranks_items,
    a_prepared_scheduler_never_ends_early,
    verl_ranks_agree_on_the_count,
    gradients_do_not_depend_on_the_split,
    scatter_and_gather,
    tensors_travel_as_their_own_bytes,
    a_packed_model_under_ddp_and_fsdp,
    the_trial_leaves_a_sharded_model_whole,
    an_unprepared_model_keeps_samples_apart,
    token_logprobs_through_wrappers,
    microbatches_have_one_class_a_slot,
    streams_get_equal_counts,
    trainer_resumes_on_more_ranks_and_weighs_by_label,
    errors_reach_every_rank,
    accelerate_neither_shards_again_nor_loses_state,
    trainer_serves_every_sample_and_resumes,
]

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for check in (each for each in CHECKS if sys.argv[2:] in ([], [each.__name__])):
        check(f"{sys.argv[1]}/{check.__name__}")
        print(f"passed {check.__name__}", flush=True)
    gc.collect()  # DDP must go before the group
    dist.destroy_process_group()
