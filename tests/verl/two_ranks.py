"""Each case runs verl's worker with and without us. Arguments choose cases by name."""

import sys
import warnings
from functools import cache, partial, wraps
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForImageTextToText

from packing.torch._step.measuring import measuring
from tests.verl.workers import counting, make_batch, make_worker, nested, policy_loss

# isort: split
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY
from verl.utils import tensordict_utils as tu
from verl.utils.metric import Metric
from verl.workers.engine import FSDPEngine, FSDPEngineWithLMHead
from verl.workers.utils.losses import sft_loss

from packing.torch._model.core.inspection import outermost
from tests.support.models import IMAGE, IMAGE_END, IMAGE_START, VIDEO, tiny_model, tiny_vision_model

FIXED = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 2}
DYNAMIC = {"use_dynamic_bsz": True, "max_token_len_per_gpu": 120}
SAVED, EXCESS = "packing/saved_share", "packing/computed_over_distinct"


def groups(count=4, prompt=30, images=(), has_videos=False):
    """Groups of four. The first has equal rewards, and those in `images` have an image."""
    random, samples = np.random.default_rng(0), []
    for group in range(count):
        shared = {"prompt": [3 + group, *random.integers(3, 40, prompt + group).tolist()]}
        if group in images:
            shared["prompt"][2:2] = [IMAGE_START, *[IMAGE] * 4, IMAGE_END]
            shared["media"] = {
                "pixel_values": torch.from_numpy(random.normal(size=(16, 12))).float(),
                "image_grid_thw": torch.tensor([[1, 4, 4]]),
                "images_seqlens": torch.tensor([16]),
            }
            if has_videos:  # as large as the image
                shared["prompt"][12:16] = [VIDEO] * 4
                shared["media"]["pixel_values_videos"] = shared["media"]["pixel_values"].flip(0)
                shared["media"]["video_grid_thw"] = torch.tensor([[1, 2, 8]])
        for _ in range(4):
            response = random.integers(3, 40, random.integers(2, 9)).tolist()
            sample = {**shared, "response": response, "advantage": random.normal() * bool(group)}
            if images:
                sample["positions"] = torch.arange(len(shared["prompt"] + response)).repeat(4, 1)
                if group in images:
                    sample["positions"][1:, 3:7] = 3 + torch.tensor(
                        [[0] * 4, [0, 0, 1, 1], [0, 1] * 2]
                    )
                    sample["positions"][1:, 7:] -= 2
            samples.append(sample)
    return [samples[at] for at in random.permutation(len(samples))]


def pair(model, settings=(), **engine):
    return [make_worker(model, is_packed, settings, **engine) for is_packed in (False, True)]


@cache
def usual():
    return pair(tiny_model("qwen3"))


def numbers(value):
    if isinstance(value, Metric):
        return numbers(value.values)
    return [x for each in value for x in numbers(each)] if isinstance(value, list) else [value]


def assert_close(ours, theirs, tolerance):
    gap = (ours - theirs).norm() / theirs.norm().clamp(min=1e-30)
    assert gap <= tolerance, f"they differ by {gap}"


def compare(
    workers,
    loss=None,
    samples=None,
    tolerance=2e-5,
    most=0.7,
    batch=make_batch,
    infers=True,
    **settings,
):
    """A pass without gradients and an update. Ours computes at most `most` of verl's tokens."""
    found, settings = [], {**FIXED, **settings}
    for worker in workers:
        data = partial(batch, samples or groups(), **settings)
        worker.set_loss_fn(loss or policy_loss())
        if worker is workers[1] and not hasattr(worker, "gradient"):  # these two have our checks
            first = worker.infer_batch(data())["log_probs"].values().float()
            worker.train_batch(data())
            assert_close(first, found[0][0]["log_probs"].values().float(), tolerance)
            assert_close(worker.gradient, workers[0].gradient, tolerance)
        torch.manual_seed(0)
        with counting(worker) as tokens:
            outputs = worker.infer_batch(data()) if infers else {"metrics": {}}
            metrics = tu.get(worker.train_batch(data()), "metrics")
        counts = torch.tensor([sum(tokens), max(tokens)])
        dist.all_reduce(counts, dist.ReduceOp.MAX)
        found.append((outputs, metrics, counts))
    (their_outputs, theirs, their_counts), (outputs, ours, counts) = found

    assert_close(workers[1].gradient, workers[0].gradient, tolerance)
    assert set(outputs.keys()) == set(their_outputs.keys())
    for name in set(outputs.keys()) - {"metrics"}:
        assert outputs[name].offsets().equal(their_outputs[name].offsets())
        assert_close(
            outputs[name].values().float(), their_outputs[name].values().float(), tolerance
        )
    for mine, other in ((ours, theirs), (outputs["metrics"], their_outputs["metrics"])):
        for name in (each for each in other if not each.startswith("perf/")):
            # bfloat16 keeps about three digits of a metric.
            close = {
                "rtol": min(10 * tolerance, 0.02),
                "atol": min(10 * tolerance, 5e-3),
                "err_msg": name,
            }
            np.testing.assert_allclose(numbers(mine[name]), numbers(other[name]), **close)
    assert counts[0] <= most * their_counts[0], (counts, their_counts)
    assert counts[1] <= their_counts[1]
    return ours


