"""The `forward` methods that stand in for a model's own, and how they plan a call."""
