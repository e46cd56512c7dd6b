"""The fields of a batch, as transformers names them."""

IGNORED = -100  # a label with no loss
