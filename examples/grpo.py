"""GRPO on padded tensors, with a tiny model that learns to say even numbers.

    python examples/grpo.py
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/grpo.py

`microbatches` bounds what the decoder computes, and `token_logprobs` keeps no logits, so the cap
bounds a step's memory. The loss is the usual one.
"""

import gc
import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, it would keep the process group alive for good
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoConfig, AutoModelForCausalLM

from packing.torch import enable_packing, microbatches, packing_stats, token_logprobs

VOCABULARY, PAD, END = 16, 0, 1
PROMPTS, GROUP, PROMPT_WIDTH, RESPONSE_WIDTH = 4, 8, 40, 16
STEPS, CAP = 12, 192


def roll_out(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Prompts are padded on the left, and responses on the right."""
    starts = torch.randint(PROMPT_WIDTH - 4, (PROMPTS, 1))
    prompt_mask = (torch.arange(PROMPT_WIDTH) >= starts).repeat_interleave(GROUP, 0)
    prompts = torch.randint(2, VOCABULARY, (PROMPTS, PROMPT_WIDTH)).repeat_interleave(GROUP, 0)
    tokens = model.generate(
        prompts * prompt_mask,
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


def log_probs(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    ids, mask = batch["input_ids"], batch["response_mask"]
    return token_logprobs(model, ids, batch["attention_mask"], mask=mask)


def grpo_loss(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    ratio = (log_probs(model, batch) - batch["old_log_probs"]).exp()
    advantages = batch["advantages"]
    losses = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    return losses[batch["response_mask"]].mean()


def accumulate(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> None:
    """Leaves the gradient of `grpo_loss` over the rows of all ranks."""
    options = {"share_prefixes": True, "group": dist.group.WORLD, "loss_tokens": "response_mask"}
    parts = microbatches(batch, CAP, **options)
    with torch.no_grad():  # on the same plan, so that rounding leaves the ratios at 1
        batch["old_log_probs"] = parts.restore(log_probs(model, part) for part in parts)
    for part, weight in zip(parts, parts.loss_weights(), strict=True):
        (grpo_loss(model, part) * weight).backward()


def make_model() -> torch.nn.Module:
    torch.manual_seed(0)
    shape = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    tokens = {
        "vocab_size": VOCABULARY,
        "pad_token_id": PAD,
        "bos_token_id": END,
        "eos_token_id": END,
    }
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **shape, **tokens))


def main() -> None:
    model = enable_packing(make_model(), share_prefixes=True)
    parallel = DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(rank)
    for step in range(STEPS):
        batch = roll_out(model)
        accumulate(parallel, batch)
        optimizer.step()
        optimizer.zero_grad()
        stats = packing_stats(model, reset=True)
        if rank == 0:
            saved = stats["saved_tokens"] / stats["padded_tokens"]
            print(f"step {step}: reward {batch['rewards'].mean():.2f}, {saved:.0%} of tokens saved")


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    main()
    if dist.is_initialized():
        gc.collect()  # DDP must go before the group, or gloo's threads can abort or hang the exit
        dist.destroy_process_group()
