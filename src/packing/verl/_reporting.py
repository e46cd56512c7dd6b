"""Brings our metrics to verl's loggers."""

import functools
import sys
from typing import Any

from verl.utils import tensordict_utils as tu


def report_as_numbers() -> None:
    """A worker lists each metric by rank, and the SFT trainer hands its loggers such lists."""
    if workers := sys.modules.get("verl.workers.engine_workers"):
        _patch(workers.TrainingWorker)


@functools.cache
def _patch(worker_class: Any) -> None:
    gathered = worker_class._postprocess_output

    def postprocess(worker: object, output: dict[str, Any], **options: Any) -> Any:
        names = [name for name in output["metrics"] if name.startswith("packing/")]
        ours = {name: output["metrics"].pop(name)[0] for name in names}
        result = gathered(worker, output, **options)
        tu.get(result, "metrics").update(ours)
        return result

    worker_class._postprocess_output = postprocess
