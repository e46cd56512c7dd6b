"""Lightning starts its own second rank. `test_distributed.py` runs this in a closed network."""

import gc
import itertools
import sys

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from packing import pack_stream
from packing.torch import PackedBatchSampler, PackedCollator, equal_counts
from tests.support.models import lengths_of, rollouts, tiny_model

SAMPLES = rollouts(40)


class Module(lightning.LightningModule):
    def __init__(self, make_loader):
        super().__init__()
        self.model, self.make_loader, self.seen = tiny_model(), make_loader, []

    def train_dataloader(self):
        return self.make_loader()

    def training_step(self, batch, _):
        self.seen.append(batch["index"].tolist() if "index" in batch else [])
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(make_loader, folder, checkpoint=None):
    module = Module(make_loader)
    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1),
    ).fit(module, ckpt_path=checkpoint)
    return module


def on_both(batches):
    both = [None, None]
    dist.all_gather_object(both, list(itertools.chain(*batches)))
    return sorted(itertools.chain(*both))


def main(folder):
    def loader(kind):
        sampler = PackedBatchSampler(lengths_of(SAMPLES), 50)
        return kind(SAMPLES, batch_sampler=sampler, collate_fn=PackedCollator())

    early = loader(DataLoader)  # before the group, and before the second process, exists
    seen = fit(lambda: early, f"{folder}/early").seen
    epochs = seen[: len(early)], seen[len(early) :]
    assert on_both(epochs[0]) == on_both(epochs[1]) == list(range(40))
    assert epochs[0] != epochs[1]

    whole = fit(lambda: loader(StatefulDataLoader), f"{folder}/whole")
    assert whole.seen == seen
    for step in (2, len(early), len(early) + 2):
        resumed = fit(
            lambda: loader(StatefulDataLoader),
            f"{folder}/{step}",
            f"{folder}/whole/step={step}.ckpt",
        )
        assert resumed.seen == seen[step:], (step, resumed.seen, seen)
        torch.testing.assert_close(resumed.state_dict(), whole.state_dict())

    def stream():
        own, collate = SAMPLES[:10] if dist.get_rank() else SAMPLES[10:], PackedCollator()
        bins = pack_stream(own, 50, length=lambda sample: len(sample["input_ids"]))
        return equal_counts([collate(each) for each in bins], lambda: collate([]))

    assert on_both(fit(stream, f"{folder}/stream").seen) == sorted([*range(40)] * 2)
    print("passed", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
    gc.collect()
    dist.destroy_process_group()
