"""Computes each distinct prompt once when `generate` begins.

RL samples several responses to a prompt, and passes a copy of it for each. The first call of the
decoder, the prefill, then fills an empty cache with equal rows. So we run the distinct rows only,
and copy their states and their cache to the rest, as beam search does.
"""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from packing import PackingError
from packing.torch._batch.hashing import hash_by_token, mixed
from packing.torch._batch.media import find_media
from packing.torch._batch.names import MEDIA_FIELDS
from packing.torch._batch.samples import tokens_of
from packing.torch._model.checks.trial import Trial, distance, isolated, main_output
from packing.torch._model.core.dropout import drops
from packing.torch._model.core.families import BY_IMAGE_TOKEN, IMAGE_TOKENS
from packing.torch._model.core.inspection import adapts_by_row, nested_models, pre_hooks
from packing.torch._model.core.state import CACHES
from packing.torch._model.core.types import Arguments, Model
from packing.torch._model.forward.towers import encoding_once


def may_be_prefill(decoder: Model, given: Arguments) -> bool:
    """A quick test, which every step of decoding makes. `torch.compile` traces it."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return False
    return bool(decoder._packing.share_prefixes and tokens_of(given).shape[1] > 1)


def prefill(decoder: Model, given: Arguments) -> Any:
    """The decoder's outputs, and its cache filled, as if it had run every row."""
    name = next((name for name in CACHES if given.get(name) is not None), None)
    if name is None or not _can_share(decoder, name, given[name]):
        return decoder._unpacked_forward(**given)
    return _on_distinct_rows(decoder, name, given)


def _can_share(decoder: Model, name: str, cache: Any) -> bool:
    packing = decoder._packing
    layers = getattr(cache, "layers", None)
    if layers is None or cache.is_compileable or packing.caller.is_other_thread:
        return False
    held = tree_leaves([vars(layer) for layer in layers])
    if any(torch.is_tensor(value) and value.ndim and value.numel() for value in held):
        return False
    if drops(decoder) or adapts_by_row(pre_hooks(decoder)):
        return False
    kind = repr([type(cache), cache.offloading, *map(type, layers)])
    if kind not in packing.shared_caches:
        packing.shared_caches[kind] = _passes_trial(decoder, name, cache)
    return bool(packing.shared_caches[kind])


def _passes_trial(decoder: Model, name: str, empty: Any) -> bool:
    """Whether the next token's states are the same after our prefill as after the decoder's own."""
    trial = Trial(decoder)
    first = trial.samples[2]
    second = trial.samples[3][:7]
    ids = torch.stack([first, second, first]).to(trial.device)
    last = (ids[:, :1] + torch.arange(3, device=ids.device)[:, None]) % (ids.max() + 1)

    def next_states(fill: Callable[[Arguments], object]) -> Tensor:
        arguments = {name: copy.deepcopy(empty), "use_cache": True}
        fill({"input_ids": ids, **arguments})
        return main_output(decoder._unpacked_forward(input_ids=last, **arguments))

    with isolated(decoder):
        try:
            expected = next_states(lambda given: decoder._unpacked_forward(**given))
            found = next_states(lambda given: _on_distinct_rows(decoder, name, given))
        except Exception:  # its cache has a fixed size, say
            return False
    return distance([found], [expected]) <= trial.tolerance


def _on_distinct_rows(decoder: Model, name: str, given: Arguments) -> Any:
    count = len(tokens_of(given))
    by_row = _by_row(given, count)
    if by_row is None or (equal := _equal_rows(tree_leaves(by_row))) is None:
        return decoder._unpacked_forward(**given)
    firsts, copies = equal
    distinct = tree_map_only(Tensor, lambda tensor: tensor[firsts.to(tensor.device)], by_row)
    if "position_ids" in distinct and distinct["position_ids"].ndim == 3:
        distinct["position_ids"] = distinct["position_ids"].transpose(0, 1)
    if BY_IMAGE_TOKEN in distinct:
        places = distinct[IMAGE_TOKENS]
        distinct[BY_IMAGE_TOKEN] = [layer[places] for layer in distinct[BY_IMAGE_TOKEN]]
    output = decoder._unpacked_forward(**given | distinct)
    given[name].reorder_cache(copies)

    def repeated(value: Any) -> Any:
        if torch.is_tensor(value) and value.ndim > 2 and len(value) == len(firsts):
            return value[copies.to(value.device)]
        return tuple(map(repeated, value)) if isinstance(value, tuple) else value

    if not isinstance(output, Mapping):
        return repeated(output)
    return type(output)(**{key: repeated(value) for key, value in output.items()})


def _by_row(given: Arguments, count: int) -> Arguments | None:
    """The tensors with an entry for each row, rows first. None if we cannot tell for some."""
    found = Arguments()
    for key, value in given.items():
        tensors = [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf)]
        if key in CACHES or key == "cache_position" or not tensors:
            continue
        if key == "position_ids" and value.shape[-2] == 1:  # all rows have the same
            continue
        if key == "position_ids" and value.ndim == 3:
            value = value.transpose(0, 1)
        elif key == BY_IMAGE_TOKEN:
            value = [_spread(layer, given[IMAGE_TOKENS]) for layer in value]
        if not all(
            leaf.ndim > 1 and len(leaf) == count for leaf in tree_leaves(value) if leaf is not None
        ):
            return None
        found[key] = value
    # Routers' logits have no axis for the rows.
    return None if given.get("output_router_logits") else found


def _spread(values: Tensor, places: Tensor) -> Tensor:
    spread = values.new_zeros(*places.shape, values.shape[-1])
    spread[places] = values
    return spread


def _equal_rows(tensors: list[Tensor | None]) -> tuple[Tensor, Tensor] | None:
    """The first of each set of equal rows, and each row's set. None if no two are equal."""
    keys = [tensor for tensor in tensors if tensor is not None]
    hashes = np.zeros(len(keys[0]), np.int64)
    for by_token in hash_by_token(keys):
        by_token = by_token.reshape(len(hashes), -1)
        columns = np.broadcast_to(np.arange(by_token.shape[1]), by_token.shape)
        hashes = mixed(hashes, [mixed(by_token, [columns, columns]).sum(axis=1)])
    _, firsts, copies = np.unique(hashes, return_index=True, return_inverse=True)
    originals = torch.from_numpy(firsts[copies])
    if len(firsts) == len(hashes) or not all(
        key.equal(key[originals.to(key.device)]) for key in keys
    ):
        return None
    return torch.from_numpy(firsts), torch.from_numpy(copies)


def generate(model: Model, /, *args: Any, **kwargs: Any) -> Any:
    """A multimodal model's `generate`, whose towers get each distinct image once."""
    packing = vars(model).get("_packing")
    given = {**kwargs, "input_ids": args[0] if args else kwargs.get("input_ids")}
    has_media = any(given.get(name) is not None for name in MEDIA_FIELDS)
    with contextlib.ExitStack() as stack:
        if packing and packing.is_on and has_media and torch.is_tensor(given["input_ids"]):
            mask = given.get("attention_mask")
            real = torch.ones_like(given["input_ids"]) if mask is None else mask
            with contextlib.suppress(PackingError):  # nothing tells which rows have which
                media = find_media(given, (real != 0).cpu().numpy())
                stack.enter_context(encoding_once(nested_models(model)[-2], media))
        return type(model).generate(model, *args, **kwargs)  # type: ignore[attr-defined]
