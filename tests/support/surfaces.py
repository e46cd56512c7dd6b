"""Made-up throughput surfaces over cap, threads and workers, for the tests and the benchmarks."""

import itertools
import math
import random

SPACE = {"cap": (2048, 32_768, 2048), "threads": (1, 8, 1), "workers": (0, 4, 1)}


def make_surface(kind, seed):
    rng = random.Random(seed)
    peak = rng.uniform(4000, 30_000), rng.uniform(1, 8), rng.uniform(0, 4)

    def hill(cap, threads, workers, centre=peak):
        distances = (cap - centre[0]) / 20_000, (threads - centre[1]) / 5, (workers - centre[2]) / 4
        return math.exp(-sum(each**2 for each in distances))

    def memory_wall(cap, threads, workers):
        if cap + 1500 * workers > peak[0]:
            raise MemoryError
        return cap / (cap + 3000) * min(threads, peak[1]) ** 0.7 * (1 - 0.3 / (1 + workers))

    def shared_cores(cap, threads, workers):
        crowding = max(1, (threads + workers) / (peak[1] + 2))
        return min(threads**0.8, 2 * (workers + 0.5)) / crowding**2 * hill(cap, *peak[1:])

    def two_hills(cap, threads, workers):
        far = 34_000 - peak[0], 9 - peak[1], 4 - peak[2]
        return max(hill(cap, threads, workers), 0.85 * hill(cap, threads, workers, far))

    def rippled(cap, threads, workers):
        return hill(cap, threads, workers) * random.Random(
            f"{seed} {cap} {threads} {workers}"
        ).gauss(1, 0.005)

    return dict(zip(KINDS, (hill, memory_wall, shared_cores, two_hills, rippled), strict=True))[
        kind
    ]


KINDS = ("one hill", "memory wall", "shared cores", "two hills", "noisy hill")


def sweep(measure, space=SPACE):
    """Every setting's value, by its tuple; 0 where memory runs out."""
    values = {}
    for point in itertools.product(
        *(range(low, high + 1, step) for low, high, step in space.values())
    ):
        try:
            values[point] = measure(*point)
        except MemoryError:
            values[point] = 0
    return values