def defaults():
    """FSDP1 in bfloat16, with compiled entropy."""
    workers = pair(tiny_model("qwen3"), mixed_precision=None, use_torch_compile=True)
    compare(workers, policy_loss("gpg"), tolerance=0.05, calculate_entropy=True)


def batches_and_metrics():
    for settings in (
        FIXED,
        DYNAMIC,
        {"use_remove_padding": False},
        {"micro_batch_size_per_gpu": 8},
    ):
        metrics = compare(usual(), **settings)
        assert metrics[SAVED] > 0.5 and 0 < metrics[EXCESS] < 1.1, metrics


def fsdp2_without_remove_padding():
    workers = pair(tiny_model(), {"use_remove_padding": False}, strategy="fsdp2")
    compare(workers)
    compare(workers, **DYNAMIC)


def a_mixture_of_experts():
    compare(pair(tiny_model("mixtral"), use_no_sync_for_gradient_accumulation=False))


def policy_losses():
    compare(usual())
    for mode in sorted(POLICY_LOSS_REGISTRY.keys() - {"vanilla"}):
        compare(usual(), policy_loss(mode), samples=groups(3), infers=False, most=0.8)
    for mode in ("seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"):
        compare(usual(), policy_loss(loss_agg_mode=mode), samples=groups(3), infers=False)
    assert not usual()[1].engine.updates.predicting._next_length  # no prediction was wrong


def entropy_kl_and_temperature():
    loss = policy_loss(entropy_coeff=0.1, use_kl_loss=True, kl_loss_coef=0.1)
    compare(usual(), loss, calculate_entropy=True, calculate_sum_pi_squared=True, temperature=0.7)
    compare(usual(), loss, calculate_entropy=True, temperature=torch.linspace(0.5, 2, 8), most=1)


def a_loss_of_ones_own():
    """It reads every output, adds over nothing, and runs once for each micro-batch, in order."""
    seen = []

    def loss(model_output, data, dp_group):
        seen.append(data["input_ids"].values().tolist())
        return model_output["log_probs"].values().std(), {"calls": len(data)}

    compare(usual(), loss, **DYNAMIC)
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


def sft():
    def batch(samples, **settings):
        data = make_batch(samples, **settings)
        pairs = zip(data["prompts"].unbind(), data["responses"].unbind(), strict=True)
        data["loss_mask"] = nested([0] * len(x) + [1] * len(y) for x, y in pairs)
        return data

    compare(usual(), partial(sft_loss, config=None), batch=batch, **DYNAMIC)


def nothing_shared_or_no_gradient():
    alone = [{**each, "prompt": [3 + at] * 9, "advantage": 1} for at, each in enumerate(groups())]
    compare(usual(), samples=alone, most=1)
    compare(usual(), policy_loss("kl_cov"), samples=alone, most=1)
    compare(usual(), samples=[{**each, "advantage": 0} for each in groups()])


def memory():
    """The peak of allocated bytes on either rank, in each kind of pass, with our checks in it."""
    peaks = []
    for worker in pair(tiny_model("qwen3", head_dim=64, intermediate_size=512), strategy="fsdp2"):
        worker.set_loss_fn(policy_loss())
        for run in (worker.infer_batch, worker.train_batch):
            data = make_batch(groups(2, prompt=200), **FIXED)
            with measuring(torch.nn.Module(), set()) as found:
                run(data)
            peaks.append(found.peak)
    dist.all_reduce(peaks := torch.tensor(peaks), dist.ReduceOp.MAX)
    assert (peaks[2:] <= 1.02 * peaks[:2]).all(), peaks


