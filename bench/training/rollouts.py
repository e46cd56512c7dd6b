"""Padded batches as an RL trainer holds them."""

import torch
from torch.nn.utils.rnn import pad_sequence

from bench.training.models import DEVICE, VOCABULARY
from bench.workloads import load_tree, make_sequences

SHRINK = 4 if DEVICE == "cpu" else 1


def padded(prompts, responses):
    """Prompts on the left and responses on the right."""

    def joined(values):
        sides = ((prompts, "left"), (responses, "right"))
        blocks = [
            pad_sequence([values(row) for row in rows], True, padding_side=side)
            for rows, side in sides
        ]
        return torch.cat(blocks, dim=1).to(DEVICE)

    mask = joined(lambda row: torch.ones(len(row), dtype=torch.long))
    responding = mask[:, max(map(len, prompts)) :]
    return {
        "input_ids": joined(torch.as_tensor),
        "attention_mask": mask,
        "response_mask": responding,
    }


def rollouts(name, groups, shrink=SHRINK):
    """The first groups of step 0. What a group's rows all share is their prompt."""
    tree = load_tree(name)
    tree = {column: values[tree["group"] < groups] for column, values in tree.items()}
    prompts, responses = [], []
    for tokens, group in zip(make_sequences(tree, VOCABULARY, shrink), tree["group"], strict=True):
        shared = tree["shared"][(tree["group"] == group) & (tree["parent"] >= 0)]
        cut = max(int(shared.min()) // shrink, 1)
        prompts.append(tokens[:cut])
        responses.append(tokens[cut:])
    return padded(prompts, responses)


def backward(model, batch):
    """The mean log-probability of the responses, with logits for those alone."""
    tokens, mask = batch["input_ids"], batch["response_mask"]
    width = mask.shape[1]
    logits = model(
        tokens, batch["attention_mask"], logits_to_keep=width + 1, use_cache=False
    ).logits
    chosen = logits[:, :-1].float().log_softmax(-1).gather(-1, tokens[:, -width:, None])[..., 0]
    loss = -(chosen * mask).sum() / mask.sum()
    loss.backward()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return loss.item()
