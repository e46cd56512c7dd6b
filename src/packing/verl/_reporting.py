"""Brings our metrics to verl's loggers, and our warnings to its console.

The engine sees one mini-batch at a time, and verl's worker collects the metrics. So we wrap two of
the worker's methods, to count over a whole update and to pass our metrics on as plain numbers.
"""

import functools
import sys
from types import ModuleType
from typing import Any

from packing.torch._model.core.warning import Obstacle, warn_once
from packing.torch._step.tally import EXCESS, SAVED_SHARE, Tally

# Mini-batches with this many times the step's distinct tokens are worth a word.
_MUCH_SCATTERING = 1.15


def warn_of_packing_off(obstacle: Obstacle) -> None:
    warn_once(
        f"verl runs as it is, with packing off, because {obstacle.cause}. Its results are its own, "
        f"and it gains no speed. {obstacle.advice}."
    )


def report_no_gain(workers: ModuleType) -> None:
    """For a verl that we do not know. If its worker has changed too, the warning must do."""
    worker_class = getattr(workers, "TrainingWorker", None)
    if (stock := getattr(worker_class, "_postprocess_output", None)) is None:
        return

    def postprocess(*args: Any, **options: Any) -> Any:
        result = stock(*args, **options)
        if options.get("forward_only") is False:
            result["metrics"][SAVED_SHARE] = 0.0
        return result

    worker_class._postprocess_output = postprocess  # type: ignore[union-attr]


def report_gains() -> None:
    """For the process in which one of our engines starts."""
    if workers := sys.modules.get("verl.workers.engine_workers"):
        _report_as_numbers(workers.TrainingWorker)
        _count_over_mini_batches(workers.TrainingWorker)


@functools.cache
def _report_as_numbers(worker_class: Any) -> None:
    """A worker lists each metric by rank, and the SFT trainer hands its loggers such lists."""
    stock = worker_class._postprocess_output

    def postprocess(worker: object, output: dict[str, Any], **options: Any) -> Any:
        names = [name for name in output["metrics"] if name.startswith("packing/")]
        ours = {name: output["metrics"].pop(name)[0] for name in names}
        result = stock(worker, output, **options)
        result["metrics"].update(ours)
        return result

    worker_class._postprocess_output = postprocess


@functools.cache
def _count_over_mini_batches(worker_class: Any) -> None:
    """A prompt whose rows lie in several mini-batches is computed in each, and that must show."""
    stock = worker_class.train_mini_batch

    @functools.wraps(stock)
    def train_mini_batch(worker: Any, data: Any) -> Any:
        engine = worker.engine
        if not hasattr(engine, "whole_update"):  # it is the critic's, say
            return stock(worker, data)
        epochs = data["epochs"] if "epochs" in data.keys() else 1  # noqa: SIM118
        distinct_before = engine.updates.tally.distinct_tokens
        engine.whole_update = tally = Tally(engine.ranks)
        try:
            output = stock(worker, data)
        finally:
            engine.whole_update = None
        tally.end_step()
        if output is not None and (excess := tally.metrics().get(EXCESS)) is not None:
            output["metrics"][EXCESS] = [excess / epochs]
            in_mini_batches = engine.updates.tally.distinct_tokens - distinct_before
            if engine.rank == 0:
                _advise_whole_groups(in_mini_batches / epochs / tally.distinct_tokens)
        return output

    worker_class.train_mini_batch = train_mini_batch


def _advise_whole_groups(scattering: float) -> None:
    if scattering > _MUCH_SCATTERING and "packing.verl.whole_groups" not in sys.modules:
        warn_once(
            "verl has spread each prompt's responses over several mini-batches, so the update "
            f"computes the prompt in each of them. actor/{EXCESS} shows what that costs. To keep "
            "them in one, set actor_rollout_ref.model.external_lib=packing.verl.whole_groups. That "
            "changes which samples each optimizer step sees."
        )
