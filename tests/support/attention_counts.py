"""Counts a forward and backward pass on the simulated GPU, untouched and packed.

`python -m tests.support.attention_counts` prints every case. The models have no values.
"""

import warnings

import torch

from tests.support import counting, second_device

SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 32000,
}
# The family, its attention, its dtype and its other settings.
CASES = {
    "bfloat16": ("llama", "sdpa", torch.bfloat16, {}),
    "soft cap, eager": ("gemma2", "eager", torch.bfloat16, {}),
    "soft cap, FlashAttention": ("gemma2", "flash", torch.bfloat16, {}),
    "dropout": ("llama", "sdpa", torch.bfloat16, {"attention_dropout": 0.1}),
    "float32": ("llama", "sdpa", torch.float32, {}),
    "dropout in float32": ("llama", "sdpa", torch.float32, {"attention_dropout": 0.1}),
}


def grouped_rows(rows=96, group=8, prompt=64, response=192):
    """Each group has one prompt. Responses have any length up to `response`."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(3, 1000, (rows, prompt + response), generator=generator)
    tokens[:, :prompt] = tokens[::group, :prompt].repeat_interleave(group, 0)
    lengths = prompt + torch.randint(1, response + 1, (rows, 1), generator=generator)
    return {"input_ids": tokens, "attention_mask": (torch.arange(tokens.shape[1]) < lengths).long()}


def attention_counts(case, share=True, layers=4, **shape):
    """The `Count` of the untouched decoder, and of the packed one, on `grouped_rows(**shape)`."""
    second_device.install()
    from transformers import AutoConfig, AutoModel

    from packing.torch import enable_packing

    name, attention, dtype, changes = CASES[case]
    config = AutoConfig.for_model(name, num_hidden_layers=layers, **SIZES, **changes)
    with torch.device("meta"):
        built_with = "eager" if attention == "flash" else attention
        model = AutoModel.from_config(config, dtype=dtype, attn_implementation=built_with)
    second_device.hollow(model).train()
    if attention == "flash":
        second_device.use_flash(model)

    def count(batch):
        batch = {name: each.cuda() for name, each in batch.items()}
        model.zero_grad()
        with counting.Count(places="/packing/torch/") as found:
            model(**batch, use_cache=False).last_hidden_state.sum().backward()
        return found

    untouched = count(grouped_rows(**shape))
    enable_packing(model, share_prefixes=share, check=False)
    count(grouped_rows(8, 8, 4, 4))  # the kernels' trials run once in a process
    return untouched, count(grouped_rows(**shape))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for case in CASES:
        untouched, packed = (each.totals() for each in attention_counts(case))
        print(
            case, *(f"{x} {untouched[x]} -> {packed[x]}" for x in ("launches", "syncs")), sep="; "
        )
