"""A GRPO-style loop on packed micro-batches, with a tiny model and made-up rollouts.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/grpo.py
"""

import gc

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, it would keep the process group alive for good
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoConfig, AutoModelForCausalLM

from packing import Cost, schedule
from packing.torch import PackedCollator, check_isolation, gather, loss_scale, scatter, sum_loss

VOCABULARY, PROMPTS, GROUP = 64, 8, 4
FORWARD_CAP, TRAINING_CAP = 512, 192
collate = PackedCollator(
    response_fields=["loss_mask"], token_fields=["old_log_probs"], sample_fields=["advantage"]
)


def roll_out() -> list[dict]:
    """Stands in for an inference engine. The reward is the share of even tokens."""
    samples = []
    for _ in range(PROMPTS):
        prompt = torch.randint(VOCABULARY, (8,))
        responses = [torch.randint(VOCABULARY, (int(n),)) for n in torch.randint(4, 96, (GROUP,))]
        rewards = torch.stack([(response % 2 == 0).float().mean() for response in responses])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        for response, advantage in zip(responses, advantages, strict=True):
            tokens = torch.cat([prompt, response])
            samples.append(
                {
                    "input_ids": tokens,
                    "loss_mask": torch.ones(len(response)),
                    "advantage": advantage,
                }
            )
    return samples


def log_probs(model: torch.nn.Module, batch: dict) -> torch.Tensor:
    """Position t holds the log-probability of token t, like every per-token field."""
    logits = model(**{**batch, "labels": None}).logits[:, :-1]
    chosen = logits.log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None])[..., 0]
    return torch.nn.functional.pad(chosen, (1, 0))


def train_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, cost: Cost) -> None:
    root, ranks = dist.get_rank() == 0, dist.get_world_size()
    samples = roll_out() if root else []
    lengths = [len(sample["input_ids"]) for sample in samples]

    # With no gradients to keep, the log-probability pass affords a larger cap.
    share = scatter(samples, lambda: schedule(lengths, FORWARD_CAP, ranks=ranks, cost=cost))
    with torch.no_grad():
        parts = [p for b in map(collate, share) for p in collate.split(log_probs(model, b), b)]
    for sample, old in zip(samples, gather(parts, share) or [], strict=True):
        sample["old_log_probs"] = old

    for half in torch.randperm(PROMPTS * GROUP).chunk(2):
        share = scatter(
            samples,
            lambda half=half: schedule(
                lengths,
                TRAINING_CAP,
                ranks=ranks,
                cost=cost,
                subset=half,
                shortfall="empty",
                loss_tokens=[len(sample["loss_mask"]) for sample in samples],
            ),
        )
        total = torch.zeros(())
        for batch in map(collate, share):
            ratio = (log_probs(model, batch) - batch["old_log_probs"]).exp()
            # The extra zero is for tail padding and dummy rows.
            advantage = torch.nn.functional.pad(batch["advantage"], (0, 1))[batch["seq_idx"]]
            losses = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            loss = sum_loss(losses, batch["loss_mask"], batch) * loss_scale(share)
            loss.backward()
            total += loss.detach() / ranks
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total)
        if root:
            print(f"loss {total:+.4f} over {len(share)} micro-batches a rank")


def main() -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "llama",
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model = AutoModelForCausalLM.from_config(config)
    assert check_isolation(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    parallel = DistributedDataParallel(model)
    for _ in range(2):
        train_step(parallel, optimizer, Cost.from_config(config))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    gc.collect()  # DDP must go before the group, or gloo's threads can abort or hang the exit
    dist.destroy_process_group()
