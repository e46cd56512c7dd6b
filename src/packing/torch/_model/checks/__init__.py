"""Finds out by running whether a packed model gives what the untouched one does."""
