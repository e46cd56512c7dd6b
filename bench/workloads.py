"""The inputs: three generated workloads, and real lengths where PACKING_DATA has them."""

import os
from pathlib import Path

import numpy as np
import pytest

from packing._core.types import Int64s

STEPS = 5
GENERATED = {"uniform": 32_768, "long tail": 20_480, "short": 512}
REAL = {
    "rl_deepcoder_14b_16k": 24_576,
    "rl_dapo_qwen25_32b": 12_288,
    "rl_search_r1_qwen25_7b": 8_192,
    "rl_video_qwen25_vl_7b": 20_480,
    "vidur_arxiv_summarization": 9_216,
    "mooncake_conversation": 131_072,
    "azure_2023_conv": 16_384,
    "openchat_v1": 32_768,
}


def data_path(name: str) -> Path:
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    path = Path(os.environ.get("PACKING_DATA", default)) / name
    if not path.exists():
        pytest.skip(f"{name} is absent: set PACKING_DATA to the folder that holds it")
    return path


def load(workload: str, items: int = 0, seed: int = 0) -> tuple[Int64s, int]:
    """Lengths and capacity. A real file is taken whole."""
    if workload in REAL:
        return np.loadtxt(data_path(f"lengths/{workload}.txt"), np.int64), REAL[workload]
    rng = np.random.default_rng(seed)
    if workload == "uniform":
        lengths = rng.integers(512, 4096, items, endpoint=True)
    elif workload == "short":
        lengths = rng.integers(1, 512, items, endpoint=True)
    else:
        lengths = rng.lognormal(np.log(3000), 1, items).clip(1, 16_384).astype(np.int64)
    return lengths, GENERATED[workload]


def load_steps(workload: str, items: int, steps: int = STEPS) -> Int64s:
    """The first steps of a real file, one per row."""
    return load(workload)[0][: items * steps].reshape(steps, items)


def load_images(name: str, capacity: int, cap: int) -> Int64s:
    """The samples that fit both caps: a row of their tokens, and one of tiles or image tokens."""
    table = np.genfromtxt(data_path(f"multimodal/{name}.csv"), np.int64, delimiter=",", names=True)
    if "tiles" in table.dtype.names:  # stored source by source
        table = table[np.random.default_rng(0).permutation(len(table))]
        pairs = np.stack([table["tokens"], table["tiles"]])
    else:
        pairs = np.stack([table["text_tokens"] + table["image_tokens"], table["image_tokens"]])
    return pairs[:, (pairs[0] <= capacity) & (pairs[1] <= cap)]


def load_tree(name: str, step: int = 0) -> dict[str, Int64s]:
    """The columns of one step in `trees/`: group, parent, shared and length."""
    table = np.genfromtxt(data_path(f"trees/{name}.csv"), np.int64, delimiter=",", names=True)
    return {column: table[column][table["step"] == step] for column in table.dtype.names[1:]}


def make_sequences(
    tree: dict[str, Int64s], vocabulary: int = 2**30, shrink: int = 1
) -> list[Int64s]:
    """Random tokens that share just what the tree says."""
    rng, sequences = np.random.default_rng(0), []
    for row, (parent, shared, length) in enumerate(
        zip(tree["parent"], tree["shared"], tree["length"], strict=True)
    ):
        tokens = rng.integers(vocabulary, size=max(length // shrink, 1))
        if parent >= 0:
            tokens[: shared // shrink] = sequences[parent][: shared // shrink]
        tokens[shared // shrink :][:1] = row % vocabulary
        sequences.append(tokens)
    return sequences
