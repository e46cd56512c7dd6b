"""The real kernels of Liger."""

from tests.stacks import interpreter

interpreter.require("liger_kernel")

from tests.support.architectures import small  # noqa: E402
from tests.support.trainers import compare, plain  # noqa: E402


def one_layer():
    return small("qwen2", num_hidden_layers=1)


def test_a_plain_trainer_is_regrouped():
    trainer, stats = compare(plain, use_liger_kernel=True, max_steps=1, name=one_layer)
    assert trainer.model.model.norm.forward.__module__.startswith("liger_kernel.")
    assert stats["computed_tokens"] < 0.7 * stats["real_tokens"]
