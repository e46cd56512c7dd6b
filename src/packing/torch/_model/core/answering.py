"""Takes over the calls of some modules for the length of a block.

This is how a trainer's loss gets values that were computed ahead of time. It calls its model as
usual, and our function answers in the model's place. Hooks and `forward` stay untouched.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

_HOOK = "_compiled_call_impl"  # if set, a module calls this in place of its hooks and forward


@contextlib.contextmanager
def answering(modules: Iterable[nn.Module], answer: Callable[..., Any]) -> Iterator[None]:
    """Calls of the modules go to `answer(module, *args, **kwargs)`, in which they run as usual."""
    interceptor = _Interceptor(modules, answer)
    interceptor.install()
    try:
        yield
    finally:
        interceptor.remove()


class _Interceptor:
    """A class, since closures that name each other would keep a step's rows alive in a cycle."""

    def __init__(self, modules: Iterable[nn.Module], answer: Callable[..., Any]) -> None:
        self._before = {module: vars(module).get(_HOOK) for module in modules}
        self._answer = answer
        self._thread = threading.get_ident()

    def install(self) -> None:
        for module in self._before:
            vars(module)[_HOOK] = functools.partial(self._intercept, module)

    def remove(self) -> None:
        for module, hook in self._before.items():
            del vars(module)[_HOOK]
            if hook is not None:
                vars(module)[_HOOK] = hook

    def _intercept(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return module._call_impl(*args, **kwargs)  # type: ignore[no-untyped-call]
        self.remove()
        try:
            return self._answer(module, *args, **kwargs)
        finally:
            self.install()
