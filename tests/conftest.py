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


def pytest_ignore_collect(collection_path):
    """The search for doctests would import scripts, and modules that patch torch."""
    is_helper = collection_path.suffix == ".py" and not collection_path.name.startswith("test_")
    return is_helper or None
