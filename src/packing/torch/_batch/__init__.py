"""A batch: its samples, targets and media, and how to split it under a cap."""
