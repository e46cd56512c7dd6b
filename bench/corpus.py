"""Token corpora to pack, and the jobs that need a process of their own."""

import json
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from bench.workloads import load
from packing import best_fit_decreasing


def token_table(lengths):
    offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
    return pa.table(
        {"input_ids": pa.ListArray.from_arrays(offsets, np.arange(offsets[-1], dtype=np.int32))}
    )


def chunked_table(lengths):
    """In chunks of 1,000 rows, as `Dataset.map` leaves them."""
    return pa.concat_tables(
        token_table(lengths[at : at + 1000]) for at in range(0, len(lengths), 1000)
    )


def private_bytes():
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))


def pack_four_gigabytes(folder):
    import datasets

    from packing.datasets import pack_dataset

    lengths, capacity = load("uniform", 435_000)
    path = str(Path(folder) / "corpus.arrow")
    with pa.ipc.new_stream(path, token_table([1]).schema) as writer:
        for at in range(0, len(lengths), 1000):
            writer.write_table(token_table(lengths[at : at + 1000]))
    samples, done = [], threading.Event()

    def watch():
        while not done.wait(0.01):
            samples.append(private_bytes())

    threading.Thread(target=watch).start()
    start = time.perf_counter()
    packed = pack_dataset(
        datasets.Dataset.from_file(path).shuffle(seed=0), capacity, progress=False
    )
    done.set()
    elapsed = time.perf_counter() - start
    size = Path(path).stat().st_size
    for file in Path(folder).glob("*.arrow"):
        file.unlink()
    return {"bytes": max(samples), "corpus": size, "elapsed": elapsed, "bins": len(packed)}


def pack_on_ray(workload):
    from tests.loopback import local_ray

    lengths, capacity = load(workload, 40_000)
    lengths = np.resize(lengths, int(150e6 / lengths.mean()))
    with local_ray() as ray:
        from packing.ray import pack_dataset

        pack_dataset(ray.data.from_arrow([token_table(lengths[:9])] * 4), capacity).count()
        blocks = ray.data.from_arrow([token_table(part) for part in np.array_split(lengths, 12)])
        start = time.perf_counter()
        bins = pack_dataset(blocks, capacity).materialize().count()
        elapsed = time.perf_counter() - start
    alone = len(best_fit_decreasing(lengths, capacity))
    return {"tokens": int(lengths.sum()), "elapsed": elapsed, "bins": bins, "alone": alone}


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](sys.argv[2])))
