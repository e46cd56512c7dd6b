"""`pack_trainer` with PEFT's less usual adapters, and the model that it leaves behind."""

import pickle

import peft
import pytest
import torch

from packing.torch import pack_trainer
from tests.support.trainers import build, compare, plain, sft

pytestmark = pytest.mark.versions

ADAPTERS = {
    "tokens": lambda: peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj"], trainable_token_indices=[*range(3, 20)]
    ),
    "prompt": lambda: peft.AdaptionPromptConfig(
        task_type="CAUSAL_LM", adapter_len=3, adapter_layers=2
    ),
}


@pytest.mark.parametrize(("kind", "tied"), [("tokens", False), ("tokens", True), ("prompt", False)])
def test_an_adapter_trains_to_the_untouched_weights(kind, tied):
    def adapted(model, *arguments, **settings):
        torch.manual_seed(0)
        return plain(peft.get_peft_model(model, ADAPTERS[kind]()), *arguments, **settings)

    _, stats = compare(adapted, name="llama", changes={"tie_word_embeddings": tied})
    assert stats["saved_tokens"] > 0


def test_a_model_is_pickled_after_training_in_bfloat16():
    trainer = pack_trainer(build(sft, bf16=True, gradient_checkpointing=False, max_steps=1))
    trainer.train()
    copied, ids = pickle.loads(pickle.dumps(trainer.model)), torch.tensor([[5, 6, 7], [5, 6, 0]])
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    found, expected = (each(ids, ids > 0).logits for each in (copied, model))
    torch.testing.assert_close(found, expected)
