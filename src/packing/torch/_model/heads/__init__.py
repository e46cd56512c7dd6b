"""What follows the decoder: logits, log-probabilities, pooled scores and routers' losses."""
