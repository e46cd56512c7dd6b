"""What an adapter takes for granted of the trainer that it extends."""

from typing import TYPE_CHECKING, Any

from packing import PackingError
from packing.torch._model.inspection import transformers_is_before

if TYPE_CHECKING:

    class TrainerPart(Any):  # type: ignore[misc]
        """A base for classes that come before some `Trainer` and use its members."""
else:
    TrainerPart = object


def require_hooks(trainer: object, *names: str) -> None:
    """Raise unless transformers or trl defines each name for `trainer`. Overrides do not count."""
    from transformers import __version__ as version

    mro = type(trainer).__mro__
    if transformers_is_before(5, 27):
        raise PackingError(
            f"packing a {mro[0].__name__} needs transformers>=5.27, and this is {version}. Upgrade "
            "it, or call enable_packing on the model, which works from 5.10"
        )
    theirs = [kind for kind in mro if kind.__module__.split(".")[0] in ("transformers", "trl")]
    if missing := [name for name in names if not any(name in vars(kind) for kind in theirs)]:
        raise PackingError(
            f"{mro[0].__name__} inherits no {', '.join(missing)} from transformers or trl; derive "
            "it from a Trainer of transformers>=5.27,<6 or trl>=1.20,<2"
        )
