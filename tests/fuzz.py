"""python -m tests.fuzz readers|sampler|stream [libFuzzer flags]: only PackingError may escape."""

import contextlib
import copy
import importlib.util
import io
import json
import sys
import tempfile
from pathlib import Path

STORED = Path(__file__).parent / "promises"
FLAGS = [
    {},
    {"column": "2"},
    {"column": "all"},
    {"comma": "thousands"},
    {"comma": "decimal"},
    {"together": "id"},
    {"lists": "lengths"},
    {"column": "usage.n", "finds_step": True},
    {"column": "1", "added": ["2"], "group": "id", "share_prefixes": True},
]


def readers(folder):
    import numpy as np

    from packing._cli.reading import read_file

    saved = io.BytesIO()
    np.save(saved, np.arange(6).reshape(3, 2))
    texts = [
        "1\n2\n",
        "Title\n\nid;length\n1;1,200\nTotal;1200\n",
        '{"id": 1, "input_ids": [1, 2]}\n' * 2,
    ]
    texts += ['{"length": [3, 4], "count": [1, 2]}', ",0\r\n0,5e2\r\n"]
    texts.append('{"input_ids": [1, 0], "attention_mask": [1, 0], "usage": {"n": 1}}\n' * 2)
    seeds = [*map(str.encode, texts), texts[1].encode("utf-16"), saved.getvalue()]
    seeds.append((STORED / "packed-1.parquet").read_bytes())

    def attempt(data):
        (folder / "input").write_bytes(data[1:])
        file = read_file(str(folder / "input"), **FLAGS[data[0] % len(FLAGS)])
        assert (file.lengths >= 0).all()
        assert all(file.where(index) for index in range(min(len(file.lengths), 3)))

    return attempt, [b"\0" + seed for seed in seeds]


def _states(name, holder, check):
    def attempt(data):
        try:
            state = json.loads(data)
        except (ValueError, RecursionError):
            return
        fresh = copy.deepcopy(holder)
        fresh.load_state_dict(state)
        check(fresh)

    return attempt, [json.dumps(json.loads((STORED / name).read_text())["state"]).encode()]


def sampler(_):
    from packing.torch import PackedBatchSampler

    def check(loaded):
        served = [index for batch in loaded for index in batch]
        assert len(served) == len(set(served))

    return _states("sampler-1.json", PackedBatchSampler([5, 12, 3, 7, 2, 6, 4, 1], 12), check)


def stream(_):
    from packing import StreamPacker

    def check(loaded):
        held = len(loaded.state_dict()["buffer"])
        assert sum(map(len, loaded.flush())) == held

    return _states("stream-1.json", StreamPacker(12, length=int), check)


def main():
    import atheris

    # numba cannot compile instrumented code.
    kernels = Path(importlib.util.find_spec("packing").origin).parent / "_kernels"
    unwatched = [f"packing._kernels.{path.stem}" for path in kernels.glob("*.py")]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with atheris.instrument_imports(include=["packing"], exclude=unwatched):
            attempt, seeds = {"readers": readers, "sampler": sampler, "stream": stream}[
                sys.argv[1]
            ](folder)
        from packing import PackingError

        (folder / "seeds").mkdir()
        for index, seed in enumerate(seeds):
            (folder / "seeds" / str(index)).write_bytes(seed)

        def run(data):
            with contextlib.suppress(PackingError):
                attempt(data or b"\0")

        atheris.Setup([sys.argv[0], str(folder / "seeds"), *sys.argv[2:]], run)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
