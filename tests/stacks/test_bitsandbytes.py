"""QLoRA on a CPU."""

import peft
import pytest
import torch
import transformers

from packing.torch import check_isolation, enable_packing
from tests.support.architectures import small
from tests.support.trainers import compare, sft

pytestmark = pytest.mark.kernels

bnb = pytest.importorskip("bitsandbytes", reason="it is not installed; run make test-kernels")


@pytest.fixture(autouse=True)
def with_avx512_bf16(monkeypatch):
    """With that, a layer in evaluation mode repacks its weights for a kernel with no gradient."""
    monkeypatch.setattr(bnb.nn.modules, "has_avx512bf16", lambda: True)


def wide():
    return small("qwen2", hidden_size=64, intermediate_size=64)


def quantised(folder):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))


@pytest.mark.parametrize("trial", [enable_packing, check_isolation])
def test_a_trial_leaves_the_weights_as_they_were(trial, tmp_path):
    wide().save_pretrained(tmp_path)
    model = quantised(tmp_path)
    before = [each.detach().clone() for each in model.parameters()]
    assert trial(model)
    assert all(map(torch.equal, before, model.parameters()))


def test_qlora_reaches_the_untouched_weights():
    def qlora(_, folder, **settings):
        return sft(quantised(folder / "model"), folder, **settings)

    compare(qlora, name=wide, max_steps=2)
