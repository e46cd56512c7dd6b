"""Runs verl's SFT command line twice, the second time with our setting."""

import os
import pickle
import runpy
import sys
from pathlib import Path
from unittest import mock

import pandas as pd
import torch.distributed as dist

import tests.verl.on_cpu  # noqa: F401

# isort: split
from verl.utils import distributed
from verl.workers.config import HFModelConfig
from verl.workers.engine import FSDPEngine

from tests.support.models import tiny_model, tiny_tokenizer

rank = os.environ["RANK"]
root = Path(sys.argv[1])
model, data = root / f"model-{rank}", root / f"data-{rank}.parquet"
tokenizer = tiny_tokenizer()
tokenizer.chat_template = (
    "{% for x in messages %}{{ 3 + (x.role == 'assistant') }} {{ x.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}4 {% endif %}"
)
for part in (tiny_model("qwen3"), tokenizer):
    part.save_pretrained(model)
question = {"role": "user", "content": " ".join(map(str, range(5, 45)))}
answers = ({"role": "assistant", "content": f"{5 + n} " * (1 + n % 5)} for n in range(16))
pd.DataFrame({"messages": [[question, each] for each in answers]}).to_parquet(data)
settings = [
    *(f"data.train_files={data}", f"data.val_files={data}", "data.train_batch_size=8"),
    *("data.num_workers=0", "data.max_token_len_per_gpu=128", f"model.path={model}"),
    *("+model.override_config.attn_implementation=sdpa", "optim.lr=1e-2"),
    "+engine.mixed_precision.param_dtype=fp32",
    *("trainer.total_epochs=1", "trainer.logger=[console,tensorboard]", "trainer.device=cpu"),
    *(f"trainer.default_local_dir={root}/saved", "trainer.resume_mode=disable"),
    *(f"hydra.run.dir={root}/hydra-{rank}", "hydra.output_subdir=null"),
]
os.environ["TENSORBOARD_DIR"] = str(root / "board")

FSDPEngine.save_checkpoint = lambda *_, **__: None  # under FSDP1, saving needs a GPU
# Both runs use one process group.
dist.init_process_group("gloo")
names = ("initialize_global_process_group", "destroy_global_process_group")
with mock.patch.multiple(distributed, **dict.fromkeys(names, mock.DEFAULT)):
    for ours in ([], ["model.external_lib=packing.verl"]):
        sys.argv[1:] = settings + ours
        runpy.run_module("verl.trainer.sft_trainer", run_name="__main__", alter_sys=True)
config = HFModelConfig(path=str(model), external_lib="packing.verl")
(root / f"config-{rank}.pickle").write_bytes(pickle.dumps(config))
dist.destroy_process_group()
