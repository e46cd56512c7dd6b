"""Shared prefixes for slime and miles: pass `--custom-megatron-init-path packing.slime.init`.

`init` wraps four functions of the framework's Megatron back end. Its passes pack their model, and
make sure that each micro-batch fits. `get_batch` asks for the responses' logits only, and
`train_one_step` reports what was saved.
"""

import functools
import importlib
import inspect
import itertools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from packing import InfeasibleError, PackingError, PrefixTree, schedule
from packing.compat._sharing import has_own_loss, plans_by_tree, why_not_shared
from packing.megatron import enable_packing, packing_stats
from packing.megatron._enabling import Sharing, chunks_of, sharing_of, tell
from packing.torch._model.core.warning import Obstacle
from packing.torch._step.tally import SAVED_SHARE

__all__ = ["init"]

Arguments = dict[str, Any]


def init(args: Any) -> None:
    """Make this training worker compute each shared prefix once. The framework calls it."""
    framework = next(
        (package for package in ("slime", "miles") if f"{package}.backends" in sys.modules), None
    )
    if framework is None:
        raise PackingError(
            "packing.slime.init runs in a training worker of slime or miles; pass its name to "
            "--custom-megatron-init-path"
        )
    if cause := why_not_shared(args):
        tell("this model runs", Obstacle(cause))
        return
    module = importlib.import_module(f"{framework}.backends.megatron_utils.model")
    worker = _Worker(args)
    for name, wrapper in (
        ("forward_only", worker.run_pass),
        ("train", worker.run_pass),
        ("train_one_step", worker.train_one_step),
        ("get_batch", worker.get_batch),
    ):
        _wrap(module, name, wrapper)


def _wrap(module: Any, name: str, wrapper: Callable[[Any, Arguments], Any]) -> None:
    """Also in the actor's module, which has imported the function by name."""
    current = getattr(module, name)
    stock = getattr(current, "stock", current)  # `init` may have run before

    @functools.wraps(stock)
    def wrapped(*args: Any, **options: Any) -> Any:
        return wrapper(stock, inspect.signature(stock).bind(*args, **options).arguments)

    vars(wrapped)["stock"] = stock
    for holder in (module, sys.modules.get(f"{module.__package__}.actor")):
        if getattr(holder, name, None) is current:
            setattr(holder, name, wrapped)


