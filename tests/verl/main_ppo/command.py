"""Writes a run's inputs, starts `python -m verl.trainer.main_ppo`, and reads what it left."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import pandas
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from packing import PrefixTree
from tests.loopback import ROOT, on_local_ray

GROUP, STEPS = 8, 2
END = 1  # the token that ends a response


def generated(prompts, vocabulary, turns=False):
    """Each group's prompt and responses. With `turns`, some responses give two rows."""
    rng, groups = random.Random(0), []

    def tokens(count):
        return rng.choices(range(3, vocabulary), k=count)

    for index in range(prompts):
        typical = rng.lognormvariate(3.2, 0.4)
        sizes = (min(int(typical * rng.lognormvariate(0, 0.4)) + 4, 120) for _ in range(GROUP))
        responses = [[[*tokens(size), END]] for size in sizes]
        if turns and index % 3:
            responses[0].insert(0, responses[0][0][:3])
        groups.append((tokens(rng.randint(150, 250)), responses))
    return groups


def _write_inputs(folder, model, groups):
    words = {f"w{token}": token for token in range(model.config.vocab_size)}
    tokenizer = Tokenizer(models.WordLevel(words, "w2"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    specials = {"pad_token": "w0", "eos_token": f"w{END}", "split_special_tokens": True}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, **specials)
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }} {% endfor %}"
    for part in (tokenizer, model):
        part.save_pretrained(folder / "model")
    rows = [
        {
            "data_source": "canned",
            "prompt": [{"role": "user", "content": " ".join(f"w{token}" for token in prompt)}],
            "reward_model": {"style": "rule", "ground_truth": ""},
            "extra_info": {"index": index},
        }
        for index, (prompt, _) in enumerate(groups)
    ]
    pandas.DataFrame(rows).to_parquet(folder / "prompts.parquet")
    rng = random.Random(0)
    responses = [[(turns, rng.random()) for turns in group] for _, group in groups]
    (folder / "responses.json").write_text(json.dumps(responses))


def _settings(folder, groups, mini_batches):
    """All else is verl's default: FSDP1, its newer trainer, and no padding in a micro-batch."""
    prompts = len(groups) // STEPS
    longest_response = max(len(turns[-1]) for _, group in groups for turns in group)
    ray = "ray_kwargs.ray_init"
    role = "actor_rollout_ref"
    return {
        f"+{ray}.address": "local",
        f"{ray}.num_cpus": 10,
        f"+{ray}.num_gpus": 2,
        f"+{ray}.include_dashboard": False,
        f"+{ray}.object_store_memory": 500_000_000,
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
        "reward.num_workers": 0,
        "algorithm.adv_estimator": "grpo",
        "data.train_files": folder / "prompts.parquet",
        "data.val_files": folder / "prompts.parquet",
        "data.train_batch_size": prompts,
        "data.max_prompt_length": max(len(prompt) for prompt, _ in groups) + 1,
        "data.max_response_length": longest_response,
        "data.shuffle": False,
        "data.dataloader_num_workers": 0,
        f"{role}.model.path": folder / "model",
        f"+{role}.model.override_config.attn_implementation": "sdpa",
        f"{role}.actor.ppo_mini_batch_size": prompts // mini_batches,
        f"{role}.actor.ppo_micro_batch_size_per_gpu": 4,
        f"{role}.actor.optim.lr": 1e-3,
        f"{role}.actor.use_kl_loss": True,  # so that there is a reference model
        f"+{role}.actor.fsdp_config.mixed_precision.param_dtype": "fp32",
        f"+{role}.ref.fsdp_config.mixed_precision.param_dtype": "fp32",
        f"{role}.ref.log_prob_micro_batch_size_per_gpu": 4,
        f"{role}.rollout.name": "canned",
        f"{role}.rollout.n": GROUP,
        f"{role}.rollout.tensor_model_parallel_size": 1,
        f"{role}.rollout.calculate_log_probs": False,
        f"{role}.rollout.log_prob_micro_batch_size_per_gpu": 4,
        f"{role}.rollout.agent.num_workers": 1,
        f"{role}.rollout.agent.default_agent_loop": "canned",
        f"{role}.rollout.agent.agent_loop_config_path": Path(__file__).with_name("agent.yaml"),
        "trainer.device": "cpu",
        "trainer.n_gpus_per_node": 2,
        "trainer.nnodes": 1,
        "trainer.total_training_steps": STEPS,
        "trainer.val_before_train": False,
        "trainer.logger": "[console,file]",
        "trainer.default_local_dir": folder / "checkpoints",
        "hydra.run.dir": folder / "hydra",
    }


@dataclass
class Finished:
    console: str
    logs: list  # by step
    weights: list  # before the first step, and after each
    passes: list  # each one's record from both ranks

    @property
    def updates(self):
        """By mini-batch: its rows as `(prompt, response)`."""
        return [
            [
                (tuple(row[:cut]), tuple(row[cut:]))
                for rank in ranks
                for row, cut in zip(rank["rows"], rank["prompts"], strict=True)
            ]
            for ranks in self.passes
            if ranks[0]["trains"]
        ]

    def excess(self, step):
        """The update's tokens over the step's distinct ones."""
        trained = [ranks for ranks in self.passes if ranks[0]["trains"]]
        count = len(trained) // STEPS
        records = [rank for ranks in trained[step * count : (step + 1) * count] for rank in ranks]
        distinct = PrefixTree([row for each in records for row in each["rows"]]).tokens()
        return sum(each["tokens"] for each in records) / distinct


def main_ppo(folder, model, groups, library=None, mini_batches=4, overrides=()):
    """Two GRPO steps, with `library` as the model's `external_lib`."""
    folder.mkdir(parents=True)
    _write_inputs(folder, model, groups)
    settings = _settings(folder, groups, mini_batches) | dict(overrides)
    settings["actor_rollout_ref.model.external_lib"] = library or "null"
    console = on_local_ray(
        "verl.trainer.main_ppo",
        *(f"{name}={value}" for name, value in settings.items()),
        with_errors=True,
        MAIN_PPO_FOLDER=str(folder),
        VERL_USE_EXTERNAL_MODULES="tests.verl.main_ppo.on_cpu",
        VERL_FILE_LOGGER_PATH=str(folder / "metrics.jsonl"),
        PYTHONPATH=str(ROOT),
        GLOO_SOCKET_IFNAME="lo",
        HF_HUB_OFFLINE="1",
        OMP_NUM_THREADS="1",
        TQ_NUM_THREADS="1",
        TORCHDYNAMO_DISABLE="1",
    )

    def lines(name):
        return list(map(json.loads, (folder / name).read_text().splitlines()))

    def weights(step):
        return torch.cat([torch.load(folder / f"weights-{step}-{rank}.pt") for rank in range(2)])

    return Finished(
        console=console,
        logs=[each["data"] for each in lines("metrics.jsonl")],
        weights=list(map(weights, range(STEPS + 1))),
        passes=list(zip(lines("rank-0.jsonl"), lines("rank-1.jsonl"), strict=True)),
    )
