"""TRL's trainers with system prompts, agents' turns, images, equal rewards and other models."""

from functools import partial

import numpy as np
import pytest

from bench.measure import run_once
from bench.workloads import load_images, load_tree, make_sequences
from packing import PrefixTree

pytest.importorskip("trl")

import torch
import transformers
import trl
from datasets import Dataset
from matplotlib import cbook
from PIL import Image

from bench.test_trainers import real_groups
from bench.training.models import DEVICE, VOCABULARY, make_model
from bench.training.trainers import (
    GROUP,
    GRPO,
    arguments,
    difference,
    generated,
    grpo,
    measure,
    tokenizer,
)
from packing.torch import pack_trainer
from tests.support.trainers import peak_bytes, tokens_with_gradients

pytestmark = [pytest.mark.usefixtures("one_thread"), pytest.mark.slow]
IMAGES = "Images, 2 rows a batch"
IMAGE, TURNS = VOCABULARY - 1, 2
RNG = np.random.default_rng(0)


def draw(count):
    return RNG.integers(2, VOCABULARY - 4, size=count).tolist()


class Given(GRPO):
    """Trains on `rows` of a prompt, a response and any image, in groups of their own."""

    def _generate_and_score_completions(self, inputs):
        pad, batch = torch.nn.utils.rnn.pad_sequence, {}
        for at, (name, side) in enumerate([("prompt", "left"), ("completion", "right")]):
            ids = [torch.tensor(row[at]) for row in self.rows]
            batch[f"{name}_ids"] = pad(ids, True, padding_side=side)
            batch[f"{name}_mask"] = pad(list(map(torch.ones_like, ids)), True, padding_side=side)
        batch["advantages"] = torch.arange(len(self.rows)).add(0.5).sin()
        batch["num_items_in_batch"] = batch["completion_mask"].sum()
        if len(self.rows[0]) > 2:
            batch["pixel_values"] = torch.cat([row[2] for row in self.rows])
            batch["image_grid_thw"] = torch.tensor([row[3] for row in self.rows])
            ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)
            batch["mm_token_type_ids"] = (ids == IMAGE).long()
        batch = {name: each.to(DEVICE) for name, each in batch.items()}
        return batch | ({"num_images": [1] * len(self.rows)} if "pixel_values" in batch else {})


def on_rows(rows, batch, load=lambda: make_model("padded"), identities=None):
    def make():
        trainer = grpo(load(), [None] * (len(rows) // GROUP), batch, Given)
        trainer.rows = rows
        return trainer, trainer

    return make, PrefixTree(identities or [row[0] + row[1] for row in rows]).tokens()


def few_shot():
    prefix = draw(600)
    questions = [prefix + draw(10 + 7 * at) for at in range(8)]
    return on_rows([(x, draw(RNG.integers(8, 48))) for x in questions for _ in range(GROUP)], 8)


def agent_turns():
    """Each row's response is its last 48 tokens before lengths are divided by 8."""
    sequences = make_sequences(load_tree("tau_airline_turns"), VOCABULARY - 4, 8)[:64]
    return on_rows([(each[:-6].tolist(), each[-6:].tolist()) for each in sequences], 8)


def vision_model():
    text = make_model("padded").config.to_dict()
    text = {name: text[name] for name in text if name.endswith(("_size", "_heads", "_layers"))}
    text["head_dim"] = text["hidden_size"] // text["num_attention_heads"]
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [8, 12, 12]}
    vision = {"depth": 2, "hidden_size": 128, "intermediate_size": 512, "num_heads": 4}
    vision.update(out_hidden_size=text["hidden_size"], deepstack_visual_indexes=[0])
    marks = {"image_token_id": IMAGE, "video_token_id": IMAGE - 1}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **marks)
    torch.manual_seed(0)
    return transformers.Qwen3VLForConditionalGeneration(config).to(DEVICE)


