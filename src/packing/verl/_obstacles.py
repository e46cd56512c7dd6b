"""What keeps verl's engine from being packed, as far as that shows without running it.

With an obstacle, verl's own method runs the batch, and rank 0 warns once.
"""

import functools
import hashlib
import inspect
from types import CodeType
from typing import Any

from verl.workers.engine import FSDPEngineWithLMHead

from packing.torch._model.core.families import scales_by_width
from packing.torch._model.core.inspection import adds_tokens, outermost
from packing.torch._model.core.warning import Obstacle
from packing.torch._step.heads import Call
from packing.verl._head import setting
from packing.verl._release import release_obstacle

# We do the work of these methods ourselves, and so would ignore any change to them. Each has the
# fingerprint of its source in verl 0.9.1.
_STOOD_IN_FOR = {
    "forward_backward_batch": "2b2c8a38911d1a54",
    "forward_step": "4a0f95f1a416218c",
    "prepare_model_inputs": "e3a5958a67349d98",
}


def find_obstacle(engine: Any, data: Call) -> Obstacle | None:
    config = outermost(engine.module).config.get_text_config()
    if obstacle := release_obstacle():
        return obstacle
    if name := _changed_method(engine):
        return Obstacle(
            f"its engine's {name} has been patched or edited",
            "To get the gain, use verl 0.9.1's own, and make your change in the loss",
        )
    if engine.use_ulysses_sp:
        return Obstacle(
            "Ulysses gives each rank a part of every row",
            "To get the gain, set ulysses_sequence_parallel_size=1",
        )
    if setting(data, "distillation_use_topk") or setting(data, "distillation_only"):
        return Obstacle("its distillation reads the logits")
    if engine._qat_enabled:
        return Obstacle("it trains for quantisation")
    if engine.model_config.enable_activation_offload:
        return Obstacle(
            "it offloads activations", "To get the gain, set enable_activation_offload=False"
        )
    if adds_tokens(engine.module):
        return Obstacle("its adapter adds tokens")
    if scales_by_width(config):
        return Obstacle("its rotary embeddings depend on a batch's width")
    if not data["input_ids"].is_nested:
        return Obstacle("its batches are padded")
    return None


def _changed_method(engine: Any) -> str | None:
    for name, known in _STOOD_IN_FOR.items():
        # Our own class overrides the first, so whatever stands before ours is still called.
        owner = FSDPEngineWithLMHead if name == "forward_backward_batch" else engine
        code = getattr(getattr(owner, name, None), "__code__", None)
        if code is None or fingerprint(code) != known:
            return name
    return None


@functools.cache
def fingerprint(code: CodeType) -> str:
    """Of a function's own source. That of a wrapper is not that of the function which it wraps."""
    try:
        words = inspect.getsource(code).split()
    except OSError:  # it was made from a string
        return ""
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]
