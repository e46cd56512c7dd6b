"""An optimizer step on regrouped rows, around any framework's own micro-batches and loss."""
