"""Puts our engine in the place of verl's."""

from verl.workers.config import HFModelConfig
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead

from packing.verl._engine import PackedEngine


def register() -> None:
    """Takes the place of verl's class. Its registry refuses a second one for a key."""
    for by_device in EngineRegistry._engines["language_model"].values():
        by_device |= {k: PackedEngine for k, v in by_device.items() if v is FSDPEngineWithLMHead}
    # The SFT trainer on Ray sends its workers a finished config, which must import us there too.
    HFModelConfig.__getstate__ = lambda config: {**vars(config), "_engine": PackedEngine}
