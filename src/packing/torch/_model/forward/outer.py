"""The `forward` of the models around a decoder, which tells it what only they can see.

The decoder gets neither the labels nor, in a multimodal model, the ids and the images. It needs
them to tell which outputs are read and which tokens are the same. So each outer model notes them in
the `PackedCall`, and then runs its own `forward`.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from packing import PackingError
from packing.torch._batch.media import Media, find_media
from packing.torch._batch.names import BOUNDARY_FIELDS, IGNORED, MEDIA_FIELDS
from packing.torch._batch.samples import predicting, read_samples, tokens_of
from packing.torch._data.row import with_mask
from packing.torch._model.attention.deferred import deferring_masks
from packing.torch._model.core.inspection import builds_masks, pools
from packing.torch._model.core.patching import close
from packing.torch._model.core.state import PackedCall, by_name, is_generating, open_call
from packing.torch._model.core.types import Arguments, Model
from packing.torch._model.forward.towers import encoding_once
from packing.torch._model.heads.logits import loss_on_distinct_logits


def outer_forward(model: Model, /, *args: Any, **kwargs: Any) -> Any:
    packing = vars(model).get("_packing")
    given = by_name(model, args, kwargs)
    if packing is None or not packing.is_on or is_generating(given) or tokens_of(given) is None:
        return model._unpacked_forward(*args, **kwargs)
    return _run(model, given, torch.compiler.is_compiling())


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator, no-untyped-call]
def _run(model: Model, given: Arguments, is_compiled: bool) -> Any:
    if model._packing.caller.is_other_thread:
        return model._unpacked_forward(**given)
    given, stack = _begin(model, given, is_compiled)
    try:
        return model._unpacked_forward(**given)
    finally:
        close(stack)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _begin(
    model: Model, given: Arguments, is_compiled: bool
) -> tuple[Arguments, contextlib.ExitStack]:
    with contextlib.ExitStack() as stack:
        is_outermost = model._packing.call is None
        call = stack.enter_context(open_call(model._packing))
        given = _prepare(model, given, call, is_outermost)
        has_loss = given.get("labels") is not None and model.get_output_embeddings() is not None
        if has_loss and not is_compiled:  # a compiler fuses the loss by itself
            stack.enter_context(loss_on_distinct_logits(model, call))
        if call.media:
            stack.enter_context(encoding_once(model, call.media))
        return given, stack.pop_all()


def _prepare(model: Model, given: Arguments, call: PackedCall, is_outermost: bool) -> Arguments:
    """Notes in `call` what the decoder must know, and gives the model's arguments."""
    given = {**given, **call.withheld}
    call.withheld = {}
    if (head := model.get_output_embeddings()) is not None:
        # A head that is compiled on its own may have to stay one graph.
        call.has_head = not hasattr(head, "_orig_mod")
    if is_outermost:
        call.hides_padding = _hides_padding(model, given)
    if pools(model):
        given = _one_row_per_sample(model, given)
    if head is not None and _routes(model, given):
        given = _without_padding_for_routers(given)
    if given.get("inputs_embeds") is None:
        call.media = call.media if call.given else _media_of(given)
        call.given = given
    # An inner model with no head may be passed labels that it does not use.
    uses_labels = head is not None or is_outermost or call.pools
    if uses_labels and (read := _read_outputs(model, given)) is not None:
        call.read = read
    if _caches_by_default(model, given):
        given = {**given, "use_cache": False}
        call.caches = True
    call.logits_to_keep = given.get("logits_to_keep", call.logits_to_keep)
    if not given.get("use_cache"):  # a vision tower would take these for its own
        boundaries = {name: given.pop(name) for name in BOUNDARY_FIELDS if name in given}
        call.boundaries = call.boundaries | boundaries
    if builds_masks(model):
        given = _with_samples_marked(given, call)
        call.deferral.enter_context(deferring_masks(model.config.get_text_config()))
    if call.pools and pools(model):  # its head sees one column, and the model beneath all of them
        call.withheld = {"input_ids": given["input_ids"]}
        given = {**given, "input_ids": given["input_ids"][call.read][:, None]}
    return given


def _hides_padding(model: Model, given: Arguments) -> bool:
    """Whether the model returns scores or log-probabilities only, and no value for each column."""
    if given.get("output_hidden_states", model.config.output_hidden_states):
        return False
    return pools(model) or any(map(given.get, model._packing.caller.reducing_flags))


def _media_of(given: Arguments) -> list[Media] | None:
    if all(given.get(name) is None for name in MEDIA_FIELDS):
        return []
    mask = given.get("attention_mask")
    ids = given["input_ids"]
    if not torch.is_tensor(mask) or mask.shape != ids.shape:
        mask = torch.ones(ids.shape, device="cpu")
    try:
        return find_media(given, (mask != 0).cpu().numpy())
    except PackingError:
        return None


