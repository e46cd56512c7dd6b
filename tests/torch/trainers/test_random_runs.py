"""Random trainers, options and models against the untouched trainer. PACKING_RUNS draws more."""

import os
import random

import peft
import pytest

from tests.support.trainers import compare, dpo, grpo, kto, plain, reward, rloo, sft
from tests.torch.trainers.test_own_code import STOCK, penalty, with_loss

pytestmark = [pytest.mark.gpu, pytest.mark.versions]

MODELS = ["llama", "qwen3", "gemma3_text", "gpt_neox", "olmo2", "qwen3_moe", "mixtral", "phi3"]
ONLINE = {"beta": [0.0, 0.1], "num_iterations": [1, 2], "temperature": [1.0, 0.7]}
ONLINE |= {"steps_per_generation": [4, 4, 8], "mask_truncated_completions": [False] * 5 + [True]}
OPTIONS = {
    grpo: ONLINE
    | {
        "loss_type": ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo"],
        "importance_sampling_level": ["token", "sequence"],
        "top_entropy_quantile": [1.0, 1.0, 0.5],
        "entropy_coef": [0.0, 0.05],
    },
    rloo: ONLINE,
    dpo: {"loss_type": [["sigmoid"], ["ipo"], ["aot"], ["robust", "sft"]], "ld_alpha": [None, 0.5]},
    kto: {"loss_type": ["kto", "apo_zero_unpaired"]},
    reward: {"center_rewards_coefficient": [None, 0.1]},
    sft: {"loss_type": ["nll", "dft"], "completion_only_loss": [True, False]},
    plain: {"side": ["left", "right"], "average_tokens_across_devices": [True, False]},
}


def draw(rng):
    make = rng.choice(list(OPTIONS))
    settings = {name: rng.choice(values) for name, values in OPTIONS[make].items()}
    settings.update(name=rng.choice(MODELS), max_steps=2, seed=rng.randrange(99))
    settings["per_device_train_batch_size"] = rng.choice([2, 3] if make is kto else [1, 2, 3])
    settings["gradient_accumulation_steps"] = rng.randint(1, 5)
    settings["activation_checkpointing"] = rng.random() < 0.5
    if settings.get("mask_truncated_completions"):
        settings["max_completion_length"] = 40
    if make in STOCK and rng.random() < 0.4:
        settings["kind"] = with_loss(
            make, lambda _, model, __, stock: (2 * stock()).asinh() + penalty(model)
        )
    if make not in (plain, reward) and "moe" not in settings["name"] and rng.random() < 0.3:
        layers = ["dense", "o_proj"]
        config = peft.LoraConfig(init_lora_weights=False, target_modules=layers)
        settings["given"] = {"peft_config": config}
    options = {"capacity": rng.choice([None, None, 30, 60, 500]), "check": rng.random() < 0.7}
    return make, {**options, "share_prefixes": rng.random() < 0.8}, settings


@pytest.mark.parametrize("seed", range(int(os.environ.get("PACKING_RUNS", 16))))
def test_a_random_run(seed):
    make, options, settings = draw(random.Random(seed))
    compare(make, options, least_move=0, **settings)
