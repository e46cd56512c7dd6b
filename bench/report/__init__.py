"""Turns pytest-benchmark's JSON into the tables and plots in the docs."""
