"""Which verl we know. Only its top is imported here, since any of its parts may have moved."""

import verl

from packing._private_names import missing
from packing.torch._model.core.warning import Obstacle

_KNOWN_RELEASE = "0.9.1"
USE_THE_KNOWN_ONE = f"To get the gain, use verl {_KNOWN_RELEASE}, or try a newer rl-packing"


def release_obstacle() -> Obstacle | None:
    if verl.__version__ != _KNOWN_RELEASE:
        return Obstacle(f"we have not tested verl {verl.__version__}", USE_THE_KNOWN_ONE)
    cause = missing("verl")
    return Obstacle(cause, USE_THE_KNOWN_ONE) if cause else None
