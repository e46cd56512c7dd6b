"""Runs Python in a network namespace that has only loopback.

torchrun's store listens on every interface, and Ray looks for other hosts. In here neither can
reach, or be reached from, anything else.
"""

import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run_closed(*arguments, timeout=900, **variables):
    """The output of `python *arguments`. Skips where a namespace cannot be made."""
    if sys.platform != "linux":
        pytest.skip("a network namespace needs Linux")
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    try:
        subprocess.run([*unshare, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"cannot make a network namespace: {error}")
    done = subprocess.run(
        [*unshare, sys.executable, __file__, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def on_two_ranks(*command):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2"]
    address = ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1"]
    return run_closed(*launcher, *address, *command, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")


if __name__ == "__main__":
    import fcntl

    SET_FLAGS, UP = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
