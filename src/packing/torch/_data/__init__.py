"""Packed rows for a data loader: the sampler, the collator and loss scaling."""
