"""Attention over a packed row: its mask, the back ends, and the choice between them."""
