"""TRL's GRPOTrainer on a pretrained model, with one line added. Needs the extra `trl`.

python examples/trl_grpo.py [MODEL]
"""

import sys
import tempfile

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM

from packing.torch import pack_trainer, packing_stats

RULES = "You are a careful assistant. Answer with the number alone, and give no explanation."
SUMS = [(a, b) for a in range(3, 9) for b in range(11, 15)]


def is_right(completions: list, answer: list[str], **_: object) -> list[float]:
    replies = (each[0]["content"] for each in completions)
    return [
        (right in reply) - len(reply) / 100 for reply, right in zip(replies, answer, strict=True)
    ]


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    rows = [
        {
            "prompt": [
                {"role": "system", "content": RULES},
                {"role": "user", "content": f"What is {a} + {b}?"},
            ],
            "answer": str(a + b),
        }
        for a, b in SUMS
    ]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    on_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "use_cpu": not on_gpu,
            "bf16": on_gpu,
            "save_strategy": "no",
            "report_to": "none",
        }
        trainer = trl.GRPOTrainer(
            model=model,
            reward_funcs=is_right,
            args=trl.GRPOConfig(folder, max_steps=2, max_completion_length=16, **settings),
            train_dataset=Dataset.from_list(rows),
        )
        pack_trainer(trainer).train()
    stats = packing_stats(model)
    print(f"{stats['saved_tokens']:,} of {stats['padded_tokens']:,} tokens were not computed")


if __name__ == "__main__":
    main(*sys.argv[1:])
