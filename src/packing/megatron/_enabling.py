"""`enable_packing` for Megatron, and the `forward` that decides how each call runs.

Megatron packs samples end to end into one THD row, and computes a shared prompt once for each of
them. Our `forward` merges that row into its distinct tokens, runs those, and copies the outputs
back to the row's own order. If merging saves nothing or would not be exact, the call runs as it is.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from packing import PackingError
from packing._core.types import Int64s
from packing.megatron._audit import audit
from packing.megatron._obstacles import call_obstacle, has_core_attention, model_obstacle
from packing.megatron._patches import attend, run, take
from packing.megatron._row import SharedRow, merge
from packing.torch._model.core.foreign import foreign_hooks
from packing.torch._model.core.patching import patch, unpatch
from packing.torch._model.core.state import by_name, stats_of
from packing.torch._model.core.warning import Obstacle, warn_once
from packing.torch._step.auditor import is_scheduled

Given = TypeVar("Given")
_MOST_COMPUTED = 0.98  # of a row's tokens; where sharing saves less, Megatron's own attention runs
_CALLS_PER_STEP = 16  # a chunk sees no optimizer steps, so its audits count this many calls as one


@dataclass(eq=False)
class Sharing:
    """One chunk's state.

    Attributes:
        obstacle: why it runs as it is, if so.
        hooks: the ids of a user's hooks at the last audit.
        wanted: for its next call only, the places in the THD row whose logits it is to give.
    """

    obstacle: Obstacle | None = None
    wanted: Int64s | None = None
    hooks: frozenset[int] = frozenset()
    calls: int = 0
    counts: Counter[str] = field(default_factory=Counter)


def enable_packing(model: Given) -> Given:
    """Make a `GPTModel`, or a list of its chunks, compute each distinct token of a THD row once.

    It changes the model in place, within any of Megatron's wrappers. Outputs and gradients stay
    Megatron's own. A model that cannot share exactly runs as it did, and rank 0 warns of that. All
    ranks must call this together, once the model is on its device.
    """
    chunks = chunks_of(model)
    if all(sharing_of(chunk) for chunk in chunks):
        return model
    obstacle = _first_of_all_ranks(next(filter(None, map(model_obstacle, chunks)), None))
    for chunk in chunks:
        chunk._sharing = Sharing()
        if not obstacle:
            patch(chunk, _forward)
            for attention in filter(has_core_attention, chunk.modules()):
                patch(attention.core_attention, attend)
    if not obstacle:
        faults = [_audited(chunk) for chunk in chunks]
        obstacle = _first_of_all_ranks(next(filter(None, faults), None))
    for chunk in chunks:
        chunk._sharing.obstacle = obstacle
    if obstacle:
        tell("this model runs", obstacle)
    return model


def disable_packing(model: Given) -> Given:
    """Undo `enable_packing`."""
    for chunk in chunks_of(model):
        for module in chunk.modules():
            unpatch(module)
        vars(chunk).pop("_sharing", None)
    return model


def packing_stats(model: Any, *, reset: bool = False) -> dict[str, int]:
    """The tokens in this rank's calls since packing was enabled or last `reset`.

    `padded_tokens` is what the model was given, and so is `real_tokens`, since a THD row's padding
    is one of its samples. `computed_tokens` is what its decoder ran, and `saved_tokens` is the
    rest. Every chunk runs the same tokens, so those of the first are counted.
    """
    sharing = sharing_of(chunks_of(model)[0])
    return stats_of(sharing.counts if sharing else None, reset=reset)


def chunks_of(model: Any) -> list[Any]:
    chunks = list(model) if isinstance(model, list | tuple) else [model]
    if not chunks or not all(isinstance(chunk, torch.nn.Module) for chunk in chunks):
        raise PackingError("give a Megatron GPTModel, or a list of its chunks")
    from megatron.core.utils import unwrap_model

    return list(unwrap_model(chunks))


def sharing_of(chunk: Any) -> Sharing | None:
    sharing: Sharing | None = vars(chunk).get("_sharing")
    return sharing


def tell(what_runs: str, obstacle: Obstacle) -> None:
    if dist.get_rank() == 0:
        warn_once(
            f"{what_runs} as before, with no shared prefixes, because {obstacle.cause}. The "
            f"results are Megatron's own, and there is no gain in speed. {obstacle.advice}."
        )


def _first_of_all_ranks(obstacle: Obstacle | None, group: Any = None) -> Obstacle | None:
    """On Megatron's own group. `Ranks` keeps a twin, and slime destroys groups to offload."""
    found: list[Obstacle | None] = [None] * dist.get_world_size(group)
    dist.all_gather_object(found, obstacle, group)
    return next(filter(None, found), None)


