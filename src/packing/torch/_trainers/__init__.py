"""Adapters for transformers' `Trainer` and its subclasses."""
