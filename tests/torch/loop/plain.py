"""Random rollouts, and the plain loop that `forward_backward` must equal."""

import random

import torch
from torch.nn.utils.rnn import pad_sequence

from packing.torch import Outputs
from tests.support.comparing import by_logits


def samples(count, seed=0, groups=3):
    """Each has one of a few prompts, whatever the seed."""
    rng = random.Random(seed)
    prompts = [random.Random(n).choices(range(3, 45), k=20 + 5 * n) for n in range(groups)]
    found = []
    for index in range(count):
        prompt, response = prompts[index % groups], rng.choices(range(3, 45), k=rng.randint(1, 8))
        found.append(
            {
                "input_ids": prompt + response,
                "wanted": [0] * len(prompt) + [int(rng.random() < 0.8) for _ in response],
                "advantage": rng.gauss(0, 1),
                "name": f"row {index}",
            }
        )
    return found


def padded(rows, side="right"):
    def joined(values):
        tensors = [torch.tensor(each) for each in values] or [torch.zeros(1, dtype=torch.long)]
        return pad_sequence(tensors, True, padding_side=side)[: len(rows)]

    return {
        "input_ids": joined(row["input_ids"] for row in rows),
        "attention_mask": joined([1] * len(row["input_ids"]) for row in rows),
        "wanted": joined(row["wanted"] for row in rows),
        "advantage": torch.tensor([row["advantage"] for row in rows]),
        "name": [row["name"] for row in rows],
    }


def loss_fn(outputs, part):
    gains = (outputs.log_probs + 3).exp() * part["advantage"][:, None]
    bonus = 0 if outputs.entropy is None else outputs.entropy
    return -((gains + bonus) * part["wanted"]).sum() / 50


def plain_outputs(model, batch, **options):
    inputs = {k: v for k, v in batch.items() if k not in ("wanted", "advantage", "name", "pair")}
    found = by_logits(model, **inputs, mask=batch["wanted"], use_cache=False, **options)
    log_probs, entropy = found if options.get("entropy") else (found, None)
    return Outputs(log_probs=log_probs, entropy=entropy)


def take_gradient(model):
    found = [each.grad for each in model.parameters() if each.grad is not None]
    gradient = torch.cat([getattr(x, "_local_tensor", x).flatten() for x in found])
    model.zero_grad()
    return gradient
