"""Runs a model so that its head gives log-probabilities, a piece of the tokens at a time.

The head's own `forward` makes each piece's logits. What the model does to them afterwards, its
tail, is learnt from a probe: the head hands the model known values in place of logits.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.checkpoint import checkpoint

from packing import PackingError
from packing._core.types import Int64s
from packing.torch._model.core.inspection import outermost
from packing.torch._model.core.packed_row import PackedRow, select
from packing.torch._model.core.patching import overriding
from packing.torch._model.core.sharding import is_fsdp, runs_in_pieces
from packing.torch._model.core.state import find_packing, open_call
from packing.torch._model.core.types import Arguments, Model

_SMALL = 2.0**-10  # a probe's value that shows the tail's scale
_LARGE = 2.0**20  # and one that shows its cap


class Tail(NamedTuple):
    """Logits are the head's outputs times `scale`, and then softly capped."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor, temperature: float = 1.0) -> Tensor:
        if self.cap is not None:
            return (logits * (self.scale / self.cap)).tanh() * (self.cap / temperature)
        return logits if self.scale == temperature else logits * (self.scale / temperature)

    def turns(self, probe: Tensor, found: Tensor) -> bool:
        """Whether this tail turns `probe` into `found`, as the model did."""
        if found.shape != probe.shape or found.requires_grad:
            return False
        return torch.allclose(self(probe).to(found.device), found.float(), rtol=1e-5, atol=0)


# By model, if not the plain one. None stands for a tail that only the model itself can run.
_TAILS: weakref.WeakKeyDictionary[Module, Tail | None] = weakref.WeakKeyDictionary()


