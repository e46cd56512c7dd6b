"""As `packing.verl`, and each prompt's responses stay in one mini-batch.

verl imports it under `actor_rollout_ref.model.external_lib=packing.verl.whole_groups`. By itself,
verl spreads a prompt's rows over the step's mini-batches, and each of them computes the prompt.
Every row is still trained on once, and the mini-batches keep their sizes. Which rows an optimizer
step sees does change, and that is why this has a name of its own.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from types import ModuleType
from typing import Any

from packing._imports import when_imported
from packing._private_names import require
from packing.verl._grouping import grouped_order
from packing.verl._release import release_obstacle

__all__: list[str] = []


def _patch_trainer(module: ModuleType) -> None:
    """The default trainer's batch holds keys of the form `{prompt}_{response}_{turn}`."""
    require("whole groups")
    stock = module.PPOTrainer._update_actor

    @functools.wraps(stock)
    def update_actor(trainer: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        prompts = [
            None if tag.get("is_padding") else key.rsplit("_", 2)[0]
            for key, tag in zip(batch.keys, batch.tags, strict=True)
        ]
        lengths = [tag["seq_len"] for tag in batch.tags]
        batch.reorder(_order(trainer, prompts, lengths))
        with _unshuffled(trainer):
            return stock(trainer, batch, *args, **kwargs)

    module.PPOTrainer._update_actor = update_actor


def _patch_older_trainer(module: ModuleType) -> None:
    """That of `trainer.use_v1=False`, whose batch holds the rows themselves."""
    require("whole groups")
    stock = module.RayPPOTrainer._update_actor

    @functools.wraps(stock)
    def update_actor(trainer: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        lengths = batch.batch["attention_mask"].sum(dim=-1).tolist()
        order = _order(trainer, list(batch.non_tensor_batch["uid"]), lengths)
        with _unshuffled(trainer):
            return stock(trainer, batch.select_idxs(order), *args, **kwargs)

    module.RayPPOTrainer._update_actor = update_actor


def _order(trainer: Any, prompts: Sequence[Hashable | None], lengths: list[int]) -> list[int]:
    config = trainer.config.actor_rollout_ref
    size = config.actor.ppo_mini_batch_size * config.rollout.n
    ranks = max(trainer.actor_rollout_wg._query_dispatch_info("actor")) + 1
    if len(prompts) % size or size % ranks:  # verl refuses such a batch, in its own words
        return list(range(len(prompts)))
    seed = config.actor.data_loader_seed, trainer.global_steps
    return grouped_order(prompts, lengths, mini_batch_size=size, ranks=ranks, seed=seed)


@contextlib.contextmanager
def _unshuffled(trainer: Any) -> Iterator[None]:
    """Under `actor.shuffle`, each rank would scatter the groups, which we have shuffled whole."""
    actor = trainer.config.actor_rollout_ref.actor
    shuffle = actor.shuffle
    actor.shuffle = False
    try:
        yield
    finally:
        actor.shuffle = shuffle


if release_obstacle() is None:
    when_imported("verl.trainer.ppo.v1.trainer_base", _patch_trainer)
    when_imported("verl.trainer.ppo.ray_trainer", _patch_older_trainer)