class _Worker:
    def __init__(self, args: Any) -> None:
        self._args = args
        self._chunks: dict[int, Sharing] = {}  # those that share, by the id of their iterator

    def _pack(self, call: Arguments) -> None:
        states = map(sharing_of, chunks_of(enable_packing(call["model"])))
        pairs = zip(call["data_iterator"], states, strict=True)
        self._chunks = {id(data): state for data, state in pairs if state and not state.obstacle}

    def run_pass(self, stock: Any, call: Arguments) -> Any:
        self._pack(call)
        if plans_by_tree(self._args) and call["data_iterator"][0].micro_batch_indices:
            self._keep_within_the_cap(call["data_iterator"][0], call["num_microbatches"])
        return stock(**call)

    def train_one_step(self, stock: Any, call: Arguments) -> Any:
        self._pack(call)
        packing_stats(call["model"], reset=True)
        result = stock(**call)
        stats = packing_stats(call["model"])
        saved, given = _over_ranks([stats["saved_tokens"], stats["real_tokens"]], dist.ReduceOp.SUM)
        if metrics := result[0]:  # only the last stage has any
            metrics[SAVED_SHARE] = saved / max(given, 1)
        return result

    def get_batch(self, stock: Any, call: Arguments) -> Any:
        """The loss gets samples whose prompts are cut to their last token, and logits to match."""
        batch = stock(**call)
        sharing = self._chunks.get(id(call["data_iterator"]))
        totals = batch["total_lengths"]
        kept = self._logit_rows(totals, batch["response_lengths"])
        if plans_by_tree(self._args) and not self._fits(kept):
            raise PackingError(
                "a micro-batch needs more memory than max_tokens_per_gpu allows; leave tokens= out "
                "of the call of build_dp_schedule"
            )
        if sharing is None or has_own_loss(self._args):
            return batch
        if sharing.wanted is not None:
            raise PackingError("a batch did not reach the model; train without packing.slime.init")
        spans = zip(itertools.accumulate(totals), kept, strict=True)
        sharing.wanted = np.concatenate([np.arange(end - size, end) for end, size in spans])
        samples = zip(batch["unconcat_tokens"], kept, strict=True)
        batch["unconcat_tokens"] = [tokens[-size:] for tokens, size in samples]
        batch["total_lengths"] = kept
        return batch

    def _logit_rows(self, totals: list[int], responses: list[int]) -> list[int]:
        if not self._chunks:
            return totals
        return [min(total, size + 1) for total, size in zip(totals, responses, strict=True)]

    def _fits(self, sizes: list[int]) -> bool:
        return len(sizes) == 1 or sum(sizes) <= self._args.max_tokens_per_gpu

    def _keep_within_the_cap(self, iterator: Any, counts: list[int]) -> None:
        """Plans a step again, in place, if a micro-batch of any rank would not fit.

        The schedule was made before anyone knew whether this model shares, and without the
        responses' lengths. Each rank keeps its samples, so the gradient stays the same.
        """
        data = iterator.rollout_data
        bins = iterator.micro_batch_indices
        sizes = self._logit_rows(data["total_lengths"], data["response_lengths"])
        ends = list(itertools.accumulate(counts))
        steps = [bins[end - count : end] for end, count in zip(ends, counts, strict=True)]
        for at, step in enumerate(steps):
            if not all(self._fits([sizes[index] for index in batch]) for batch in step):
                steps[at] = self._plan(data["tokens"], sizes, step, len(step))
        counts[:] = _over_ranks(list(map(len, steps)), dist.ReduceOp.MAX)
        for at, (step, count) in enumerate(zip(steps, counts, strict=True)):
            if len(step) < count:
                steps[at] = self._plan(data["tokens"], sizes, step, count)
        bins[:] = itertools.chain.from_iterable(steps)

    def _plan(
        self, tokens: list[torch.Tensor], sizes: list[int], step: list[list[int]], count: int
    ) -> list[list[int]]:
        """The step's samples in `count` micro-batches or more. `sizes` count their logits."""
        args = self._args
        samples = list(itertools.chain.from_iterable(step))
        own_sizes = [sizes[sample] for sample in samples]
        items: PrefixTree | list[int] = own_sizes
        limits = None
        if self._chunks:
            items = PrefixTree([tokens[sample].cpu().numpy() for sample in samples])
            limits = {"logits": (own_sizes, args.max_tokens_per_gpu)}
        multiple = 1
        if (getattr(args, "virtual_pipeline_model_parallel_size", 1) or 1) > 1:
            group = getattr(args, "microbatch_group_size_per_vp_stage", None)
            multiple = group or args.pipeline_model_parallel_size
        try:
            plan = schedule(
                items,
                args.max_tokens_per_gpu,
                limits=limits,
                min_microbatches=count,
                multiple_of=multiple,
                oversize="alone",
            )
        except InfeasibleError as error:
            raise PackingError(
                "this rank has too few samples for the micro-batches that the others need; leave "
                "tokens= out of the call of build_dp_schedule"
            ) from error
        return [[samples[place] for place in batch] for batch in plan[0]]


def _over_ranks(numbers: list[int], operation: Any) -> list[int]:
    """Over the ranks that hold other samples, on a group that the framework keeps up itself."""
    from megatron.core import mpu

    group = mpu.get_data_parallel_group()
    values = torch.tensor(numbers, device="cpu" if dist.get_backend(group) == "gloo" else "cuda")
    dist.all_reduce(values, operation, group)
    return list(values.tolist())
