"""What `pack_trainer` warns of, each thing once: what happened, what it costs, and what to do."""

from torch import nn

from packing.torch._model.core.inspection import outermost
from packing.torch._model.core.warning import Obstacle, warn
from packing.torch._step.planning import StepPlan


class Teller:
    """For one trainer.

    Attributes:
        set_capacity: how this user would set the cap. `packing run` has a flag for it.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._told: set[str] = set()
        self.set_capacity = "pack_trainer(trainer, capacity={})"

    def _once(self, topic: str, message: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            warn(message)

    def keeps_microbatches(self, obstacle: Obstacle | None, *, is_packed: bool) -> None:
        if obstacle and is_packed:
            self._once(
                "packed",
                f"{self._name} keeps its own micro-batches, because {obstacle.cause}. It reaches "
                "the same weights, but gains less speed, since rows share a prompt only within one "
                f"micro-batch. {obstacle.advice}.",
            )
        elif obstacle:
            self._once(
                "off",
                f"{self._name} keeps its own micro-batches, with packing off, because "
                f"{obstacle.cause}. It trains as it would without packing, and gains no speed. "
                f"{obstacle.advice}.",
            )

    def computes_padding(self) -> None:
        self._once(
            "padding",
            f"{self._name} computes its padding, because its loss gets the model's outputs there, "
            "and may read them. It reaches the same weights, but those calls gain no speed. If the "
            "loss masks the padding out, call enable_packing(model, share_prefixes=True) in place "
            "of pack_trainer.",
        )

    def left_alone(self, model: nn.Module, cause: str) -> None:
        warn(
            f"the trainer's {type(outermost(model)).__name__} is left as it is, because it cannot "
            f"be packed: {cause}. Its calls gain no speed, and nothing needs to be done."
        )

    def advise_on_capacity(self, plan: StepPlan) -> None:
        if "capacity" not in self._told and (capacity := plan.better_capacity()):
            self._once(
                "capacity",
                f"under a cap of {plan.capacity:,} tokens, shared prefixes are computed many "
                "times, which costs much of the gain. If memory allows, use "
                f"{self.set_capacity.format(capacity)}.",
            )
