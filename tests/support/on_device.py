"""Runs tests on two simulated GPUs: `pytest -p tests.support.on_device`.

PACKING_DEVICES=1 gives one, as a trainer in one process needs.
"""

import os

from tests.support import second_device

second_device.install(count=int(os.environ.get("PACKING_DEVICES", 2)))
