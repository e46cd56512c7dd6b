"""Counts on the simulated GPU, which `pytest -p tests.support.on_device` installs."""

import pytest

from tests.gpu import step_counts
from tests.support import second_device

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(second_device.state.mode is None, reason="needs the simulated GPU"),
]


def test_a_loss_from_labels_works_on_the_distinct_logits():
    ours, theirs = step_counts.peak_of_a_loss()
    assert ours <= 0.35 * theirs


def test_a_recurrent_layer_scans_once_for_each_level():
    scans, levels = step_counts.scans_in_a_layer()
    assert scans == levels


def test_a_step_waits_at_most_twice_as_often():
    ours, theirs = step_counts.waits_in_a_step()
    assert ours <= 2 * theirs
