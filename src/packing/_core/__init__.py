"""Errors, checked inputs, options, the problem that they pose, and its bounds."""
