"""What ranks tell each other about their rows, so that each can plan the whole step.

The rows themselves stay where they are until there is a plan. A rank sends one small `Entry` for
each of them, with its length, the hashes of its tokens and the size of its media.
"""

from typing import NamedTuple

from packing._core.types import Int64s
from packing.torch._step.blocks import hash_blocks, tree_of
from packing.torch._step.rows import Row


class Place(NamedTuple):
    """Where a row comes from."""

    rank: int
    call: int
    row: int


class Entry(NamedTuple):
    """What all ranks know of a row, or of several rows that must stay together."""

    places: list[Place]
    hashes: Int64s  # one for each whole block of tokens
    length: int  # the tokens to compute, with any padding that predicts a target
    width: int  # its columns, padding included
    prompt_length: int  # the tokens before its first target
    prompt_key: int  # equal for equal prompts
    is_idle: bool  # it is expected to have no gradient
    label: int  # the loss reads the rows of a call that have one label together
    media_kinds: frozenset[str]
    media_size: int
    media_key: int  # equal for equal media
    lent_length: int  # its tokens when it runs only for the sake of its media


class Offer(NamedTuple):
    """What one rank tells the others of its calls."""

    entries: list[list[Entry]]  # by call, and then by row
    forms: set[tuple[str, object]]  # see `rows.forms`
    largest: int  # the most tokens in one of its framework's own micro-batches
    has_stray_placeholder: bool  # a row with no media has a token that stands for an image, say


def entry_of(row: Row, place: Place, block: int, *, is_idle: bool = False, label: int = 0) -> Entry:
    is_real = row.columns["attention_mask"] != 0
    hashes = row.hashes()
    prompt_end = row.sources[0] + 1 if len(row.sources) else None
    prompt_length = int(is_real[:prompt_end].sum())
    return Entry(
        places=[place],
        hashes=hash_blocks(hashes, block),
        length=len(hashes) + row.unattended(),
        width=row.width,
        prompt_length=prompt_length,
        prompt_key=int(hashes[:prompt_length].sum()),
        is_idle=is_idle,
        label=label,
        media_kinds=row.kinds,
        media_size=row.media_size,
        media_key=row.media_key,
        lent_length=row.for_media().length if row.media else 0,
    )


def join_entries(entries: list[Entry], block: int, *, shares: bool) -> Entry:
    """One entry for several rows: the first row's tokens, and then those that the others add."""
    first = entries[0]
    if len(entries) == 1:
        return first
    hashes = [entry.hashes for entry in entries]
    lengths = [entry.length for entry in entries]
    distinct_media = {entry.media_key: entry.media_size for entry in entries}
    return first._replace(
        places=[place for entry in entries for place in entry.places],
        length=tree_of(hashes, lengths, block).tokens() if shares else sum(lengths),
        width=max(entry.width for entry in entries),
        is_idle=all(entry.is_idle for entry in entries),
        media_kinds=frozenset().union(*(entry.media_kinds for entry in entries)),
        media_size=sum(distinct_media.values()),
    )
