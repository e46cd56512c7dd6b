"""Trains a small GPT in plain PyTorch on samples that share prefixes, each computed once.

    python examples/plain_gpt.py

The model takes one row of tokens with no padding. It differs from a usual GPT in two places: its
positions come from the row's layout, and its attention is `packing.torch.attention`.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from packing import PrefixTree, TreeLayout, best_fit_decreasing
from packing.torch import attention

VOCABULARY, WIDTH, HEADS, LAYERS, LONGEST = 32, 64, 4, 2, 128
STEPS, CAP = 30, 256


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.after = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, states: Tensor, layout: TreeLayout) -> Tensor:
        query, key, value = self.before(states).unflatten(-1, (3, HEADS, -1)).unbind(-3)
        states = states + self.after(attention(query, key, value, layout).flatten(-2))
        return states + self.feed_forward(states)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(LONGEST, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, ids: Tensor, positions: Tensor, layout: TreeLayout) -> Tensor:
        states = self.tokens(ids) + self.positions(positions)
        for block in self.blocks:
            states = block(states, layout)
        return self.head(states)


def draw_samples() -> list[Tensor]:
    """Four prompts with six continuations each. Every token is its forerunner plus 1 or 2."""

    def walk(start: Tensor, length: int) -> Tensor:
        return (start + torch.randint(1, 3, (length,)).cumsum(0)) % VOCABULARY

    prompts = [walk(torch.randint(VOCABULARY, ()), 60 + 10 * number) for number in range(4)]
    return [torch.cat([each, walk(each[-1], 8 + n)]) for each in prompts for n in range(6)]


def accumulate(model: GPT, samples: list[Tensor]) -> tuple[float, int]:
    """Leaves the gradient of the mean loss. Returns that loss, and the tokens computed."""
    tree = PrefixTree(samples)
    targets_in_all = sum(len(sample) - 1 for sample in samples)
    total, computed = 0.0, 0
    for indices in best_fit_decreasing(tree, CAP):
        layout = tree.layout(indices)
        # `paths` says where each sample's tokens stand in the row.
        paths = [torch.from_numpy(path) for path in layout.paths]
        ids = torch.empty(len(layout), dtype=torch.long)
        ids[torch.cat(paths)] = torch.cat([samples[index] for index in indices])
        logits = model(ids, torch.from_numpy(layout.position_ids), layout)
        sources = torch.cat([path[:-1] for path in paths])
        targets = torch.cat([samples[index][1:] for index in indices])
        loss = cross_entropy(logits[sources], targets, reduction="sum") / targets_in_all
        loss.backward()
        total += loss.item()
        computed += len(layout)
    return total, computed


def main() -> None:
    torch.manual_seed(0)
    model = GPT()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(STEPS):
        samples = draw_samples()
        loss, computed = accumulate(model, samples)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss:.2f}, from {computed} of {sum(map(len, samples))} tokens")


if __name__ == "__main__":
    main()
