"""A classifier's scores on regrouped rows, with no hidden states in the padded shape."""

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification

from packing.torch import enable_packing, pack_trainer
from packing.torch._model.heads.pooling import pooled_logits
from tests.support.architectures import padded_batch, small
from tests.support.trainers import build, peak_bytes, reward
from tests.torch.model.test_hybrids import gemma_with_images


@pytest.mark.parametrize("name", ["llama", "gpt2", "opt", "gemma3"])
def test_the_same_scores_and_gradients_from_the_pooled_states(name):
    kind, batch = AutoModelForSequenceClassification, padded_batch()
    model = (
        kind.from_config(gemma_with_images()[0].config) if name == "gemma3" else small(name, kind)
    )
    table, seen = model.eval().get_input_embeddings(), []
    expected = model(**batch).logits
    enable_packing(model, share_prefixes=True)
    pooled_logits(model, batch)
    for module in (table, model.score):
        module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:2].numel()))
    found = pooled_logits(model, batch)
    assert seen[0] < batch["attention_mask"].sum() and seen[1:] == [len(found)]
    gradients = [
        torch.autograd.grad(each.square().sum(), table.weight) for each in (found, expected)
    ]
    torch.testing.assert_close(
        (found, gradients[0]), (expected, gradients[1]), atol=1e-4, rtol=1e-3
    )


def test_padded_pairs_with_a_long_shared_prompt_take_no_more_memory_than_untouched():
    def trainer(pairs):
        prompt = " ".join(str(3 + at % 40) for at in range(1500))
        rows = [
            {"prompt": prompt, "chosen": f" {3 + at} 4", "rejected": f" 5 6 {3 + at}"}
            for at in range(pairs)
        ]
        sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": pairs}
        return build(
            reward, given={"train_dataset": Dataset.from_list(rows)}, max_length=None, **sizes
        )

    assert peak_bytes(pack_trainer(trainer(32))) <= peak_bytes(trainer(2))
