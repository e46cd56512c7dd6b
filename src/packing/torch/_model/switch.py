"""Turns a model's attention to ours for the length of one call, and leaves no trace."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from packing import PackingError
from packing.torch._model.attention import Sight, attend
from packing.torch._model.row import Row

_NAME = "packing"
_ROW: contextvars.ContextVar[Row] = contextvars.ContextVar("row")
_RUNNING: dict[int, Row] = {}  # by the id of a config
_ONE_THREAD = "another thread is running this model packed; use one, and DDP for several GPUs"


@contextlib.contextmanager
def implementation(config: Any, name: str) -> Iterator[None]:
    # The public setter would reach the vision tower's config too.
    before, config._attn_implementation_internal = config._attn_implementation, name
    try:
        yield
    finally:
        if before != name:  # or else whoever set it, perhaps in another thread, puts it back
            config._attn_implementation_internal = before


@contextlib.contextmanager
def attending_to(row: Row, config: Any) -> Iterator[None]:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, attend)
    AttentionMaskInterface.register(_NAME, _sight)
    # The first call to end would turn the other's attention back, and its samples would mix.
    if _RUNNING.setdefault(id(config), row) is not row:
        raise PackingError(_ONE_THREAD)
    token = _ROW.set(row)
    try:
        with implementation(config, _NAME):
            yield
    finally:
        del _RUNNING[id(config)]
        _ROW.reset(token)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _sight(mask_function: Callable[..., Any], local_size: int | None = None, **_: Any) -> Sight:
    """transformers' mask interface. We can follow a rule of distances, and no other."""
    if (row := _ROW.get(None)) is None:
        raise PackingError(_ONE_THREAD)
    if not _holds_tensors(mask_function):
        edge = local_size or 2**20
        places = torch.tensor(
            [0, 1, 2, *(n * edge + step for n in (1, 2) for step in (-1, 0, 1, 2))], device="cpu"
        )
        gaps = places[:, None] - places
        seen = mask_function(places[0], places[0], places[:, None], places)
        for is_causal in (True, False):
            reach = None if local_size is None else local_size - is_causal
            near = gaps.abs() <= (4 * edge if reach is None else reach)
            if (seen == (near & (gaps >= 0) if is_causal else near)).all():
                return Sight(row, is_causal, reach)
    raise PackingError("its attention has chunks or blocks, which we do not reproduce")


def _holds_tensors(value: Any) -> bool:
    if inspect.isfunction(value):
        value = [cell.cell_contents for cell in value.__closure__ or ()]
    if isinstance(value, list | tuple):
        return any(map(_holds_tensors, value))
    return isinstance(value, torch.Tensor)


class Wrapped:
    """Stands in for one module's `forward`. Unlike a closure, it is copied with the module."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.before = vars(module).get("forward")  # another library's wrapper
        module.forward = self

    @property
    def __wrapped__(self) -> Any:
        return self.before or type(self.module).forward.__get__(self.module)

    def remove(self) -> None:
        if vars(self.module).get("forward") is self:
            del self.module.forward
            if self.before is not None:
                self.module.forward = self.before


class WrappedAttention(Wrapped):
    """Gradient checkpointing runs a layer again after the decoder's call has ended."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(value, Sight) for value in (*args, *kwargs.values())):
            return self.__wrapped__(*args, **kwargs)
        with implementation(self.module.config, _NAME):
            return self.__wrapped__(*args, **kwargs)
