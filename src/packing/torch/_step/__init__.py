"""An optimizer step on regrouped rows. It knows no training framework.

An adapter makes one `Run` for a model, and asks it for a `Step` for each pass over some
micro-batches. The step plans all ranks' rows, runs them, and gives each of the framework's own
losses the values of its own micro-batch. `step.py` is the place to start reading.
"""
