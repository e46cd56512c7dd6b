"""`PackedTrainerMixin`. transformers is not imported until it is used."""

import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from packing import PackingError
from packing._core.inputs import check_format
from packing.torch._accelerate import without_sharding
from packing.torch._collator import IGNORED, ROW_FIELDS, PackedCollator
from packing.torch._sampler import PackedBatchSampler

_STATE_FILE, _FORMAT = "packed_sampler.json", 1


class PackedTrainerMixin:
    """Makes a `Trainer` take `batch_sampler=`: `class Mine(PackedTrainerMixin, Trainer)`.

    `data_collator` defaults to a `PackedCollator`, and training keeps all of the dataset's columns.
    Evaluation is not packed: it gets one padded row a sample. `Trainer` resumes by counting steps,
    so a checkpoint is refused if another plan would make it repeat or skip samples.
    """

    args: Any
    state: Any
    accelerator: Any
    train_dataset: Any
    data_collator: Any
    is_in_train: bool

    def __init__(self, *args: Any, batch_sampler: PackedBatchSampler, **kwargs: Any) -> None:
        if len(args) < 3 and kwargs.get("data_collator") is None:
            kwargs["data_collator"] = PackedCollator()
        super().__init__(*args, **kwargs)
        self.batch_sampler = batch_sampler

    @property
    def _trainer(self) -> Any:
        return super()

    def get_train_dataloader(self) -> Any:
        rows, lengths = len(self.train_dataset), len(self.batch_sampler.plan.rank_of)
        if rows != lengths:
            raise PackingError(
                f"train_dataset has {rows:,} rows, but batch_sampler has {lengths:,} lengths; "
                "make the sampler from the same rows"
            )
        loader = DataLoader(
            self.train_dataset,
            batch_sampler=self.batch_sampler,
            collate_fn=self.data_collator,
            num_workers=self.args.dataloader_num_workers,
            pin_memory=self.args.dataloader_pin_memory,
            persistent_workers=self.args.dataloader_persistent_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
        )
        return without_sharding(self.accelerator, loader)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        return self._unpacked(self._trainer.get_eval_dataloader, eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._unpacked(self._trainer.get_test_dataloader, test_dataset)

    def _unpacked(self, make_loader: Callable[[Any], Any], dataset: Any) -> Any:
        """`Trainer` counts rows, to report by sample and to drop what evened out the ranks."""
        collator = self.data_collator
        if isinstance(collator, PackedCollator):
            self.data_collator = functools.partial(_padded_rows, collator)
        try:
            return make_loader(dataset)
        finally:
            self.data_collator = collator

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        self._trainer.save_model(output_dir, *args, **kwargs)
        if output_dir and self.is_in_train and self.args.should_save:
            sampler, window = self.batch_sampler, self.args.gradient_accumulation_steps
            steps = (self.state.global_step - 1) % self._steps_an_epoch() + 1
            state = sampler._state_at(min(steps * window, len(sampler)))
            saved = {"format": _FORMAT, "steps_an_epoch": self._steps_an_epoch(), "sampler": state}
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            (Path(output_dir) / _STATE_FILE).write_text(json.dumps(saved))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        from transformers.trainer_utils import get_last_checkpoint

        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
        if folder and not self.args.ignore_data_skip and (Path(folder) / _STATE_FILE).exists():
            self._check_plan(Path(folder) / _STATE_FILE)
        return self._trainer.train(resume_from_checkpoint, *args, **kwargs)

    def _steps_an_epoch(self) -> int:
        return max(-(-len(self.batch_sampler) // int(self.args.gradient_accumulation_steps)), 1)

    def _check_plan(self, path: Path) -> None:
        saved = json.loads(path.read_text())
        check_format(saved, _FORMAT, str(path))
        state = saved["sampler"]
        self.batch_sampler.set_epoch(state["epoch"])
        same_plan = state["fingerprint"] == self.batch_sampler.fingerprint
        if saved["steps_an_epoch"] != self._steps_an_epoch() or not (
            same_plan or state["finished"]
        ):
            raise PackingError(
                f"{path.parent} was saved under another plan, so Trainer would repeat some samples "
                "and skip others; resume with the same lengths, ranks, cap, seed, accumulation and "
                "release, or set ignore_data_skip=True to begin the epoch again"
            )


def _padded_rows(collator: PackedCollator, samples: Sequence[Any]) -> dict[str, Any]:
    batch = collator(samples)
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    fills = {"labels": IGNORED, "input_ids": collator._pad_values["input_ids"]}
    rows = {name: values for name, values in batch.items() if name not in ROW_FIELDS}
    for name, values in rows.items():
        if torch.is_tensor(values) and values.shape[:2] == batch["input_ids"].shape:
            parts = collator.split(values, batch)
            rows[name] = pad_sequence(parts, batch_first=True, padding_value=fills.get(name, 0))
    return {**rows, "use_cache": False}