def images():
    """Crops of matplotlib's sample photograph, at a quarter of the tokens of served images."""
    photo = Image.open(cbook.get_sample_data("grace_hopper.jpg"))
    sizes = load_images("servegen_mm_image", 4096, 2048)[1]
    rows, identities = [], []
    for at, tokens in enumerate(sizes[sizes >= 256][:4]):
        side = 2 * round((tokens / 4) ** 0.5)  # in patches of 16 pixels, four to a token
        pixels = torch.from_numpy(
            np.array(photo.crop((20 * at, 0, 400, 400)).resize((16 * side,) * 2))
        )
        patches = (pixels / 127.5 - 1).view(side, 16, side, 16, 3).permute(0, 2, 4, 1, 3)
        patches = patches[:, :, :, None].expand(-1, -1, -1, 2, -1, -1).reshape(side**2, -1)
        prompt = [5, 6, 7, *[IMAGE] * (side**2 // 4), *draw(16)]
        for response in (draw(RNG.integers(4, 24)) for _ in range(GROUP)):
            rows.append((prompt, response, patches, (1, side, side)))
            identities.append([x + at * (x == IMAGE) for x in prompt + response])
    return on_rows(rows, 2, vision_model, identities)


def text(ids):
    return " ".join(map(str, ids))


def reward_model():
    groups, seen = generated(256, 48), []

    def make():
        config = make_model("padded", pad_token_id=0, num_labels=1).config
        model = transformers.AutoModelForSequenceClassification.from_config(config).to(DEVICE)
        trainer = grpo(make_model("padded"), groups, reward=model)
        score = trainer._calculate_rewards

        def on_whole_prompts(inputs, prompts, completions, ids):
            prompts = [text(groups[int(each)][0]) + " " for each in prompts]
            seen[:] = tokenizer()(list(map(str.__add__, prompts, completions))).input_ids
            return score(inputs, prompts, completions, ids)

        trainer._calculate_rewards = on_whole_prompts
        return trainer, model

    return make, lambda: PrefixTree(seen).tokens()


class Distilling(trl.DistillationTrainer):
    _generate_and_score_completions = Given._generate_and_score_completions


def teacher():
    prefix = draw(200)
    rows = [(prefix + draw(10 + 3 * at), draw(RNG.integers(8, 48))) for at in range(16)]

    def make():
        model, config = make_model("padded"), trl.DistillationConfig(**arguments(len(rows), 8))
        prompts = Dataset.from_dict({"prompt": ["2"] * len(rows)})
        student = make_model("padded", initializer_range=0.05)
        trainer = Distilling(student, model, config, prompts, processing_class=tokenizer())
        trainer.rows = rows
        return trainer, model

    return make, PrefixTree([x + y for x, y in rows]).tokens()


WORKLOADS = {
    "A 600-token prefix before 8 questions": few_shot,
    "One sample for each turn of `tau_airline_turns`": agent_turns,
    IMAGES: images,
    "A reward model's own tokens": reward_model,
    "A teacher's own tokens, in 2 batches": teacher,
}


def tokens_of(model):
    seen = []
    norm = model.model.layers[0].input_layernorm
    norm.register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[:2].numel()))
    return seen


@pytest.mark.parametrize("name", WORKLOADS)
def test_tokens_and_speed(benchmark, name):
    make, distinct = WORKLOADS[name]()
    trainers, tokens, patches = {}, {}, {"padded": [], "ours": []}
    for way in ("padded", "ours"):
        trainers[way], counted = make()
        count = tokens_with_gradients if counted is trainers[way] else tokens_of
        tokens[way] = count(counted)
        if name == IMAGES:
            trainers[way].model.model.visual.register_forward_pre_hook(
                lambda _, given, seen=patches[way]: seen.append(len(given[0]))
            )
    pack_trainer(trainers["ours"])
    found = run_once(benchmark, partial(measure, trainers, TURNS), kind="less", workload=name)
    distinct = distinct() if callable(distinct) else distinct
    once = sum(len(row[2]) for row in trainers["ours"].rows[::GROUP]) if name == IMAGES else 1
    benchmark.extra_info.update(
        least={way: each.seconds for way, each in found.items()},
        tokens={way: sum(each) / TURNS / distinct for way, each in tokens.items()},
        runs={way: sum(each) / TURNS / once for way, each in patches.items()},
    )
    assert difference(found["ours"], found["padded"]) < (1e-3 if DEVICE == "cpu" else 0.1)


def test_equal_rewards(benchmark):
    def reward(share, prompts, **_):
        return [at % 3 * float(int(each) % 2 >= share) for at, each in enumerate(prompts)]

    groups, trainers = real_groups("rl_dapo"), {}
    for way, share in (("padded", 0), ("ours", 1)):
        trainer = grpo(make_model("padded"), groups, reward=partial(reward, share))
        trainers[way] = pack_trainer(trainer)
    found = run_once(benchmark, partial(measure, trainers, 4), kind="idle")
    benchmark.extra_info.update(least={way: each.seconds for way, each in found.items()})


def offline(kind, config, model):
    """Two rows a batch, on four prompts."""
    groups, rows = generated(256, 24, 4), []
    for prompt, responses in groups:
        for at, (one, other) in enumerate(zip(responses[::2], responses[1::2], strict=True)):
            row = {"prompt": f"{text(prompt)} ", "chosen": text(one), "rejected": text(other)}
            alone = {"prompt": row["prompt"], "completion": text(one)}
            rows.append({"KTO": alone | {"label": at % 2 == 0}, "SFT": alone}.get(kind, row))
    given = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer()}
    given |= {"ref_model": make_model("padded")} if kind in ("DPO", "KTO") else {}
    settings = config(max_length=None, **arguments(len(rows), 2))
    return getattr(trl, f"{kind}Trainer")(model, args=settings, **given)


TRAINERS = ["GRPO", "SFT", "DPO", "KTO", "Reward"]


@pytest.mark.skipif(DEVICE != "cpu", reason="the other benchmarks give a GPU's allocated memory")
@pytest.mark.parametrize("name", TRAINERS)
def test_allocated_memory(benchmark, name):
    def make():
        model = make_model("padded", pad_token_id=0, num_labels=1)
        if name == "GRPO":
            return grpo(model, generated(256, 24, 4), 2)
        if name == "Reward":
            model = transformers.AutoModelForSequenceClassification.from_config(model.config)
        return offline(name, getattr(trl, f"{name}Config"), model)

    theirs, ours = run_once(
        benchmark, lambda: [peak_bytes(make()), peak_bytes(pack_trainer(make()))], kind="allocated"
    )
    benchmark.extra_info.update(trainer=name, ratio=ours / theirs)