def _audited(chunk: Any) -> Obstacle | None:
    try:
        return audit(chunk)
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return Obstacle(f"a trial on a short row raises {error!r}")


def _forward(model: Any, /, *args: Any, **options: Any) -> Any:
    if (sharing := sharing_of(model)) is None:  # another library has wrapped this since
        return model._unpacked_forward(*args, **options)
    call = by_name(model, args, options)
    wanted = sharing.wanted
    sharing.wanted = None
    _audit_if_due(model, sharing)
    obstacle = sharing.obstacle or call_obstacle(call)
    if obstacle and wanted is not None:
        raise PackingError(
            f"this micro-batch was planned for shared prefixes, but {obstacle.cause}; train "
            "without packing.slime.init"
        )
    if obstacle and not sharing.obstacle:
        tell("some calls run", obstacle)
    row = None if obstacle else _row_of(model, call, wanted)
    given = 0 if call.get("input_ids") is None else call["input_ids"].numel()
    sharing.counts.update(padded=given, real=given, computed=len(row) if row else given)
    _refuse_another_stages_row(model, call, row)
    if wanted is not None:
        return run(model, call, row, row.places[wanted] if row else wanted)
    if row is None:
        return model._unpacked_forward(*args, **options)
    if call.get("labels") is not None or not model.post_process:
        return run(model, call, row, row.places)  # a shared token may have several labels
    return take(run(model, call, row, None), 1, row.places)


def _row_of(model: Any, call: dict[str, Any], wanted: Int64s | None) -> SharedRow | None:
    """Each stage has the same ids, and so comes to the same row with no message."""
    ids = call["input_ids"][0].cpu().numpy()
    edges = np.unique(call["packed_seq_params"].cu_seqlens_q.cpu().numpy()).astype(np.int64)
    row = merge(ids, edges, model.config.tensor_model_parallel_size, wanted)
    return row if len(row) < _MOST_COMPUTED * len(ids) else None


def _audit_if_due(model: Any, sharing: Sharing) -> None:
    """Ranks that share layers must audit together, so only a lone one heeds a new hook at once."""
    sharing.calls += 1
    step, rest = divmod(sharing.calls, _CALLS_PER_STEP)
    is_due = rest == 0 and is_scheduled(step)
    shares_experts = model.config.expert_model_parallel_size > 1
    has_stages = model.config.pipeline_model_parallel_size > 1
    is_alone = model.config.tensor_model_parallel_size == 1 and not shares_experts
    if sharing.obstacle or not (is_due or is_alone):
        return
    hooks = frozenset(foreign_hooks(model.modules()))
    if not is_due and hooks == sharing.hooks:
        return
    sharing.hooks = hooks
    sharing.obstacle = _first_of_all_ranks(_audited(model), model.pg_collection.tp)
    # Other stages cannot be told in time, and other experts' ranks would go on to audit alone.
    if sharing.obstacle and (has_stages or shares_experts):
        raise PackingError(
            f"this model can no longer share prefixes, because {sharing.obstacle.cause}; train "
            "without enable_packing"
        )
    if sharing.obstacle:
        tell("from now on this model runs", sharing.obstacle)


def _refuse_another_stages_row(model: Any, call: dict[str, Any], row: SharedRow | None) -> None:
    params = call.get("packed_seq_params")
    if model.pre_process or params is None or params.qkv_format != "thd" or model._sharing.obstacle:
        return
    parts = model.config.tensor_model_parallel_size if model.config.sequence_parallel else 1
    received = len(model.decoder.input_tensor) * parts
    is_ours = received == len(row) if row else received >= params.cu_seqlens_q[-1]
    if not is_ours:
        raise PackingError(
            "the pipeline's stages have merged this row differently; give every stage the same "
            "input_ids and the same other arguments, labels aside"
        )
