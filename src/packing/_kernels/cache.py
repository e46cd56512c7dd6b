"""The disk cache and the flags that rest on numba's private parts. Any fault here is survived."""

import contextlib
import functools
import hashlib
import pickle
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, compiler, serialize

from packing._kernels.jit import SOURCES, Kernel

_ARGUMENT_TYPES = ("loads.py", "types.py")


def compile_cached(kernel: Kernel, signature: tuple[Any, ...], options: dict[str, Any]) -> Any:
    flags = {"no_cfunc_wrapper": True, "_nrt": kernel.allocates, "pipeline_class": _Pipeline}
    dispatcher = numba.njit(**options, **flags)(kernel.function)
    # After an upgrade under a running process, the files no longer say what is compiled.
    path = Path(kernel.function.__code__.co_filename)
    if path in SOURCES and all(_sources().get(each) == text for each, text in SOURCES.items()):
        with contextlib.suppress(Exception):  # numba raises when no folder is writable
            dispatcher._cache = _ForgivingCache(kernel.function)
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


class _Pipeline(compiler.Compiler):  # type: ignore[misc]
    """Skips a round of LLVM's passes that two later rounds repeat."""

    def define_pipelines(self) -> Any:
        codegen = self.state.targetctx.codegen()
        layout = codegen._data_layout
        library = self.state.library = codegen.create_library(self.state.func_id.func_qualname)
        library.enable_object_caching()
        library._optimize_functions = lambda module: setattr(module, "data_layout", layout)
        return super().define_pipelines()


@functools.cache
def _sources() -> dict[Path, bytes]:
    """All that can end up in a kernel's machine code: this package, and its arguments' types."""
    folder = Path(__file__).parent
    paths = [*folder.glob("*.py"), *(folder.parent / "_core" / name for name in _ARGUMENT_TYPES)]
    return {path: path.read_bytes() for path in sorted(paths)}


@functools.cache
def _build() -> str:
    processor = numba.core.registry.cpu_target.target_context.codegen().magic_tuple()
    setting = repr((processor, numba.__version__, numba.config.BOUNDSCHECK)).encode()
    return hashlib.sha256(b"".join([setting, *_sources().values()])).hexdigest()[:16]


class _CheckedEntries(caching.CompileResultCacheImpl):  # type: ignore[misc]
    """Gives each build files of its own, so none is stale or raced for, and checksums them."""

    def get_filename_base(self, *arguments: str) -> str:
        return f"{super().get_filename_base(*arguments)}-{_build()}"

    def reduce(self, result: Any) -> tuple[bytes, bytes]:
        payload = serialize.dumps(super().reduce(result))
        return hashlib.sha256(payload).digest(), payload

    def rebuild(self, context: Any, entry: tuple[bytes, bytes]) -> Any:
        checksum, payload = entry
        if hashlib.sha256(payload).digest() != checksum:
            return None
        return super().rebuild(context, pickle.loads(payload))


class _ForgivingCache(caching.FunctionCache):  # type: ignore[misc]
    """Treats any fault as a miss: a damaged pickle can raise nearly anything."""

    _impl_class = _CheckedEntries

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        if _build() not in self._impl.filename_base:
            raise RuntimeError("numba no longer lets us name its files, so they could be stale")

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:
            with contextlib.suppress(OSError):
                self.flush()  # or a damaged index would also block the next save
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, result)