def _with_samples_marked(given: Arguments, call: PackedCall) -> Arguments:
    """Gives a collated row a mask. With none, transformers looks for image blocks by position."""
    if given.get("attention_mask") is not None or given.get("use_cache"):
        return given
    samples = read_samples({**call.boundaries, **given}, is_causal=True)
    if len(samples.lengths) == samples.shape[0]:
        return given
    edges = torch.from_numpy(samples.offsets)
    call.boundaries = {"seq_lengths": edges.diff(), **call.boundaries, "cu_seq_lens_q": edges}
    return {**given, "attention_mask": tokens_of(given).new_ones(samples.shape, dtype=torch.long)}


def _caches_by_default(model: Model, given: Arguments) -> bool:
    """Whether a multimodal model would ask its decoder for a cache, as if the caller had."""
    config = model.config
    return (
        given.get("use_cache") is None
        and getattr(config, "use_cache", False)
        and config.get_text_config() is not config
        and "use_cache" in model._argument_names
    )


def _routes(model: Model, given: Arguments) -> bool:
    by_default = getattr(model.config.get_text_config(), "output_router_logits", False)
    return bool(given.get("output_router_logits", by_default))


def _without_padding_for_routers(given: Arguments) -> Arguments:
    """A router's loss counts every token of a collated row, unless it has a mask."""
    if given.get("attention_mask") is not None or not {"seq_idx", "seq_lengths"} <= given.keys():
        return given
    if not (count := int(given["seq_lengths"].sum())):  # a dummy row, whose loss must be zero
        return given if given.get("labels") is None else {**given, "output_router_logits": False}
    return with_mask(given) if count < given["seq_idx"].numel() else given


def _read_outputs(model: Model, given: Arguments) -> Tensor | None:
    """`[B, T]`: where the model's own loss or pooling reads the decoder. None without a mask."""
    mask = given.get("attention_mask")
    tokens = tokens_of(given)
    if not torch.is_tensor(mask) or mask.shape != tokens.shape[:2]:
        return None
    columns = torch.arange(mask.shape[1], device=tokens.device).expand(mask.shape)
    if given.get("start_positions") is not None:  # an answer's softmax spans the whole row
        return columns >= 0
    if pools(model) and not model._packing.is_causal:
        return columns == 0
    if pools(model):
        pad = model.config.get_text_config().pad_token_id
        is_kept = 1 if pad is None or tokens.is_floating_point() else tokens != pad
        return columns == (columns * is_kept).amax(dim=1, keepdim=True)
    read = predicting(given)
    labels = given.get("labels")
    shifts = model._packing.is_causal and model.get_output_embeddings() is not None
    if not shifts and given.get("shift_labels") is None and torch.is_tensor(labels):
        read = labels != IGNORED
    return read if read is not None and read.shape == mask.shape else None


def _one_row_per_sample(model: Model, given: Arguments) -> Arguments:
    """A collated row as a padded batch, for a head that gives each row one score."""
    if given.get("attention_mask") is not None:
        return given
    samples = read_samples(given, model._packing.is_causal)
    starts = samples.indices[samples.offsets[:-1]].tolist()
    lengths = given.get("seq_lengths", samples.lengths)[: given.get("num_samples")].tolist()
    if lengths == [samples.shape[1]] * samples.shape[0]:
        return given
    pad = model.config.get_text_config().pad_token_id
    if pad is None or given.get("input_ids") is None or not all(lengths):
        raise PackingError(
            f"{type(model).__name__} scores whole rows. To score the samples of a collated one, it "
            "needs their input_ids, none of them empty, and config.pad_token_id"
        )

    def padded(values: Tensor, fill: int = 0) -> Tensor:
        flat = values.flatten(0, 1)
        parts = [
            flat[start : start + length] for start, length in zip(starts, lengths, strict=False)
        ]
        return pad_sequence(parts, batch_first=True, padding_value=fill)

    ids = given["input_ids"]
    labels = given.get("labels")
    rest = {
        name: value
        for name, value in given.items()
        if name not in (*BOUNDARY_FIELDS, "position_ids")
    }
    if given.get("token_type_ids") is not None:
        rest["token_type_ids"] = padded(given["token_type_ids"])
    if labels is not None:  # those of a whole row are the collator's default, which are tokens
        rest["labels"] = None if labels.shape == ids.shape else labels[: len(lengths)]
    return {**rest, "input_ids": padded(ids, pad), "attention_mask": padded(torch.ones_like(ids))}
