"""python -m tests.reference: writes docs/reference.md from the public signatures and docstrings."""

import importlib
import inspect
import re
import textwrap
from pathlib import Path

FRAMEWORKS = ("areal", "megatron", "nemo_rl", "openrlhf", "slime", "verl")
MODULES = ("", ".torch", ".megatron", ".slime", ".datasets", ".ray")
MODULES += tuple(f".compat.{name}" for name in FRAMEWORKS)
NOT_BUILT_BY_USERS = {
    *("Comparison", "PackerResult"),
    *("ContextSchedule", "Layout", "Microbatches", "Packing", "Partition", "Patterns"),
    *("Schedule", "Share", "TreeLayout", "Tuning"),
}
PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
OPENING = """# Reference

This page lists every public name. A name that starts with an underscore is private. The
[options and results](packers.md) that many functions share are with the packers.
`python -m tests.reference` writes this page from the source."""


def signature(name, function):
    found = inspect.signature(function)
    parameters = [
        each.replace(annotation=each.empty)
        for each in found.parameters.values()
        if each.name != "self"
    ]
    return name + str(inspect.Signature(parameters)).replace(repr(len), "len")


def prose(value):
    """The docstring's paragraphs, with no examples, and with its sections as lists."""
    paragraphs = []
    for paragraph in inspect.cleandoc(value.__doc__ or "").split("\n\n"):
        if section := re.match(r"(Args|Attributes|Raises):\n", paragraph):
            entries = re.split(r"\n(?=\S)", textwrap.dedent(paragraph[section.end() :]))
            lead = "Raises " * (section[1] == "Raises")
            entries = (
                re.sub(r"^([\w, ]+):", rf"{lead}`\1`:", " ".join(e.split())) for e in entries
            )
            paragraphs.append("\n".join(f"- {entry}" for entry in entries))
        elif paragraph and not paragraph.startswith(">>>"):
            paragraphs.append(paragraph)
    return paragraphs


def members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("packing")]
    names = {each for base in own for each in (*vars(base), *inspect.get_annotations(base))}
    fields = []
    for name in sorted(name for name in names if not name.startswith("_")):
        values = [vars(base)[name] for base in own if name in vars(base)]
        described = [each for each in values if hasattr(type(each), "__get__") and each.__doc__]
        text = " ".join(prose(described[0])[0].split()) if described else ""
        if inspect.isroutine(method := getattr(kind, name, None)) and callable(method):
            yield f"- `{signature(name, method)}`{text and ': '}{text}"
        elif text and not text.startswith("Alias for field"):
            yield f"- `{name}`: {text}"
        else:
            fields.append(f"`{name}`")
    if fields:
        yield f"- {', '.join(fields)}"


def entry(name, value):
    yield f"### `{name}`"
    is_class = inspect.isclass(value)
    if not (is_class or callable(value)):
        yield f"It is {value:,}." if isinstance(value, int) else f"Its keys are {', '.join(value)}."
        return
    function = value.__init__ if is_class else value
    if name not in NOT_BUILT_BY_USERS and getattr(function, "__module__", "").startswith("packing"):
        lines = textwrap.fill(
            signature(name, function), 100, subsequent_indent="    ", break_on_hyphens=False
        )
        yield f"```text\n{lines}\n```"
    yield from prose(value)
    # The mixin's members are Trainer's, and the errors describe their own.
    if is_class and not name.endswith(("Mixin", "Error")) and (listed := list(members(value))):
        yield "Its members are:"
        yield "\n".join(listed)


def page():
    parts = [OPENING]
    for suffix in MODULES:
        module = importlib.import_module(f"packing{suffix}")
        parts.append(f"## `{module.__name__}`")
        for name in sorted(module.__all__, key=str.lower):
            parts += entry(name, getattr(module, name))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