@dataclass(kw_only=True, eq=False)
class Scoring:
    """One call. `targets[i]` is predicted from index `sources[i]` of the flattened batch."""

    model: Model
    shape: tuple[int, ...]
    sources: Int64s
    targets: Tensor
    temperature: float = 1.0
    entropy: bool = False
    by_target: bool = False  # the head is another library's, and wants one state for each target
    tail: Tail | None = None
    rows: Int64s | None = None  # by target: its row of the head's input, once that is chosen
    probe: Tensor | None = None
    scores: Tensor | None = None  # `[1 or 2, targets]`: log-probabilities, and entropies
    router_logits: tuple[Tensor, ...] | None = None
    tokens: Tensor | None = None  # by index in the flattened batch: its token in the packed row
    is_stale: bool = False  # the probe showed another tail
    thread: int = field(default_factory=threading.get_ident)  # other threads' calls run as they are

    @contextlib.contextmanager
    def announced(self) -> Iterator[None]:
        """Makes a packed decoder hand the head only the states that `choose` gives."""
        packing = vars(self.model).get("_packing")
        with contextlib.ExitStack() as stack:
            if packing is not None and packing.is_on:
                stack.enter_context(open_call(packing)).scoring = self
            yield

    def choose(self, hidden: Tensor, row: PackedRow | None = None) -> Tensor:
        """`[1, distinct, hidden]`: the batch's or packed row's states that predict a target."""
        rows, width = hidden.shape[:2] if row is None else row.samples.shape
        if rows != self.shape[0] or width < self.shape[1]:
            raise PackingError(f"{type(self.model).__name__} gives its head no state per token")
        # A soft prompt stands before each row.
        places = self.sources + (self.sources // self.shape[1] + 1) * (width - self.shape[1])
        places = places if row is None else row.host_inverse[places]
        distinct, self.rows = np.unique(places, return_inverse=True)
        self.tokens = None if row is None else row.inverse
        chosen = torch.from_numpy(places if self.by_target else distinct)
        return select(hidden.flatten(0, 1), chosen)[None]

    def score(
        self, head: Callable[[Tensor], Tensor], values: Tensor, tail: Tail, size: int
    ) -> Tensor:
        """The scores from `head(values)`, `size` rows at a time. No piece's logits are saved."""
        assert self.rows is not None
        temperature = self.temperature
        entropy = self.entropy
        probes = list[Tensor]()

        # Autograd keeps this function. If it held `self`, the graph could never be collected.
        def piece(part: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
            logits = head(part[None])[0]
            if not probes:
                probes.append(_probe(logits))
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
            logprobs = tail(logits, temperature).log_softmax(dim=-1)
            found = [logprobs[rows.to(logits.device), targets.to(logits.device)]]
            if entropy:
                entropies = -(logprobs.exp() * logprobs.clamp(min=-1e30)).sum(dim=-1)
                found.append(entropies[rows.to(logits.device)])
            return torch.stack(found).float()

        order = np.argsort(self.rows, kind="stable")
        counts = np.bincount(self.rows // size).tolist()
        rows = torch.from_numpy(self.rows[order] % size).to(values.device, non_blocking=True)
        targets = self.targets[torch.from_numpy(order)]
        pieces = zip(values.split(size), rows.split(counts), targets.split(counts), strict=True)  # type: ignore[no-untyped-call]
        found = []
        for arguments in pieces:
            if torch.is_grad_enabled():
                found.append(checkpoint(piece, *arguments, use_reentrant=False))
            else:
                found.append(piece(*arguments))
        self.probe = probes[0] if self.probe is None else self.probe
        return torch.cat(found, dim=1)[:, torch.from_numpy(order.argsort())]


def _probe(logits: Tensor) -> Tensor:
    values = torch.linspace(-9, 9, logits.shape[-1], device=logits.device).sinh()
    values[:2] = values.new_tensor([_SMALL, _LARGE])
    return values[None, None]


def score(
    model: Module, inputs: Arguments, sources: Int64s, targets: Tensor, **options: Any
) -> tuple[Scoring, Tensor]:
    """Calls `model`, through its wrappers, for the scores. The first time, it may run twice."""
    packing = find_packing(model)
    shape = inputs["input_ids"].shape
    counts = packing.counts.copy() if packing else None
    while True:
        scoring = Scoring(
            model=outermost(model), shape=shape, sources=sources, targets=targets, **options
        )
        scores = _run(scoring, lambda: model(**inputs, return_dict=True))
        if not scoring.is_stale:
            return scoring, scores
        del scores
        if packing and counts is not None:
            packing.counts = counts.copy()


def _run(scoring: Scoring, call: Callable[[], Any]) -> Tensor:
    head = scoring.model.get_output_embeddings()
    assert head is not None
    core = getattr(head, "_fsdp_wrapped_module", head)
    scoring.tail = _TAILS.get(scoring.model, Tail()) if runs_in_pieces(core) else None
    model_forward = functools.partial(_model_forward, scoring, scoring.model.forward)
    head_forward = functools.partial(_head_forward, scoring, head, core.forward)
    with scoring.announced(), contextlib.ExitStack() as stack:
        stack.enter_context(overriding(scoring.model, forward=model_forward))
        stack.enter_context(overriding(core, forward=head_forward))
        if is_fsdp(head):
            stack.enter_context(
                head.register_forward_hook(functools.partial(_swap_for_probe, scoring))
            )
        scores: Tensor = call().logits
    return scores


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator, no-untyped-call]
def _model_forward(
    scoring: Scoring, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Puts the scores in the model's output, where DDP and FSDP look for what has a gradient."""
    return _with_scores(scoring, forward(*args, **kwargs))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _with_scores(scoring: Scoring, output: Any) -> Any:
    if scoring.thread != threading.get_ident():
        return output
    logits = output.logits
    tail = scoring.tail
    probe = scoring.probe
    if scoring.rows is None or (tail is not None and probe is None):  # it never called its head
        logits = scoring.choose(logits) if scoring.rows is None else logits
        tail = None
    if tail is None or probe is None:
        scoring.scores = scoring.score(lambda part: part, logits[0], Tail(), 256)
    elif not tail.turns(probe, logits):
        scale, top = (logits.detach().flatten()[:2] / logits.new_tensor([_SMALL, 1])).tolist()
        tail = Tail(scale, top if 0 < top < scale * _LARGE / 2 else None)
        _TAILS[scoring.model] = tail if tail.turns(probe, logits) else None
        scoring.is_stale = True
    output.logits = scoring.scores
    return output


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _head_forward(
    scoring: Scoring, head: Module, forward: Callable[..., Any], hidden: Tensor, /
) -> Any:
    if scoring.thread != threading.get_ident():
        return forward(hidden)
    hidden = scoring.choose(hidden) if scoring.rows is None else hidden
    if hasattr(head, "_hf_tp_plan") or any(
        hasattr(weight, "placements") for weight in head.parameters()
    ):
        scoring.tail = None  # each rank has a part of the vocabulary
    if scoring.tail is None:
        return forward(hidden)
    # Each piece adds to the weights' gradient, so its logits may as well be about as large.
    size = max(hidden.shape[-1] // 2, 128)
    scoring.scores = scoring.score(forward, hidden[0], scoring.tail, size)
    assert scoring.probe is not None
    return scoring.scores if is_fsdp(head) else scoring.probe.clone()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _swap_for_probe(scoring: Scoring, _: object, __: object, scores: Tensor) -> Tensor | None:
    """FSDP gathers a head's weights again when the gradient reaches the head's own output."""
    if scoring.thread != threading.get_ident() or scoring.probe is None:
        return None
    scoring.scores = scores
    return scoring.probe.clone()
