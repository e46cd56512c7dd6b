"""Whole training steps on a small real model."""
