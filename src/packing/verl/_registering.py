"""Puts our engine in the place of verl's, if this is the verl that we know."""

from packing._imports import when_imported
from packing.torch._model.core.warning import Obstacle
from packing.verl._release import USE_THE_KNOWN_ONE, release_obstacle
from packing.verl._reporting import report_no_gain, warn_of_packing_off


def register() -> None:
    obstacle = release_obstacle()
    if obstacle is None:
        try:
            _replace_engines()
        except ImportError as error:  # a checkout has its release's number before it has its code
            cause = f"this verl is not the one that we tested ({error})"
            obstacle = Obstacle(cause, USE_THE_KNOWN_ONE)
    if obstacle is not None:
        warn_of_packing_off(obstacle)
        when_imported("verl.workers.engine_workers", report_no_gain)


def _replace_engines() -> None:
    """verl's registry refuses a second class for a key, so we edit its table."""
    from verl.workers.config import HFModelConfig
    from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead

    from packing.verl._engine import PackedEngine

    for by_device in EngineRegistry._engines["language_model"].values():
        for device, engine in by_device.items():
            if engine is FSDPEngineWithLMHead:
                by_device[device] = PackedEngine
    # The SFT trainer on Ray sends its workers a finished config, which must import us there too.
    HFModelConfig.__getstate__ = lambda config: {**vars(config), "_engine": PackedEngine}
