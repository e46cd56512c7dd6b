"""`packing run` on TRL's own scripts and a YAML config, under both launchers on two ranks."""

import os

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.loopback import on_two_ranks, run_closed
from tests.support.architectures import small
from tests.support.models import tiny_tokenizer
from tests.support.trainers import PAIRS, SETTINGS

pytestmark = pytest.mark.long

# With or without us, gloo can deadlock when DDP frees a group that the script has destroyed.
KEEP_THE_GROUP = "import torch; torch.distributed.destroy_process_group = lambda *_: None"


def by_accelerate(*command):
    """`--multi_gpu` only makes it start the ranks itself, where `--cpu` would need MPI."""
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2]
    address = ["--main_process_ip", "127.0.0.1"]
    return run_closed(*launcher, *address, *command, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")


@pytest.mark.parametrize(("script", "launch"), [("sft", on_two_ranks), ("dpo", by_accelerate)])
def test_the_same_weights_as_without_us(script, launch, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "sitecustomize.py").write_text(KEEP_THE_GROUP)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    small("llama").save_pretrained(tmp_path / "start")
    tiny_tokenizer().save_pretrained(tmp_path / "start")
    completions = PAIRS.remove_columns("rejected").rename_column("chosen", "completion")
    (PAIRS if script == "dpo" else completions).to_json(tmp_path / "data/train.jsonl")
    paths = {"model_name_or_path": str(tmp_path / "start"), "dataset_name": str(tmp_path / "data")}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({**SETTINGS, **paths, "max_steps": 2}))

    command = ["-m", f"trl.scripts.{script}", "--config", tmp_path / "run.yaml", "--output_dir"]
    assert "packing/" in launch("-m", "packing", "run", *command, tmp_path / "packed")
    launch(*command, tmp_path / "plain")
    start, plain, packed = (
        torch.cat([x.flatten() for x in load_file(tmp_path / name / "model.safetensors").values()])
        for name in ("start", "plain", "packed")
    )
    assert (packed - plain).norm() < 1e-3 * (plain - start).norm()
