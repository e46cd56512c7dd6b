"""Runs real Triton kernels on a CPU, in Triton's interpreter."""

import functools
import importlib.util
import os

import numpy as np
import pytest


def require(package):
    """Skips the calling module unless the package's kernels can run. Call it before importing."""
    if not all(map(importlib.util.find_spec, ("triton", package))):
        pytest.skip(f"{package} is not installed; run make test-kernels", allow_module_level=True)
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("TRITON_INTERPRET=1 is not set; run make test-kernels", allow_module_level=True)
    _prepare()


class _Counter(int):
    """A loop's counter, which is a tensor in a compiled kernel."""

    def to(self, dtype):
        import triton.language as tl

        return tl.full((), int(self), dtype)


@functools.cache
def _prepare():
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import autotuner, interpreter

    libdevice.rsqrt = lambda values: tl.rsqrt(values)  # a stub that only the compiler fills
    tune, convert = autotuner.Autotuner.__init__, interpreter._implicit_cvt

    def first_config(self, function, names, configs, *args, **kwargs):
        tune(self, function, names, configs[:1], *args, **kwargs)

    def with_floats(value):
        if not isinstance(value, float):
            return convert(value)
        handle = interpreter.TensorHandle(np.array([value], np.float32), tl.float32)
        return tl.tensor(handle, tl.float32)

    rewrite = interpreter.FunctionRewriter.rewrite_ast

    def with_counters(self):
        self.fn.__globals__["range"] = lambda *ends: [*map(_Counter, range(*ends))]
        return rewrite(self)

    autotuner.Autotuner.__init__, interpreter._implicit_cvt = first_config, with_floats
    interpreter.FunctionRewriter.rewrite_ast = with_counters
