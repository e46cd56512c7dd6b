"""`Run`: what lasts from one step to the next.

That is the ranks, the auditor's verdict, the counts of tokens, and the pauses after failures.
"""

from collections.abc import Sequence

from torch import nn

from packing.torch._distributed.exchange import Ranks
from packing.torch._step.auditor import Auditor
from packing.torch._step.pause import Pause
from packing.torch._step.tally import Tally


class Run:
    """One model's training on all ranks. Every rank makes one, and calls the same methods.

    Attributes:
        capacity: the user's cap on the tokens of a micro-batch, if any.
        predicting: on while wrong predictions make it faster to run each slot twice.
        regrouping: on while the losses ask for other calls than were regrouped for them.
    """

    def __init__(self, ranks: Ranks, *, capacity: int | None = None, check: bool = True) -> None:
        self.ranks = ranks
        self.capacity = capacity
        self.auditor = Auditor(ranks, compares=check)
        self.restart()

    def restart(self) -> None:
        """Forgets an earlier call of the framework's training loop, but not the audit's verdict."""
        self.tally = Tally(self.ranks)
        self.predicting = Pause()
        self.regrouping = Pause()

    def begin_step(self, models: Sequence[nn.Module], *, has_readers: bool) -> None:
        self.auditor.begin_step(models, has_readers=has_readers)

    def end_step(self) -> None:
        self.tally.end_step()
        self.predicting.end_step()
        self.regrouping.end_step()
