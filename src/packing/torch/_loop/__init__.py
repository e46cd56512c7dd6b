"""`forward` and `forward_backward`: the step, for a training loop of one's own."""
