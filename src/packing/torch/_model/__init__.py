"""Packing inside a transformers model: gather the real tokens, run one row, scatter back."""
