"""The real kernels of flash-linear-attention."""

import pytest
import torch

from tests.stacks import interpreter

interpreter.require("fla")

from transformers.integrations import hub_kernels  # noqa: E402

from tests.support.comparing import check_alike  # noqa: E402
from tests.support.sizes import tiny  # noqa: E402

pytestmark = pytest.mark.kernels

# transformers reads this as it imports a model's module.
hub_kernels._PACKAGE_SUPPORTED_DEVICES["fla"] += ("cpu",)


@pytest.mark.filterwarnings("error:.*which is slower")
def test_qwen3_5_with_shared_prefixes(monkeypatch):
    """The prompt is longer than a chunk, and the rows branch twice."""
    from fla.ops.gated_delta_rule import chunk

    backward, forked = chunk.chunk_gated_delta_rule_bwd, []

    def watched(**given):
        forked.append((given["initial_state"] is not None, given["dht"] is not None))
        return backward(**given)

    monkeypatch.setattr(chunk, "chunk_gated_delta_rule_bwd", watched)
    tokens = torch.randint(3, 40, (3, 84), generator=torch.Generator().manual_seed(0))
    tokens[1, :70], tokens[1, 80:] = tokens[0, :70], 0
    tokens[2, :75] = tokens[1, :75]
    batch = {"input_ids": tokens, "attention_mask": (tokens > 0).long()}
    model = tiny("qwen3_5_text", linear_num_key_heads=1, linear_num_value_heads=1)
    model.model.layers[0].linear_attn.A_log.data.fill_(-5)  # so that the state lasts
    stats = check_alike(model, batch, share=True, use_cache=False)
    assert stats["computed_tokens"] < 110
    assert all(map(any, zip(*forked, strict=True))) and forked  # gradients pass through the states
