"""`packing.megatron` on two gloo ranks, under Megatron's own schedules, against the stock model."""

import random
import warnings

from tests.megatron.models import VOCABULARY, gradient_of, make_chunks, parallel
from tests.support.closeness import assert_close

# isort: split
import pytest
import torch
import torch.distributed as dist
from megatron.core import mpu
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func

from packing import PackingError, PrefixTree
from packing.megatron import disable_packing, enable_packing, packing_stats

TENSOR, PIPELINE = {"tensor_model_parallel_size": 2}, {"pipeline_model_parallel_size": 2}
EXPERTS = {"num_moe_experts": 4, "moe_router_topk": 2}
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTED |= {"recompute_num_layers": 1}
SHARED = [
    {},
    {"positions": "none"},
    TENSOR,
    TENSOR | {"sequence_parallel": True} | RECOMPUTED,
    PIPELINE | RECOMPUTED,
    PIPELINE | {"virtual_pipeline_model_parallel_size": 2, "num_layers": 4},
    EXPERTS | {"expert_model_parallel_size": 2, "recompute_granularity": "selective"},
    {"bf16": True, "params_dtype": torch.bfloat16},
]
NOT_SHARED = [
    (EXPERTS | {"moe_aux_loss_coeff": 0.1}, "router's loss"),
    (EXPERTS | {"moe_expert_capacity_factor": 0.5}, "drop tokens"),
    (EXPERTS | {"moe_input_jitter_eps": 0.1}, "random numbers"),
    ({"hidden_dropout": 0.1}, "dropout"),
    ({"positions": "learned_absolute"}, "not rotary"),
]


def samples_of(seed):
    """A random tree. A sample may repeat another, or end inside one. Seed 0 shares nothing."""
    rng = random.Random(seed and seed + 100 * mpu.get_data_parallel_rank())
    samples = []
    for index in range(6):
        stem = rng.choice(samples)[: rng.randint(5, 30)] if samples and seed else [index]
        samples.append(
            stem + rng.choices(range(VOCABULARY), k=rng.choice([0, 3, 14] if index else [20]))
        )
    return [*samples, [VOCABULARY - 1] * (2 + sum(map(len, samples)) % 2)]


def call_of(samples):
    lengths = torch.tensor([0, *map(len, samples)])
    edges, longest = lengths.cumsum(0).int(), int(lengths.max())
    return {
        "input_ids": torch.tensor([[token for sample in samples for token in sample]]),
        "position_ids": torch.cat([torch.arange(len(sample)) for sample in samples])[None],
        "attention_mask": None,
        "packed_seq_params": PackedSeqParams("thd", edges, edges, None, None, longest, longest),
    }


def step(chunks, seeds=range(4), change=lambda call: call):
    """The outputs and the gradient. Every other micro-batch has labels."""
    outputs = []

    def forward_step(data, model):
        seed = next(data)
        call = call_of(samples_of(seed))
        if seed % 2 and mpu.is_pipeline_last_stage():
            call["labels"] = call["input_ids"].roll(-1)

        def loss_fn(output):
            outputs.append(output.detach().flatten())
            return (output * torch.arange(output.numel()).view_as(output).cos()).sum(), {}

        return model(**change(call)), loss_fn

    torch.manual_seed(1)
    for chunk in chunks:
        chunk.zero_grad_buffer()
    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[iter(seeds) for _ in chunks],
        model=chunks,
        num_microbatches=len(seeds),
        seq_length=1,
        micro_batch_size=1,
    )
    return torch.cat([torch.ones(1), *outputs]), gradient_of(chunks)


def same_step(packed, stock, tolerance=1e-4, **options):
    for found, expected in zip(step(packed, **options), step(stock, **options), strict=True):
        assert_close(found, expected, tolerance)


def shares(settings):
    with parallel(**settings), warnings.catch_warnings():
        warnings.filterwarnings("error", module="packing")
        packed, stock = enable_packing(make_chunks(**settings)), make_chunks(**settings)
        seeds = range(18)  # the model is audited at its 16th call
        same_step(packed, stock, 0.05 if "bf16" in settings else 1e-4, seeds=seeds)
        distinct = sum(PrefixTree(samples_of(seed)).tokens() for seed in seeds)
        stats = packing_stats(packed)
        assert distinct <= stats["computed_tokens"] <= distinct + len(seeds)
        assert stats["saved_tokens"] > distinct / 2
        same_step(disable_packing(packed), stock, 0)


def telling(words):
    if dist.get_rank() == 0:
        return pytest.warns(UserWarning, match=words)
    return warnings.catch_warnings()


def runs_as_it_did(settings, words):
    with parallel(**settings):
        packed = make_chunks(**settings)
        with telling(words):
            enable_packing(packed)
        same_step(packed, make_chunks(**settings), 0)
        assert packing_stats(packed)["saved_tokens"] == 0


def mix_tokens(chunks):
    layer = chunks[0].module.decoder.layers[0]
    layer.mlp.register_forward_pre_hook(lambda _, given: given[0] + given[0].roll(1, 0))
    return chunks


def a_hook_on_one_stage_turns_all_off():
    with parallel(**PIPELINE):
        packed, stock = make_chunks(**PIPELINE), make_chunks(**PIPELINE)
        if dist.get_rank():
            mix_tokens(packed), mix_tokens(stock)
        with telling("other outputs"):
            enable_packing(packed)
        same_step(packed, stock, 0)


def a_later_hook_is_found():
    with parallel():
        packed, stock = enable_packing(make_chunks()), mix_tokens(make_chunks())
        step(packed)
        with telling("from now on"):
            same_step(mix_tokens(packed), stock, 0)


def other_calls_run_as_they_did():
    def with_embeddings(call):
        return call | {"decoder_input": torch.randn(call["input_ids"].shape[1], 1, 32)}

    with parallel(), telling("the argument decoder_input"):
        same_step(enable_packing(make_chunks()), make_chunks(), 0, change=with_embeddings)


def a_stage_without_the_ids_raises():
    with parallel(**PIPELINE):
        (chunk,) = enable_packing(make_chunks(**PIPELINE))
        samples = samples_of(1)
        chunk.module.set_input_tensor(torch.zeros(PrefixTree(samples).tokens(), 1, 32))
        if dist.get_rank():
            with pytest.raises(PackingError, match="give every stage the same input_ids"):
                chunk(**call_of(samples) | {"input_ids": None})


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for each in SHARED:
        print(each, flush=True)
        shares(each)
    for each in NOT_SHARED:
        print(each, flush=True)
        runs_as_it_did(*each)
    a_hook_on_one_stage_turns_all_off()
    a_later_hook_is_found()
    other_calls_run_as_they_did()
    a_stage_without_the_ids_raises()
    print("every check passed", flush=True)
    dist.destroy_process_group()
