"""What a release promises: its names, signatures and flags.

`python -m tests.test_promises` adds whatever is new to the list of names.
"""

import importlib
import inspect
import re
from pathlib import Path

import packing
from packing._cli.main import build_parser

STORED = Path(__file__).parent / "promises"
FRAMEWORKS = ("areal", "megatron", "nemo_rl", "openrlhf", "slime", "verl")
MODULES = ("", ".torch", ".datasets", ".ray", *(f".compat.{name}" for name in FRAMEWORKS))
NOT_BUILT_BY_USERS = {
    *("ContextSchedule", "Layout", "Microbatches", "Packing", "Partition", "Patterns"),
    *("Schedule", "Share", "TreeLayout", "Tuning"),
}


def parameters(name, function):
    """A line each, so that a new optional parameter breaks nothing."""
    for at, each in enumerate(inspect.signature(function).parameters.values()):
        place = at if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.name.lower()
        default = "" if each.default is each.empty else f" = {each.default!r}"
        if each.name != "self":
            yield f"{name}({place}: {each.name}{default})"


def members(name, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("packing")]
    names = {each for base in own for each in (*vars(base), *inspect.get_annotations(base))}
    if "__init__" in names and kind.__name__ not in NOT_BUILT_BY_USERS:
        yield from parameters(name, kind.__init__)
    for member in names:
        if not member.startswith("_"):
            yield f"{name}.{member}"
            value = getattr(kind, member, None)
            if inspect.isfunction(value) or inspect.ismethod(value):
                yield from parameters(f"{name}.{member}", value)


def surface():
    for suffix in MODULES:
        module = importlib.import_module(f"packing{suffix}")
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name
            if inspect.isclass(value):
                yield from members(name, value)
            elif callable(value):
                yield from parameters(name, value)
    yield from (f"packing.ALGORITHMS[{name!r}]" for name in packing.ALGORITHMS)
    for name, command in build_parser()._actions[-1].choices.items():
        for action in command._actions:
            for flag in action.option_strings or [action.dest]:
                yield f"$ packing {name} {flag}"
                yield from (f"$ packing {name} {flag} {choice}" for choice in action.choices or ())


def promised():
    return set((STORED / "names.txt").read_text().splitlines())


def test_names_signatures_and_flags():
    current = set(surface())
    # A required parameter may gain a default.
    required = {re.sub(r" = .*\)$", ")", line) for line in current}
    assert not promised() - current - required, "these were promised"
    assert not current - promised(), "run python -m tests.test_promises, or make these private"


if __name__ == "__main__":
    (STORED / "names.txt").write_text("\n".join(sorted({*promised(), *surface()})) + "\n")
