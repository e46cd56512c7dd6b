"""Packed training with the transformers Trainer, on a tiny model and made-up text.

python examples/trainer.py
torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/trainer.py
"""

import gc
import random
import tempfile

import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

from packing.torch import PackedTrainerMixin


class PackedTrainer(PackedTrainerMixin, Trainer):
    pass


def main() -> None:
    rng = random.Random(0)
    dataset = [{"input_ids": [i % 64 for i in range(rng.randint(4, 100))]} for _ in range(100)]
    config = AutoConfig.for_model(
        "llama",
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model = AutoModelForCausalLM.from_config(config)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            num_train_epochs=2,
            learning_rate=1e-2,
            gradient_accumulation_steps=2,
            save_strategy="no",
            report_to="none",
        )
        result = PackedTrainer(model, arguments, train_dataset=dataset, capacity=256).train()
    print(f"loss {result.training_loss:.3f} after {result.global_step} steps")


if __name__ == "__main__":
    main()
    if dist.is_initialized():
        gc.collect()  # DDP must go before the group, or gloo's threads can abort or hang the exit
        dist.destroy_process_group()
