import os

from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    max_examples=int(os.environ.get("PACKING_EXAMPLES", 200)),
    derandomize="PACKING_EXAMPLES" not in os.environ,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
