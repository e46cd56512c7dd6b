"""GRPO in a loop of one's own, with a tiny model that learns to say even numbers.

    python examples/grpo.py
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/grpo.py

Each rank samples some of every prompt's responses. `forward` and `forward_backward` bring a
prompt's rows together on one rank, compute the prompt once, and keep every pass under the cap.
"""

import copy
import gc
import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, it would keep the process group alive for good
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoConfig, AutoModelForCausalLM

from packing.torch import Outputs, forward, forward_backward

Batch = dict[str, torch.Tensor]
VOCABULARY, PAD, END = 16, 0, 1
PROMPTS, GROUP, PROMPT_WIDTH, RESPONSE_WIDTH = 4, 8, 40, 16
STEPS, CAP, KL_WEIGHT = 12, 192, 0.01


def roll_out(model: torch.nn.Module, step: int) -> Batch:
    """All ranks draw the same prompts. Those are padded on the left, and responses on the right."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(PROMPT_WIDTH - 4, (PROMPTS, 1), generator=generator)
    prompts = torch.randint(2, VOCABULARY, (PROMPTS, PROMPT_WIDTH), generator=generator)
    prompt_mask = (torch.arange(PROMPT_WIDTH) >= starts).repeat_interleave(GROUP, 0)
    tokens = model.generate(
        prompts.repeat_interleave(GROUP, 0) * prompt_mask,
        attention_mask=prompt_mask,
        do_sample=True,
        max_new_tokens=RESPONSE_WIDTH,
    )
    responses = tokens[:, PROMPT_WIDTH:]
    response_mask = (responses == END).cumsum(1) - (responses == END).long() == 0
    rewards = ((responses % 2 == 0) & response_mask).sum(1) / response_mask.sum(1)
    by_prompt = rewards.view(PROMPTS, GROUP)
    advantages = (by_prompt - by_prompt.mean(1, True)) / (by_prompt.std(1, keepdim=True) + 1e-6)
    return {
        "input_ids": tokens,
        "attention_mask": torch.cat([prompt_mask, response_mask], 1).long(),
        "response_mask": torch.cat([torch.zeros_like(prompt_mask), response_mask], 1),
        "rewards": rewards,
        "advantages": advantages.view(-1, 1),
    }


def token_losses(log_probs: torch.Tensor, part: Batch) -> torch.Tensor:
    """The clipped objective, and a penalty for leaving the reference."""
    ratio = (log_probs - part["old"]).exp()
    gains = torch.minimum(ratio * part["advantages"], ratio.clamp(0.8, 1.2) * part["advantages"])
    drift = part["reference"] - log_probs
    return (KL_WEIGHT * (drift.exp() - drift - 1) - gains) * part["response_mask"]


def accumulate(model: torch.nn.Module, reference: torch.nn.Module, batch: Batch) -> Outputs:
    """Leaves the gradient of the mean loss over this rank's response tokens."""
    # The reference has no wrapper that would tell its ranks, so we name the group.
    options = {"capacity": CAP, "mask": "response_mask", "group": dist.group.WORLD}
    batch["old"] = forward(model, batch, **options).log_probs
    batch["reference"] = forward(reference, batch, **options).log_probs
    tokens = batch["response_mask"].sum()

    def loss_fn(outputs: Outputs, part: Batch) -> torch.Tensor:
        return token_losses(outputs.log_probs, part).sum() / tokens

    return forward_backward(model, batch, loss_fn, **options)


def make_model() -> torch.nn.Module:
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "llama",
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        vocab_size=VOCABULARY,
        pad_token_id=PAD,
        bos_token_id=END,
        eos_token_id=END,
    )
    return AutoModelForCausalLM.from_config(config)


def main() -> None:
    model = make_model()
    reference = copy.deepcopy(model).requires_grad_(False)
    parallel = DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(rank)
    for step in range(STEPS):
        batch = roll_out(model, step)
        result = accumulate(parallel, reference, batch)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            saved = result.metrics["packing/saved_share"]
            print(f"step {step}: reward {batch['rewards'].mean():.2f}, {saved:.0%} of tokens saved")


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    main()
    if dist.is_initialized():
        gc.collect()  # DDP must go before the group, or gloo's threads can abort or hang the exit
        dist.destroy_process_group()