def mini_batches():
    """As the RL trainer asks for an update."""
    worker = usual()[1]
    worker.set_loss_fn(policy_loss())
    metrics = worker.train_mini_batch(make_batch(groups(), num_mini_batch=2, **FIXED))["metrics"]
    assert len(metrics[SAVED]) == 2 and min(metrics[SAVED]) > 0


def lora():
    for strategy in ("fsdp", "fsdp2"):
        workers = pair(tiny_model("qwen3"), {"lora_rank": 4}, strategy=strategy)
        for worker in workers:
            for weight in filter(lambda x: x.requires_grad, worker.engine.module.parameters()):
                weight.data += 0.05
        compare(workers)
        compare(workers, no_lora_adapter=True)
    with_images(pair(tiny_vision_model("qwen3_vl"), {"lora_rank": 4}), images=(1, 2))


def float16():
    workers = pair(tiny_model("qwen3"), mixed_precision={"param_dtype": "fp16"})
    for worker in workers:
        worker.engine.scaler = type(worker.engine.scaler)("cpu", init_scale=64.0)
    compare(workers, policy_loss("gpg"), tolerance=0.01)


@mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor)
def a_reference():
    workers = pair(tiny_model("qwen3"), forward_only=True)
    data = partial(make_batch, groups(), compute_loss=False, **FIXED)
    theirs, ours = (each.infer_batch(data())["log_probs"].values() for each in workers)
    assert_close(ours, theirs, 2e-5)


def with_images(workers, images=(0, 1, 2, 3), has_videos=False, **settings):
    patches = [[], []]
    for worker, seen in zip(workers, patches, strict=True):
        tower = outermost(worker.engine.module).model.visual.patch_embed
        tower.register_forward_pre_hook(lambda _, x, seen=seen: seen.append(len(x[0])))
    compare(workers, samples=groups(images=images, has_videos=has_videos), **settings)
    assert max(patches[1]) <= max(patches[0]), patches


def qwen3_vl():
    workers = pair(tiny_vision_model("qwen3_vl"))
    with_images(workers, images=(1, 2))
    with_images(workers, has_videos=True)
    with_images(pair(tiny_vision_model("qwen3_vl"), strategy="fsdp2"), images=(0,))


def qwen2_5_vl():
    """With remove-padding, verl's attention needs a GPU, so only ours runs that way."""
    model = tiny_vision_model("qwen2_5_vl")
    workers = pair(model, {"use_remove_padding": False})
    with_images(workers)
    worker = make_worker(model, is_packed=True)
    worker.set_loss_fn(policy_loss())
    worker.train_batch(make_batch(groups(images=range(4)), **FIXED))
    assert_close(worker.gradient, workers[0].gradient, 2e-5)


def qwen3_5():
    config = tiny_vision_model("qwen3_vl").config
    text = {
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
        **config.text_config.to_diff_dict(),
        "layer_types": ["linear_attention", "full_attention"],
    }
    text["rope_parameters"] |= {"partial_rotary_factor": 1.0}
    parts = {"text_config": text, "vision_config": config.vision_config.to_diff_dict()}
    parts = {k: {x: y for x, y in v.items() if x != "model_type"} for k, v in parts.items()}
    config = AutoConfig.for_model("qwen3_5", **parts, image_token_id=IMAGE)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*whole path")
        model = AutoModelForImageTextToText.from_config(config)
        with_images(pair(model, strategy="fsdp2"), images=(1, 2), tolerance=1e-4)


def what_runs_as_it_is():
    def leaking(*_):
        workers = pair(tiny_model("qwen3"))
        for worker in workers:
            layer = worker.engine.module.model.layers[0].mlp
            layer.register_forward_hook(lambda _, __, output: output + output.mean(1, True))
        return workers

    for workers, settings, cause in (
        (leaking(), {}, "cannot be packed"),
        (usual(), {"distillation_use_topk": True, "loss": _distilling}, "distillation"),
    ):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert compare(workers, tolerance=0, most=1, **settings)[SAVED] == 0
        said = [str(each.message) for each in caught if "packing off" in str(each.message)]
        assert [cause in each for each in said] == [True] * (dist.get_rank() == 0), said


