"""Splits a padded batch under a cap, alike on all ranks."""
