"""`forward` and `forward_backward` against a plain loop, on one process."""

import copy
import pickle
import random

import peft
import pytest
import torch

from examples import grpo
from packing import PackingError, PrefixTree
from packing.torch import forward, forward_backward, token_logprobs
from tests.loopback import on_two_ranks
from tests.support.architectures import image_sample, padded_images, small
from tests.support.closeness import assert_close
from tests.support.models import VISION_MODELS, tiny_vision_model
from tests.torch.loop.plain import (
    loss_fn,
    padded,
    plain_outputs,
    samples,
    take_gradient,
)

pytestmark = pytest.mark.versions
OPTIONS = {"capacity": 60, "mask": "wanted"}


def check(model, given, batch, loss=loss_fn, tolerance=1e-4, together=None, capacity=60, **options):
    """`batch` is `given`, padded. Returns our result, and the plain loop's outputs."""
    expected = plain_outputs(model, batch, **options)
    (total := loss(expected, batch)).backward()
    gradient = take_gradient(model)
    options |= {"capacity": capacity, "mask": "wanted", "together": together}
    result = forward_backward(model, given, loss, **options)
    assert_close(take_gradient(model), gradient, tolerance)
    assert result.loss.item() == pytest.approx(total.item(), rel=10 * tolerance, abs=1e-5)
    return result, expected


def tokens_of(model):
    seen = []
    model.model.norm.register_forward_hook(lambda _, x, __: seen.append(x[0].shape[:2].numel()))
    return seen


@pytest.mark.parametrize("seed", range(12))
def test_a_random_step(seed):
    rng = random.Random(seed)
    model = small(rng.choice(["llama", "qwen3", "gpt_neox", "gemma3_text", "qwen3_moe"]))
    rows, form = samples(rng.randint(2, 12), seed), rng.choice(["left", "right", "list", "lists"])
    rows[0]["wanted"] = [0] * len(rows[0]["wanted"])
    rows[1]["wanted"][-1] = 1
    batch = given = padded(rows, "left" if form == "left" else "right")
    if form in ("list", "lists"):
        given = rows if form == "list" else {name: [row[name] for row in rows] for name in rows[0]}
    options = {"temperature": rng.choice([1.0, 0.7]), "entropy": rng.random() < 0.5}
    result, expected = check(model, given, batch, capacity=rng.choice([9, 45, 500]), **options)
    for found in (result, forward(model, given, **OPTIONS, **options)):
        for name in ("log_probs", "entropy")[: 1 + options["entropy"]]:
            values = getattr(found, name)
            if given is not batch:
                assert list(map(len, values)) == [len(row["input_ids"]) for row in rows]
                values = torch.nn.utils.rnn.pad_sequence(values, batch_first=True)
            torch.testing.assert_close(
                values, getattr(expected, name).detach(), atol=1e-4, rtol=1e-4
            )


def test_each_distinct_token_is_computed_once_under_the_cap_and_each_row_seen_once():
    model, rows, names = small("llama"), samples(12), []
    for row in rows:
        row["wanted"][-1] = 1
    rows.append({**samples(1, groups=1)[0], "input_ids": [9, 9], "wanted": [0, 0], "name": "idle"})
    forward_backward(model, rows, loss_fn, **OPTIONS)
    seen = tokens_of(model)
    result = forward_backward(model, rows, loss_fn, **OPTIONS)
    assert max(seen) <= 60 and sum(seen) == PrefixTree([x["input_ids"] for x in rows[:-1]]).tokens()
    assert result.metrics["packing/computed_over_distinct"] == 1
    assert result.metrics["packing/saved_share"] > 0.5

    def noting(outputs, part):
        names.extend(part["name"])
        return loss_fn(outputs, part)

    for _ in range(2):  # the first call checks the loss
        names.clear()
        forward_backward(model, rows, noting, **OPTIONS)
    assert sorted(names) == sorted(row["name"] for row in rows)


def by_pairs(outputs, part):
    totals = outputs.log_probs.sum(dim=1) * part["advantage"]
    return sum(totals[part["pair"] == x].sum().sigmoid() for x in part["pair"].unique())


