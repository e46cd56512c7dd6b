"""What a release promises: its names, signatures and flags, and that what it stored still opens.

`python -m tests.test_promises` adds whatever is new to the list of names.
"""

import importlib
import inspect
import json
import pickle
from pathlib import Path

import pyarrow.parquet as pq

import packing
from packing._cli.main import build_parser
from packing.torch import PackedBatchSampler, PackedCollator

STORED = Path(__file__).parent / "promises"
FRAMEWORKS = ("areal", "nemo_rl", "openrlhf", "slime", "verl")
MODULES = ("", ".torch", ".datasets", ".ray", *(f".compat.{name}" for name in FRAMEWORKS))
NOT_BUILT_BY_USERS = {"Layout", "Packing", "Partition", "Patterns", "Schedule", "Share", "Tuning"}
LENGTHS = [5, 12, 3, 7, 2, 6, 4, 1]


def parameters(name, function):
    """A line each, so that a new optional parameter breaks nothing."""
    for at, each in enumerate(inspect.signature(function).parameters.values()):
        place = at if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.name.lower()
        default = "" if each.default is each.empty else f" = {each.default!r}"
        if each.name != "self":
            yield f"{name}({place}: {each.name}{default})"


def members(name, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("packing")]
    names = {each for base in own for each in (*vars(base), *inspect.get_annotations(base))}
    if "__init__" in names and kind.__name__ not in NOT_BUILT_BY_USERS:
        yield from parameters(name, kind.__init__)
    for member in names:
        if not member.startswith("_"):
            yield f"{name}.{member}"
            value = getattr(kind, member, None)
            if inspect.isfunction(value) or inspect.ismethod(value):
                yield from parameters(f"{name}.{member}", value)


def surface():
    for suffix in MODULES:
        module = importlib.import_module(f"packing{suffix}")
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name
            if inspect.isclass(value):
                yield from members(name, value)
            elif callable(value):
                yield from parameters(name, value)
    yield from (f"packing.ALGORITHMS[{name!r}]" for name in packing.ALGORITHMS)
    for name, command in build_parser()._actions[-1].choices.items():
        for action in command._actions:
            for flag in action.option_strings or [action.dest]:
                yield f"$ packing {name} {flag}"
                yield from (f"$ packing {name} {flag} {choice}" for choice in action.choices or ())


def promised():
    return set((STORED / "names.txt").read_text().splitlines())


def test_names_signatures_and_flags():
    current = set(surface())
    assert not promised() - current, "these were promised"
    assert not current - promised(), "run python -m tests.test_promises, or make these private"


def test_pickles_of_format_1():
    split, parts, plan, patterns = pickle.loads((STORED / "plans-1.pickle").read_bytes())
    for each in (split, parts, plan):
        each.validate()
    assert split.pieces(0) == [(0, 0, 5), (1, 10, 2), (2, 0, 3)]
    assert (split.fingerprint, split.lower_bound) == ("40395e6eebbc8670", 4)
    assert (parts.tolist(), parts.costs.tolist()) == ([[0, 2, 3, 5, 6, 7], [1, 4]], [162.0, 162.0])
    assert (plan.tolist(), plan.dropped.tolist(), plan.total_loss_tokens) == (
        [[[3], [2, 6]], [[5, 7], [0, 4]]],
        [1],
        7,
    )
    assert list(patterns) == [((4, 3, 3), 20)]


def test_sampler_state_of_format_1():
    stored = json.loads((STORED / "sampler-1.json").read_text())
    sampler = PackedBatchSampler(LENGTHS, 12)
    sampler.load_state_dict(stored["state"])
    assert sampler.epoch == 3
    assert sorted(stored["served"] + [i for batch in sampler for i in batch]) == list(range(8))


def test_trainer_state_of_format_1():
    stored = json.loads((STORED / "trainer-1.json").read_text())
    assert (stored["format"], stored["sampler"]["position"]) == (1, 2)
    sampler = PackedBatchSampler(
        [13, 10, 4, 17, 22, 6, 18, 14, 20, 22, 12, 7, 5, 8, 11, 9, 19, 13, 13, 24, 5], 50
    )
    sampler.load_state_dict(stored["sampler"])
    assert sorted(i for batch in sampler for i in batch) == [
        2,
        3,
        4,
        6,
        8,
        9,
        11,
        13,
        15,
        16,
        17,
        18,
        20,
    ]


def test_stream_state_of_format_1():
    stored = json.loads((STORED / "stream-1.json").read_text())
    packer = packing.StreamPacker(12, length=int)
    packer.load_state_dict(stored["state"])
    assert packer.items_seen == 8
    assert sorted(stored["served"] + [n for each in packer.flush() for n in each]) == sorted(
        LENGTHS
    )


def test_packed_file_of_format_1():
    table = pq.read_table(STORED / "packed-1.parquet")
    assert table.schema.field("seq_lengths").metadata[b"packing_format"] == b"1"
    batch = PackedCollator()(table.to_pylist())
    assert batch["input_ids"].tolist() == [[3, 4, 5, 6, 1, 2]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 0, 1]]


if __name__ == "__main__":
    (STORED / "names.txt").write_text("\n".join(sorted({*promised(), *surface()})) + "\n")
