"""Runs Python in a network namespace that has only loopback.

torchrun's store listens on every interface, and Ray looks for other hosts. In here neither can
reach, or be reached from, anything else.
"""

import contextlib
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
GET_FLAGS, SET_FLAGS, UP = 0x8913, 0x8914, 1


def run_closed(*arguments, timeout=900, with_errors=False, **variables):
    """The output of `python *arguments`. Without a namespace it skips, or fails in CI."""
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    if sys.platform != "linux":
        give_up("a network namespace needs Linux")
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    try:
        subprocess.run([*unshare, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        give_up(f"cannot make a network namespace: {error}")
    done = subprocess.run(
        [*unshare, sys.executable, __file__, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", **variables},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr * with_errors


def on_two_ranks(*command):
    return on_ranks(2, *command)


def on_ranks(count, *command):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", count]
    address = ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1"]
    return run_closed(*launcher, *address, *command, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")


def on_local_ray(module, *arguments, **options):
    """Runs a module that calls `local_ray`. By default Ray would contact other hosts."""
    with tempfile.TemporaryDirectory() as home:
        # This file makes Ray skip its look-up of cloud metadata.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        closed = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        return run_closed("-m", module, *arguments, HOME=home, **closed, **options)


@contextlib.contextmanager
def local_ray():
    assert [name for _, name in socket.if_nameindex() if _is_up(name)] == ["lo"], "use on_local_ray"
    import ray

    ray.init(address="local", num_cpus=2, num_gpus=0, include_dashboard=False)
    try:
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield ray
    finally:
        ray.shutdown()


def _interface_flags(request, name, flags=0):
    import fcntl

    with socket.socket() as handle:
        answer = fcntl.ioctl(handle, request, struct.pack("16sH22x", name.encode(), flags))
    return struct.unpack("16sH22x", answer)[1]


def _is_up(name):
    return _interface_flags(GET_FLAGS, name) & UP


if __name__ == "__main__":
    _interface_flags(SET_FLAGS, "lo", UP)
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
