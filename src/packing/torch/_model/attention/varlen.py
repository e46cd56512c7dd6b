"""The CUDA kernels: all runs in one call of torch's FlashAttention, or of its efficient attention.

Each pass gathers the runs' keys anew, so that only the distinct ones are saved. Tensors are
`[tokens, heads, size]`, and log-sum-exps `[tokens, heads]`.
"""

import functools
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from packing.torch._model.attention.pattern import Pattern, Runs, Settings

Result = tuple[Tensor, Tensor, list[Any]]  # the output, its log-sum-exp and dropout's random state


class Varlen(ABC):
    """Makes a kernel's calls for a row. A second call's part is merged by its log-sum-exp."""

    @abstractmethod
    def attend(self, tensors: list[Tensor], runs: Runs, settings: Settings) -> Result: ...

    @abstractmethod
    def gradients(
        self, tensors: list[Tensor], state: list[Any], runs: Runs, settings: Settings
    ) -> list[Tensor]: ...

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, settings: Settings
    ) -> Result:
        runs, prefixes = pattern.calls(query.device)
        output, lse, state = self.attend(_gather(runs, [query], [key, value]), runs, settings)
        if prefixes is not None and (rows := prefixes.query_indices) is not None:
            tensors = _gather(prefixes, [query], [key, value])
            part, part_lse, more = self.attend(tensors, prefixes, _unmasked(settings))
            own = output.index_select(0, rows)
            own_lse = lse.index_select(0, rows)
            share = (part_lse - own_lse).sigmoid()[..., None]
            output.index_copy_(0, rows, (own * (1 - share)).addcmul_(part, share).to(own.dtype))
            lse.index_copy_(0, rows, torch.logaddexp(own_lse, part_lse))
            state += more
        return output, lse, state

    def backward(
        self,
        gradient: Tensor,
        saved: list[Tensor],
        state: list[Any],
        pattern: Pattern,
        settings: Settings,
    ) -> list[Tensor]:
        """Given the merged output and log-sum-exp, each call's gradients are its share."""
        query, key, value, output, lse = saved
        runs, prefixes = pattern.calls(query.device)
        by_query = [gradient, query, output, lse]
        state_of_runs = state[:2]  # each call's state is a seed and an offset
        state_of_prefixes = state[2:]
        tensors = _gather(runs, by_query, [key, value])
        for_query, for_key, for_value = self.gradients(tensors, state_of_runs, runs, settings)
        if runs.key_indices is not None:  # a shared key has a gradient from each run that saw it
            zeros = functools.partial(key.new_zeros, key.shape, dtype=lse.dtype)
            for_key = zeros().index_add_(0, runs.key_indices, for_key.float())
            for_value = zeros().index_add_(0, runs.key_indices, for_value.float())
        if prefixes is not None:
            tensors = _gather(prefixes, by_query, [key, value])
            parts = self.gradients(tensors, state_of_prefixes, prefixes, _unmasked(settings))
            totals = for_query, for_key, for_value
            places: Any = prefixes.query_indices, prefixes.key_indices, prefixes.key_indices
            for total, indices, part in zip(totals, places, parts, strict=True):
                total.index_add_(0, indices, part.to(total.dtype))
        return [for_query, for_key.to(key.dtype), for_value.to(key.dtype)]


def _gather(runs: Runs, by_query: list[Tensor], by_key: list[Tensor]) -> list[Tensor]:
    return [
        tensor.contiguous() if indices is None else tensor.index_select(0, indices)
        for tensors, indices in ((by_query, runs.query_indices), (by_key, runs.key_indices))
        for tensor in tensors
    ]


def _unmasked(settings: Settings) -> Settings:
    return settings._replace(back=-1, ahead=-1)


class Flash(Varlen):
    """Half precision only. It takes grouped heads as they come."""

    def attend(self, tensors: list[Tensor], runs: Runs, settings: Settings) -> Result:
        layout, options = self._arguments(runs, settings)
        output, lse, *state, _ = torch.ops.aten._flash_attention_forward.default(
            *tensors, *layout, False, **options
        )
        return output, lse.mT.contiguous(), state

    def gradients(
        self, tensors: list[Tensor], state: list[Any], runs: Runs, settings: Settings
    ) -> list[Tensor]:
        gradient, query, output, lse, key, value = tensors
        layout, options = self._arguments(runs, settings)
        state = state or [query.new_empty(n, dtype=torch.uint64) for n in (2, 0)]
        found = torch.ops.aten._flash_attention_backward.default(
            gradient, query, key, value, output, lse.T.contiguous(), *layout, *state, **options
        )
        return list(found)

    def _arguments(self, runs: Runs, settings: Settings) -> tuple[list[Any], dict[str, Any]]:
        back, ahead, scale, dropout = settings
        options = {"scale": scale, "window_size_left": back, "window_size_right": ahead}
        return [*runs.layout, dropout, (back, ahead) == (-1, 0)], options


class Efficient(Varlen):
    """Float32 too. It wants a key head for each query head, and pads its log-sum-exps by run."""

    def attend(self, tensors: list[Tensor], runs: Runs, settings: Settings) -> Result:
        # Its backward pass would misplace a window after a prefix, and draw other dropout.
        if settings.back >= 0 or settings.dropout:
            raise NotImplementedError("no window and no dropout")
        query, key, value = tensors
        output, lse, *state, _, _ = torch.ops.aten._efficient_attention_forward.default(
            *self._batch(query, key, value),
            None,
            *runs.layout,
            0.0,
            self._mask_type(settings),
            True,
            scale=settings.scale,
        )
        return output[0], lse[runs.places[0], :, runs.places[1]], state

    def gradients(
        self, tensors: list[Tensor], state: list[Any], runs: Runs, settings: Settings
    ) -> list[Tensor]:
        gradient, query, output, lse, key, value = tensors
        offsets, _, longest, _ = runs.layout
        by_run = lse.new_full((len(offsets) - 1, lse.shape[1], longest + -longest % 32), torch.inf)
        by_run[runs.places[0], :, runs.places[1]] = lse
        for_query, *by_head, _ = torch.ops.aten._efficient_attention_backward.default(
            gradient[None],
            *self._batch(query, key, value),
            None,
            output[None],
            *runs.layout,
            by_run,
            0.0,
            *(state or [torch.empty((), dtype=torch.long, device="cpu")] * 2),
            self._mask_type(settings),
            False,
            scale=settings.scale,
        )
        return [
            for_query[0],
            *(part[0].unflatten(1, (key.shape[1], -1)).sum(2) for part in by_head),
        ]

    def _batch(self, query: Tensor, *others: Tensor) -> list[Tensor]:
        if (groups := query.shape[1] // others[0].shape[1]) > 1:
            others = tuple(tensor.repeat_interleave(groups, 1) for tensor in others)
        return [tensor[None] for tensor in (query, *others)]

    def _mask_type(self, settings: Settings) -> int:
        return 2 if settings.ahead == 0 else 0  # 2 is causal, with the queries last
