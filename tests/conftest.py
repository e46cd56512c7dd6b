import gc
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers would report each run
EXAMPLES = int(os.environ.get("PACKING_EXAMPLES", 200))
settings.register_profile(
    "seeded",
    max_examples=EXAMPLES,
    derandomize="PACKING_EXAMPLES" not in os.environ,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

UNJITTED = os.environ.get("NUMBA_DISABLE_JIT") == "1"
jitted_only = pytest.mark.skipif(UNJITTED, reason="too large to run uncompiled")


@pytest.fixture(autouse=True)
def quick_collections():
    """Trainers collect garbage often, which takes long among all that has been imported."""
    if "transformers" in sys.modules:
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its first settings for the whole process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(autouse=UNJITTED, scope="session")
def short_searches():
    """Uncompiled, a search takes a thousand times as long to use up its budget."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("packing._packers.fewest.fast._MOST_WORK", 3000)
        patch.setattr("packing._packers.fewest.recipes._SLICE", 1000)
        patch.setattr("packing._packers.fewest.diving._WORK", 2_000_000)
        patch.setattr("packing._balance.search._BASE_WORK", 2000)
        patch.setattr("packing._balance.sums._MOST_RESTARTS", 1)
        patch.setattr("packing._balance.trees._BASE_WORK", 2000)
        patch.setattr("packing._packers.trees._BASE_WORK", 2000)
        patch.setattr("packing._context.annealing._BASE_MOVES", 2000)
        patch.setattr("packing._context.annealing._MOVES_AN_ITEM", 20)
        yield


def pytest_ignore_collect(collection_path, config):
    """Keeps pytest from importing files that it would run nothing from."""
    if collection_path.suffix != ".py":
        return None
    # The search for doctests would import scripts, and modules that patch torch.
    if not collection_path.name.startswith("test_"):
        return True
    # Under `-m verl`, say, other files may import libraries that this environment lacks.
    marker = config.getoption("markexpr").partition(" and ")[0]
    if marker.isidentifier() and f"mark.{marker}" not in collection_path.read_text("utf-8"):
        return True
    return None
