"""`packing run`. The script must be the first to import torch, as it may set variables for it."""

import argparse
import functools
import runpy
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from packing._cli.display import tell
from packing._imports import when_imported

SUMMARY = "Run a Python script or module, and pack every Trainer as it starts to train."
# The arguments of `pack_trainer` that are flags, each with its least value and its help.
_OPTIONS = {
    "capacity": (1, "the most tokens to compute at a time, as in pack_trainer"),
    "compare": (0, "also run the first N steps untouched, and print the gain and the difference"),
}
_TRAINER = "transformers.trainer"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, (least, text) in _OPTIONS.items():
        kind = functools.partial(_at_least, least)
        parser.add_argument(f"--{name}", type=kind, metavar="N", help=text)
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module")
    parser.add_argument(
        "command", nargs=argparse.PARSER, metavar="SCRIPT", help="all that follows is the script's"
    )


def _at_least(least: int, text: str) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
    return int(text)


def run(arguments: argparse.Namespace) -> None:
    given = vars(arguments)
    hook = _TrainerHook({name: given[name] for name in _OPTIONS if given[name] is not None})
    when_imported(_TRAINER, lambda module: hook.patch(module.Trainer))
    sys.argv[:] = arguments.command
    name = sys.argv[0]
    try:
        (_run_module if arguments.is_module else _run_script)(name)
    except _CannotStartError as error:
        tell("error", str(error))
        sys.exit(1)
    except SystemExit:
        hook.warn_if_unused(name)
        raise
    hook.warn_if_unused(name)


class _CannotStartError(Exception):
    """Ours, unlike any error that the script raises."""


def _run_script(name: str) -> None:
    """Not by `runpy`, which cannot make `__file__` absolute and leave `sys.argv[0]` as typed."""
    path = Path(name).absolute()
    try:
        source = path.read_bytes()
    except OSError as error:
        script = sys.argv[1] if len(sys.argv) > 1 and sys.argv[1].isidentifier() else "NAME"
        advice = f"; for TRL's command, write -m trl.scripts.{script}" if name == "trl" else ""
        raise _CannotStartError(
            f"cannot open the script {name}: {error.strerror}{advice}"
        ) from None
    _search_first(path.resolve().parent)
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__, main.__loader__ = str(path), SourceFileLoader("__main__", str(path))
    exec(compile(source, path, "exec", dont_inherit=True), vars(main))


def _run_module(name: str) -> None:
    _search_first(Path.cwd())
    try:
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    except ImportError as error:
        homes = {
            frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
        }
        if homes <= {__name__, "runpy"}:  # none of the module's own code ran
            raise _CannotStartError(f"cannot run the module {name}: {error}") from None
        raise


def _search_first(folder: Path) -> None:
    """Replaces the entry that Python put on the path for us, unless told to put none."""
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = str(folder)


class _TrainerHook:
    """Patches `Trainer` so that it is packed as it starts to train."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options, self.has_trained = options, False

    def patch(self, base: Any) -> None:
        """Wraps `train` in every subclass too, since an override need not call the original."""

        def wrap(kind: Any) -> None:
            if "train" in vars(kind):
                kind.train = self._packing_first(kind.train)

        def init_subclass(kind: Any, /, **keywords: Any) -> None:
            super(base, kind).__init_subclass__(**keywords)
            wrap(kind)

        wrap(base)
        base.__init_subclass__ = classmethod(init_subclass)

    def _packing_first(self, train: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(train)
        def packed_train(trainer: object, /, *args: Any, **kwargs: Any) -> Any:
            from packing.torch import PackedTrainerMixin, pack_trainer

            self.has_trained = True
            if "_packer" not in vars(trainer) and not isinstance(trainer, PackedTrainerMixin):
                pack_trainer(trainer, **self.options)
                if packer := vars(trainer).get("_packer"):
                    packer.teller.set_capacity = "packing run --capacity={}"
            return train(trainer, *args, **kwargs)

        return packed_train

    def warn_if_unused(self, name: str) -> None:
        if not self.has_trained:
            tell(
                "warning",
                f"{name} ended without training a transformers Trainer in this process, so nothing "
                "was packed. A launcher goes first, as in `torchrun -m packing run SCRIPT`",
            )