def a_patched_engine():
    """A patch may add a router's loss, or weigh the micro-batches."""
    for name, owner in (
        ("forward_step", FSDPEngineWithLMHead),
        ("forward_backward_batch", FSDPEngine),
    ):
        stock = getattr(owner, name)

        @wraps(stock)
        def doubled(engine, data, loss_function, forward_only=False, stock=stock):
            def loss(**given):
                value, metrics = loss_function(**given)
                return 2 * value, metrics

            return stock(engine, data, loss, forward_only)

        with mock.patch.object(owner, name, doubled):
            assert compare(usual(), tolerance=0, most=1)[SAVED] == 0
    assert compare(usual())[SAVED] > 0.5


def the_gain_outlives_a_nan_advantage():
    worker = usual()[1]
    worker.set_loss_fn(policy_loss())
    counts = []
    for advantage in (1.0, np.nan, 1.0):
        samples = [
            {**each, "advantage": advantage if at == 2 else 1} for at, each in enumerate(groups())
        ]
        with counting(worker) as tokens:
            worker.train_batch(make_batch(samples, **FIXED))
        counts.append(sum(tokens))
    assert counts[2] == counts[0], counts


def a_loss_runs_about_twice_for_each_microbatch():
    worker, stock, runs = usual()[1], core_algos.agg_loss, []
    worker.set_loss_fn(policy_loss())
    with mock.patch.object(core_algos, "agg_loss", lambda **x: runs.append(1) or stock(**x)):
        worker.train_batch(
            make_batch(groups(16), micro_batch_size_per_gpu=8, use_dynamic_bsz=False)
        )
    assert 4 < len(runs) <= 3 * 4, len(runs)


def _distilling(model_output=None, student_logits=None, **_):
    if student_logits is not None:
        return {"distillation_losses": student_logits.square().mean(dim=-1)}
    return model_output["distillation_losses"].values().mean(), {}


def ulysses():
    """It needs FlashAttention to be right, so this shows only that we stay out of it."""
    workers = pair(tiny_model("qwen3"), ulysses_sequence_parallel_size=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for worker in workers * 2:
            worker.set_loss_fn(policy_loss())
            worker.train_batch(make_batch([x for x in groups(2) for _ in range(2)], **FIXED))
    assert workers[0].gradient.equal(workers[1].gradient)
    assert sum("Ulysses" in str(each.message) for each in caught) == (dist.get_rank() == 0)


def fused_head():
    """Last, since verl patches the models' classes for good."""
    fused = {"use_fused_kernels": True, "fused_kernel_options": {"impl_backend": "torch"}}
    loss, settings = policy_loss(entropy_coeff=0.1), {"calculate_entropy": True, "temperature": 0.7}
    compare(pair(tiny_model(), fused), loss, **settings)
    with_images(pair(tiny_vision_model("qwen3_vl"), fused), loss=loss, **settings)
    tied = tiny_model(tie_word_embeddings=True)
    compare(pair(tied, fused | {"use_remove_padding": False}, strategy="fsdp2"), loss, **settings)
    # Here verl's gradient for the head depends on which rank has a row, so the rows stay.
    workers = pair(tiny_vision_model("qwen3_vl"), fused, strategy="fsdp2")
    with_images(workers, loss=loss, most=0.9, **settings)


CASES = (
    *(defaults, batches_and_metrics, fsdp2_without_remove_padding, policy_losses),
    *(entropy_kl_and_temperature, a_loss_of_ones_own, sft, nothing_shared_or_no_gradient),
    *(memory, mini_batches, a_mixture_of_experts, lora, float16, a_reference),
    *(qwen3_vl, qwen2_5_vl, qwen3_5),
    *(a_patched_engine, the_gain_outlives_a_nan_advantage),
    *(a_loss_runs_about_twice_for_each_microbatch,),
    *(what_runs_as_it_is, ulysses, fused_head),
)

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for case in CASES:
        if case.__name__ in sys.argv or len(sys.argv) == 1:
            case()
    print("every case passed", flush=True)
    dist.destroy_process_group()
