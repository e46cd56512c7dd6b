"""`context_schedule`: pack into groups of ranks, fill the slots with them, then anneal."""
