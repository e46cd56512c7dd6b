"""What a `Trainer` checkpoint says of the sampler, and how steps count on under another plan."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packing import PackingError
from packing._core.inputs import check_format
from packing.torch._data.sampler import PackedBatchSampler, config_of, cursor_of

if TYPE_CHECKING:
    from transformers import TrainingArguments

_STATE_FILE = "packed_sampler.json"
_FORMAT = 1
_START_AGAIN = "or set ignore_data_skip=True to begin that epoch again"


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """Steps go on from `step`: first `steps_left` for the rest of `epoch`, then whole epochs."""

    step: int
    epoch: int
    done: float  # the share of that epoch that lies behind
    batches_left: int
    steps_left: int
    steps_an_epoch: int
    pace: float  # the first run's steps per epoch, which its learning-rate scheduler counts

    def epochs_at(self, step: int) -> float:
        beyond = step - self.step - self.steps_left
        if beyond < 0:
            return self.epoch + 1 + (1 - self.done) * beyond / self.steps_left
        return self.epoch + 1 + beyond / self.steps_an_epoch

    def first_run_step(self, step: int) -> float:
        return round(self.epochs_at(step) * self.pace, 6)

    def step_at(self, epochs: float) -> int:
        beyond = epochs - self.epoch - 1
        pace = self.steps_left / (1 - self.done) if beyond < 0 else self.steps_an_epoch
        return max(self.step + self.steps_left + math.ceil(beyond * pace), self.step)


def steps_for(batches: int, accumulation: int) -> int:
    return max(-(-batches // accumulation), 1)


def save_position(
    folder: Path, sampler: PackedBatchSampler, batches: int, accumulation: int, pace: float | None
) -> None:
    steps = steps_for(len(sampler), accumulation)
    state = cursor_of(sampler).state(batches)
    saved = {"format": _FORMAT, "steps_an_epoch": steps, "pace": pace or steps, "sampler": state}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _STATE_FILE).write_text(json.dumps(saved))


def load_position(
    folder: Path,
    sampler: PackedBatchSampler,
    given: PackedBatchSampler | None,
    args: "TrainingArguments",
) -> tuple[Timeline | None, int]:
    """Move `sampler` to where the checkpoint stopped, and give that position in its epoch.

    There is no timeline if `Trainer`'s own count leads there. `given` is the user's sampler,
    whose lengths an earlier release saved.
    """
    counted = _read(folder / "trainer_state.json")
    step = counted["global_step"]
    epochs = counted["epoch"] or 0.0
    cursor = cursor_of(sampler)
    cursor.begin(int(epochs))
    saved = _read(folder / _STATE_FILE) if (folder / _STATE_FILE).exists() else None
    if saved is not None:
        check_format(saved, _FORMAT, str(folder / _STATE_FILE))
    if not args.ignore_data_skip and epochs % 1:
        if saved is None:
            raise PackingError(
                f"{folder} has no {_STATE_FILE}, so the samples that are left are unknown; resume "
                f"from the end of an epoch, {_START_AGAIN}"
            )
        state = saved.get("sampler")
        check_format(state, _FORMAT, f"the sampler's state in {folder}")
        if state.get("lengths") not in (cursor.config.digest, config_of(given or sampler).digest):
            raise PackingError(
                f"{folder} was saved for other lengths; resume with the same samples in the same "
                f"order, {_START_AGAIN}"
            )
        cursor.load({**state, "lengths": cursor.config.digest})
        if cursor.loaded_at_end:
            sampler.set_epoch(sampler.epoch + 1)

    accumulation = args.gradient_accumulation_steps
    position = cursor.start
    steps = steps_for(len(sampler), accumulation)
    pace = round(step / epochs, 6) if epochs else steps
    if saved is not None:
        pace = saved.get("pace") or saved.get("steps_an_epoch") or pace
    in_step = pace == steps and (step - sampler.epoch * steps) * accumulation == position
    if cursor.epoch.skipped is None and in_step:
        cursor.begin(sampler.epoch, cursor.epoch)
        return None, position
    left = sampler.plan.num_microbatches - position
    return Timeline(
        step=step,
        epoch=sampler.epoch,
        done=max(epochs - sampler.epoch, 0),
        batches_left=left,
        steps_left=steps_for(left, accumulation),
        steps_an_epoch=steps,
        pace=pace,
    ), position


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise PackingError(f"{path} cannot be read ({error}); use another checkpoint") from error
