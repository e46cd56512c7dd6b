"""Compares two tensors as wholes, since single values may be all rounding."""


def assert_close(found, expected, tolerance=1e-4):
    assert expected.norm() > 0
    assert (gap := (found - expected).norm() / expected.norm()) <= tolerance, gap
