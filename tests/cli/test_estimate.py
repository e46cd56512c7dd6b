"""`packing estimate`, and the answers on rollout logs that once misled."""

import json
import random
from pathlib import Path

import pytest

from packing._cli.main import main
from tests.cli.test_files import folder, save  # noqa: F401
from tests.support.models import tiny_tokenizer

RNG = random.Random(0)
PROMPTS = [[3 + group, *RNG.choices(range(3, 40), k=30)] for group in range(4)]
RESPONSES = [[3 + at, *RNG.choices(range(3, 40), k=at)] for at in range(8)]
# Each step has two groups, and both steps have the same ones.
ROLLOUTS = [(step, x, y) for step in (1, 2) for x in PROMPTS[:2] for y in RESPONSES]
REAL = sum(len(prompt + response) for _, prompt, response in ROLLOUTS)
DISTINCT = 4 * (31 + sum(map(len, RESPONSES)))


def text_of(tokens):
    return "".join(f"w{token} " for token in tokens)


@pytest.fixture
def tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([f"w{token} " for token in range(60)])
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }}{% endfor %}"
    tokenizer.save_pretrained("tokenizer")
    return ["--tokenizer", "tokenizer"]


def report(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def error(capsys, *arguments):
    assert main(list(map(str, arguments))) == 1
    return capsys.readouterr().err


def turn(role, tokens):
    return [{"role": role, "content": text_of(tokens)}]


LAYOUTS = {
    "trl": lambda x, y: {
        "prompt": text_of(x),
        "completion": text_of(y),
        "len": 3.0,
        "advantage": 0.5,
    },
    "trl's chats": lambda x, y: {"prompt": turn("user", x), "completion": turn("assistant", y)},
    "verl": lambda x, y: {"input": text_of(x), "output": text_of(y), "score": 1.0},
    "messages": lambda x, y: {"messages": turn("user", x) + turn("assistant", y)},
}


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_text(layout, kind, tokenizer, capsys):
    if kind == "csv" and layout not in ("trl", "verl"):
        kind = "records.json"
    path = save([{"step": step, **LAYOUTS[layout](x, y)} for step, x, y in ROLLOUTS], kind)
    found = report(capsys, "estimate", path, *tokenizer, "--batch-size", 16)
    assert (found["real_tokens"], found["distinct_tokens"]) == (REAL, DISTINCT)
    assert found["padded_tokens"] == len(ROLLOUTS) * (31 + 8)
    assert found["gain_over_packed"] == REAL / DISTINCT
    assert "pass --tokenizer" in error(capsys, "estimate", path)
    assert main(["estimate", str(path), *tokenizer]) == 0
    assert ("packing.verl" if layout == "verl" else "pack_trainer") in capsys.readouterr().out


def test_preferences_and_bad_text(tokenizer, capsys):
    answers = {"chosen": text_of(RESPONSES[1]), "rejected": text_of(RESPONSES[4])}
    rows = [{"prompt": text_of(prompt), **answers} for prompt in PROMPTS]
    found = report(capsys, "estimate", save(rows, "jsonl"), *tokenizer)
    assert (found["real_tokens"], found["distinct_tokens"]) == (4 * (62 + 7), 4 * (31 + 7))
    path = save([*rows, {**rows[0], "chosen": None}], "jsonl")
    assert "line 5: 'chosen' has no text" in error(capsys, "estimate", path, *tokenizer)
    Path("empty").mkdir()
    assert "cannot load the tokenizer" in error(capsys, "estimate", path, "--tokenizer", "empty")


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_token_ids_alone_or_in_groups(kind, capsys):
    rows = [{"step": step, "input_ids": x + y} for step, x, y in ROLLOUTS]
    groups = [
        {"step": rows[at]["step"], "tokens": [row["input_ids"] for row in rows[at : at + 8]]}
        for at in range(0, len(rows), 8)
    ]
    for path in (save(rows, kind), save(groups, kind, "groups")):
        found = report(capsys, "estimate", path, "--batch-size", 1)
        assert [found[f"{x}_tokens"] for x in ("padded", "real", "distinct")] == [
            REAL,
            REAL,
            DISTINCT,
        ]
        assert report(capsys, "schedule", path, "--capacity", 99)["total_tokens"] == REAL


def test_lengths_show_only_padding(capsys):
    Path("even.txt").write_text("100\n" * 40)
    assert main(["estimate", "even.txt"]) == 0
    assert "little to gain" in capsys.readouterr().out
    Path("uneven.txt").write_text("100\n" + "10\n" * 7)
    found = report(capsys, "estimate", "uneven.txt")
    assert (found["padded_tokens"], found["distinct_tokens"]) == (800, 170)
    Path("mixed.txt").write_text("100\n10\n" * 16)
    found = report(capsys, "estimate", "mixed.txt")
    assert (found["padded_tokens"], found["sorted_tokens"]) == (3200, 1760)


def test_size_and_schedule_with_shared_prefixes(capsys):
    path = save([{"step": step, "input_ids": x + y} for step, x, y in ROLLOUTS], "jsonl")
    (row,) = report(capsys, "size", path, "--capacity", 99, "--share-prefixes")["results"]
    assert row["speed"] == pytest.approx(REAL / DISTINCT)
    assert main(["schedule", str(path), "--capacity", "99", "--share-prefixes"]) == 0
    assert capsys.readouterr().out.count("1.0000") == 4  # on one rank, no plan is less balanced


def test_a_reward_is_no_length(capsys):
    path = save(
        [{"question": "a", "reward_len": 30.0 + at, "kl": 0.1} for at in range(4)], "parquet"
    )
    assert "no name says" in error(capsys, "pack", path, "--capacity", 99)


def test_the_likeliest_columns_are_listed_first(capsys):
    row = {f"field_{at}": at for at in range(25)} | {"response": {"usage": {"total_tokens": 5}}}
    found = error(capsys, "pack", save([row, row], "jsonl"), "--capacity", 99)
    assert "one of: 'response.usage.total_tokens'" in found
