"""`PackedTrainerMixin`, which makes a `Trainer` batch by token count."""
