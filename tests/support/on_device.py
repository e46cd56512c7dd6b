"""Runs tests on two simulated GPUs: `pytest -p tests.support.on_device`."""

from tests.support import second_device

second_device.install(count=2)
