"""Lets a packed model tell that a batch was planned under a cap, and refuse to pass it.

A plan may count a shared prefix once. If the model then cannot share it, the batch would take many
times the memory that was planned. The planner and the model never meet, so the planner notes each
batch's ids here, and the model looks them up before it computes more than expected.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from packing import PackingError

_CAPS = WeakIdKeyDictionary()  # from a batch's ids or lengths, to its cap
_SHARING = WeakIdKeyDictionary()  # the ids of batches that fit only if prefixes are shared
ON_SHARING: list[Callable[[], None]] = []  # called when a batch is planned with shared prefixes
_RECENT: deque[torch.Tensor] = deque(maxlen=64)  # keeps keys alive for a loader that reads ahead


def note_cap(signature: torch.Tensor, cap: int) -> None:
    """Notes the cap of a batch with these ids or sample lengths, while `signature` lives."""
    _CAPS[signature] = cap


def note_sharing(ids: torch.Tensor, cap: int) -> None:
    """Notes that a batch with these ids passes its cap, unless the model shares its prefixes."""
    for listener in ON_SHARING:
        listener()
    if ids.numel() > cap:
        _SHARING[ids] = True


def needs_sharing(ids: object) -> bool:
    return any(_equal(planned, ids) for planned in list(_SHARING.keys()))  # type: ignore[no-untyped-call]


def note_lengths(lengths: Any, cap: int) -> None:
    """`note_cap` for a batch that a loader has yet to make, and may be reading ahead."""
    _RECENT.append(torch.as_tensor(lengths))
    note_cap(_RECENT[-1], cap)


def has_caps() -> bool:
    return bool(len(_CAPS))


def check_cap(signatures: Iterable[object], computed: int, cause: str) -> None:
    """Raises if a batch that equals one of `signatures` was planned to compute fewer tokens."""
    for planned, cap in list(_CAPS.items()):  # type: ignore[no-untyped-call]
        if computed > cap and any(_equal(planned, signature) for signature in signatures):
            raise PackingError(
                f"this batch was planned under a cap of {cap:,} tokens, but the model would "
                f"compute {computed:,}, because {cause}"
            )


def _equal(planned: torch.Tensor, given: object) -> bool:
    if not isinstance(given, torch.Tensor) or given.shape != planned.shape:
        return False
    return bool((given == planned.to(given.device)).all())