@pytest.mark.parametrize("capacity", [80, 30])
def test_rows_that_stay_together(capacity):
    batch = {**padded(samples(12)), "pair": torch.arange(12) // 2}
    batch["advantage"] /= 20
    model = small("llama")
    seen = tokens_of(model)
    check(model, batch, batch, by_pairs, together="pair", capacity=capacity)
    assert max(seen[1:]) <= max(capacity, batch["input_ids"].shape[1])
    with pytest.raises(PackingError, match="name them in together"):
        forward_backward(small("llama"), batch, by_pairs, **OPTIONS)


@pytest.mark.parametrize("capacity", [60, 9999])
def test_a_mean_is_refused_at_the_first_call(capacity):
    def mean(outputs, part):
        return outputs.log_probs.sum() / part["wanted"].sum()

    with pytest.raises(PackingError, match="not a sum over the rows"):
        forward_backward(small("llama"), samples(8), mean, capacity=capacity, mask="wanted")


@pytest.mark.parametrize("name", VISION_MODELS)
@pytest.mark.parametrize("is_ragged", [False, True])
def test_images(name, is_ragged):
    rows = [image_sample(name, x, response=[9, 10 + n]) for n, x in enumerate([1, 2, None, 1, 2])]
    batch = padded_images(rows)
    batch["wanted"] = batch["attention_mask"] * (batch["input_ids"] < 46)
    batch["advantage"] = torch.linspace(-1, 2, len(rows))
    given = batch
    if is_ragged:
        real = batch["attention_mask"] > 0
        given = [
            {**row, "wanted": batch["wanted"][n][real[n]], "advantage": batch["advantage"][n]}
            for n, row in enumerate(rows)
        ]
    check(tiny_vision_model(name), given, batch, capacity=30)


def test_lora_under_autocast_with_a_scaler_and_a_weight_outside_the_model():
    config = peft.LoraConfig(init_lora_weights=False, target_modules="all-linear")
    model, batch = peft.get_peft_model(small("llama"), config), padded(samples(9))
    scale = torch.nn.Parameter(torch.ones(()))

    def scaled(outputs, part):
        return scale * loss_fn(outputs, part)

    with torch.autocast("cpu", torch.bfloat16):
        loss = scaled(plain_outputs(model, batch), batch)
    (8 * loss).backward()
    expected, for_scale, scale.grad = take_gradient(model), scale.grad, None
    with torch.autocast("cpu", torch.bfloat16):
        forward(model, batch, **OPTIONS)
        forward_backward(model, batch, scaled, backward=lambda x: (8 * x).backward(), **OPTIONS)
    assert_close(take_gradient(model), expected, 0.1)
    assert_close(scale.grad, for_scale, 0.1)


def test_compare_changes_nothing_and_gives_a_verdict(capsys):
    model, batch = small("llama"), padded(samples(9))
    forward_backward(model, batch, loss_fn, **OPTIONS)
    expected = take_gradient(model)
    metrics = forward_backward(model, batch, loss_fn, compare=True, **OPTIONS).metrics
    assert take_gradient(model).equal(expected)
    assert 0 < metrics["packing/gradient_difference"] < 1e-4 > metrics["packing/rounding"] > 0
    assert metrics["packing/speed"] > 0 and metrics["packing/memory"] > 0
    assert "Verdict: the same gradient" in capsys.readouterr().out
    assert (
        pickle.loads(pickle.dumps(model))._packing.loops
        == {}
        == copy.deepcopy(model)._packing.loops
    )


def test_no_rows():
    model = small("llama")
    for batch in ([], padded([])):
        assert forward_backward(model, batch, loss_fn, **OPTIONS).loss == 0
        assert len(forward(model, batch, **OPTIONS).log_probs) == 0


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"extra": torch.ones(3)}, {}, "'extra' has 3 rows"),
        ({"extra": torch.ones(4, requires_grad=True) * 2}, {}, "'extra' has a gradient"),
        ({"wanted": torch.ones(4, 2)}, {}, "mask has the shape"),
        ({}, {"mask": "absent"}, "'absent', which is no column"),
        ({}, {"together": [1]}, "1 labels for 4 rows"),
        ({}, {"capacity": 0}, "capacity"),
        ({}, {"temperature": 0}, "temperature"),
        ({}, {"loss_fn": lambda outputs, _: outputs.log_probs}, "return one number"),
    ],
)
def test_bad_input(change, options, message):
    with pytest.raises(PackingError, match=message):
        batch = padded(samples(4)) | change
        forward_backward(small("llama"), batch, **{"loss_fn": loss_fn, **OPTIONS, **options})


def test_a_hook_that_mixes_tokens_is_refused():
    model = small("llama")
    forward_backward(model, samples(4), loss_fn, **OPTIONS)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, x: x - x.mean(dim=1)[:, None])
    with pytest.raises(PackingError, match="other outputs"):
        forward_backward(model, samples(4), loss_fn, **OPTIONS)


def test_the_example_has_the_gradient_of_the_padded_batch():
    plain, model, reference = (grpo.make_model() for _ in range(3))
    batch = grpo.roll_out(plain, 0)
    grpo.accumulate(model, reference, batch)
    mask = batch["response_mask"]
    log_probs = token_logprobs(plain, batch["input_ids"], batch["attention_mask"], mask=mask)
    (grpo.token_losses(log_probs, batch).sum() / mask.sum()).backward()
    assert_close(take_gradient(model), take_gradient(plain))


@pytest.mark.frameworks
def test_on_two_ranks():
    assert on_two_ranks("-m", "tests.torch.loop.two_ranks").count("every check passed") == 2
