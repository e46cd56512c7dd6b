"""`packing estimate`."""

import argparse
from dataclasses import dataclass

import numpy as np

from packing import PackingError
from packing._cli import source
from packing._cli.display import print_json, print_table, progress_bar, say
from packing._cli.reading import LengthsFile, name_of
from packing._cli.reading.conversations import TextFile, find_text, tokenized
from packing._core.inputs import whole_number
from packing._core.types import Int64s

SUMMARY = "Count the tokens that padding, packing and sharing would compute on your own data."
_LITTLE = 1.1  # times the speed
_TRL = "With TRL or Trainer: pack_trainer(trainer), from packing.torch"
_VERL = "With verl: actor_rollout_ref.model.external_lib=packing.verl.whole_groups"
_SLIME = "With slime or miles: --custom-megatron-init-path packing.slime.init"
_LOOP = (
    "In a loop of your own: forward_backward(model, batch, loss_fn, capacity=N), from packing.torch"
)


@dataclass
class Tokens:
    padded: int = 0
    sorted: int = 0  # padded too, but in batches of rows of like length
    real: int = 0
    distinct: int = 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="a rollout log or a dataset")
    parser.add_argument(
        "--tokenizer", metavar="NAME", help="read text, with this model's or folder's tokenizer"
    )
    parser.add_argument(
        "--batch-size", type=int, default=8, metavar="N", help="rows in a padded batch (default: 8)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    source.add_reading(parser)


def run(arguments: argparse.Namespace) -> None:
    batch_size = whole_number(arguments.batch_size, "--batch-size")
    name = name_of(*arguments.files)
    file, text = _read(arguments)
    tokens, rows, steps = _count(file, batch_size)
    if not tokens.real:
        raise PackingError(f"{name} has no tokens")
    notes = list(file.notes)
    if file.steps is None:
        notes.append("No steps are marked, so all rows count as one. Smaller steps share less.")
    if file.tree is None:
        notes.append(
            "Lengths alone do not show what rows share, so sharing is not counted. Give token ids, "
            "text with --tokenizer, or --column PROMPT --column RESPONSE --group-column GROUP."
        )
    over_padded = tokens.padded / tokens.distinct
    over_sorted = tokens.sorted / tokens.distinct
    over_packed = tokens.real / tokens.distinct
    if arguments.json:
        counts = {f"{kind}_tokens": count for kind, count in vars(tokens).items()}
        gains = {
            "gain_over_padded": over_padded,
            "gain_over_sorted": over_sorted,
            "gain_over_packed": over_packed,
        }
        print_json({"rows": rows, "steps": steps, **counts, **gains}, notes)
        return
    for line in (f"{name}: {rows:,} rows in {steps:,} step{'s' * (steps != 1)}", *notes):
        say(line)
    ways = {
        f"padded, {batch_size:,} rows a batch": tokens.padded,
        "padded, sorted by length": tokens.sorted,
        "packed, with no padding": tokens.real,
        **({} if file.tree is None else {"shared, each prefix once": tokens.distinct}),
    }
    print_table(["way", "tokens computed"], ([way, f"{count:,}"] for way, count in ways.items()))
    say(
        f"Modelled gain in the update: {over_padded:.1f}x over padded batches, "
        f"{over_sorted:.1f}x over sorted ones, and {over_packed:.1f}x over packed ones. TRL's GRPO "
        "is usually between the first two. This counts tokens, and leaves out generation."
    )
    _advise(over_padded, over_packed, file, text)


def _read(arguments: argparse.Namespace) -> tuple[LengthsFile, TextFile | None]:
    paths, columns = arguments.files, arguments.column
    if arguments.tokenizer and (text := find_text(paths, columns)):
        return tokenized(text, arguments.tokenizer, arguments.step_column, arguments.skip), text
    try:
        with progress_bar("Reading"):
            options = {"share_prefixes": True, "needs_tree": bool(arguments.group_column)}
            return source.read_lengths(arguments, by_step=True, **options), None
    except PackingError as error:
        if not arguments.tokenizer and "-" not in paths and find_text(paths, columns):
            raise PackingError(
                f"{name_of(*paths)} holds text; pass --tokenizer with your model's name or folder"
            ) from error
        raise


def _count(file: LengthsFile, batch_size: int) -> tuple[Tokens, int, int]:
    """The tokens, the rows and the steps."""
    lengths = file.item_lengths()
    steps = [np.arange(len(lengths))] if file.counts is not None else source.steps_of(file)
    tokens = Tokens(real=int(lengths.sum()))
    random = np.random.default_rng(0)
    for rows in filter(len, steps):
        tokens.padded += _padded_tokens(random.permutation(lengths[rows]), batch_size)
        tokens.sorted += _padded_tokens(np.sort(lengths[rows]), batch_size)
        tokens.distinct += int(lengths[rows].sum() if file.tree is None else file.tree.tokens(rows))
    return tokens, len(lengths), len(steps)


def _padded_tokens(lengths: Int64s, batch_size: int) -> int:
    """For batches of the rows in this order, each padded to its longest."""
    starts = np.arange(0, len(lengths), batch_size)
    widths = np.maximum.reduceat(lengths, starts)
    return int(widths @ np.diff(starts, append=len(lengths)))


def _advise(
    over_padded: float, over_packed: float, file: LengthsFile, text: TextFile | None
) -> None:
    is_verls = text is not None and text.columns == ("input", "output")
    if (over_packed if is_verls else over_padded) < _LITTLE and file.tree is not None:
        why = "verl computes no padding" if is_verls else "the rows have little padding"
        say(f"There is little to gain: {why}, and they share little.")
        return
    if over_padded < _LITTLE:
        say("There is little to gain, unless the rows share prompts: they have little padding.")
        return
    if over_packed < _LITTLE:
        say("The gain is from padding. verl and slime compute none, so they have little to gain.")
    others = (_VERL, _SLIME) if text is None and over_packed >= _LITTLE else ()
    for line in (_VERL,) if is_verls else (_TRL, *others, _LOOP):
        say(line)
