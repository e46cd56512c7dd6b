"""verl's fused head with its real Triton kernels, which Triton's interpreter runs on two ranks."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist

from tests.stacks.interpreter import require

require("verl")
from tests.verl.two_ranks import compare, groups, pair, policy_loss, tiny_model  # noqa: E402

# isort: split
from verl.utils.kernel import kernels  # noqa: E402


def as_on_a_gpu(function):
    """The kernels' callers assert that their tensors are on one."""

    def called(*args, **kwargs):
        with mock.patch.object(torch.Tensor, "is_cuda", True):
            return function(*args, **kwargs)

    return called


if __name__ == "__main__":
    dist.init_process_group("gloo")
    kernels.efficient_entropy_forward = as_on_a_gpu(kernels.efficient_entropy_forward)
    kernels.efficient_entropy_backward = as_on_a_gpu(kernels.efficient_entropy_backward)
    torch.cuda.nvtx.range = contextlib.nullcontext
    fused = {"use_fused_kernels": True, "fused_kernel_options": {"impl_backend": "triton"}}
    sizes = {"vocab_size": 128, "hidden_size": 128}  # the kernels want multiples of that
    workers = pair(tiny_model(initializer_range=0.05, **sizes), fused)
    loss = policy_loss(entropy_coeff=0.1)
    metrics = compare(workers, loss, tolerance=1e-4, calculate_entropy=True, temperature=0.7)
    assert metrics["packing/saved_share"] > 0.5
    # No row has a gradient, so the last slot has no rows.
    compare(workers, samples=[{**each, "advantage": 0} for each in groups()], tolerance=1e-4)
    print("passed", flush=True)
    dist.destroy_process_group()
