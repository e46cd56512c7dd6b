"""The real kernels of Liger."""

from unittest import mock

import pytest
from transformers.models.qwen2 import modeling_qwen2

from tests.stacks import interpreter
from tests.support.architectures import small
from tests.support.trainers import compare, plain

pytestmark = pytest.mark.kernels

interpreter.require("liger_kernel")


def test_a_plain_trainer_is_regrouped():
    stock = dict(vars(modeling_qwen2))

    def unpatched_model():
        """Liger patches the model's module as the first of the two trainers starts."""
        vars(modeling_qwen2).update(stock)
        return small("qwen2", num_hidden_layers=1)

    rows = [{"input_ids": [*range(3, 11), *[20 + at] * (1 + at % 2)]} for at in range(4)]
    settings = {"given": {"train_dataset": rows}, "gradient_accumulation_steps": 2}
    with mock.patch.dict(vars(modeling_qwen2)):
        _, stats = compare(plain, name=unpatched_model, use_liger_kernel=True, **settings)
        assert modeling_qwen2.apply_rotary_pos_emb.__module__.startswith("liger_kernel.")
    assert stats["computed_tokens"] < 0.5 * stats["real_tokens"]
