"""`pack_trainer`, which regroups the rows of each optimizer step around a trainer's own loss."""
