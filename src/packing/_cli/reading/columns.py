"""Decides which column holds the lengths, for every format."""

import re
import unicodedata
from collections.abc import Sequence

from packing._cli.reading.model import Flags, shown

_LENGTH = re.compile(
    r"(seq|sequence|token|sample|total)?(len|lens|length|lengths)(tokens)?"
    r"|(n|num|numberof|total)tokens|tokencounts?"
)
_COUNT = re.compile(r"counts?|freq|frequency|frequencies|occurrences|(n|num)(samples|sequences)")
_TOKEN_IDS = re.compile(r"inputids|tokenids")
_SAVED_INDEX = re.compile(r"(unnamed\d+|index|level0)?")
_CHAT, _TEXT = re.compile(r"messages|conversations?|chat"), re.compile(r"text|prompt|chosen")
_TOKENS = re.compile(r".*ids|tokens|labels|.*attentionmask")
_STEP = re.compile(r"(global|train|training)?step")
_SIZE = re.compile(r"len|size|tok|ids|total|input|output|response|completion")
_NO_LENGTH = re.compile(
    r"u?id|.*(idx|step|score|reward)|row|group|labels?|capacity|epoch|rank|timestamp|created"
)


def folded(name: str) -> str:
    """The name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def names_lengths(name: str) -> bool:
    return _LENGTH.fullmatch(folded(name)) is not None


def is_wanted(name: str, flags: Flags) -> bool:
    """Whether a header cell is the column to read, which sets a header apart from a title."""
    return names_lengths(name) or folded(name) == (folded(flags.column or "") or None)


def names_token_ids(name: str) -> bool:
    return _TOKEN_IDS.fullmatch(folded(name)) is not None


def names_tokens(name: str) -> bool:
    """Whether the name says that a list has an entry per token. `output_tokens` does not."""
    return _TOKENS.fullmatch(folded(name.rpartition(".")[2])) is not None


def find_mask(names: Sequence[str], tokens: str) -> int | None:
    """The place of the tokens' own mask, as in `chosen_attention_mask`, or of the plain one."""
    known = list(map(folded, names))
    stems = (re.sub(r"(input|token)?ids$", "", folded(tokens)), folded(tokens.rpartition(".")[0]))
    masks = (f"{stem}attentionmask" for stem in (*stems, ""))
    return next((known.index(mask) for mask in masks if mask in known), None)


def choose_columns(names: Sequence[str], numeric: Sequence[bool], flags: Flags) -> dict[str, int]:
    """Each role's place among `names`. `numeric` marks the columns that could hold lengths."""
    roles = {
        role: find_column(names, name, flag, flags) for role, (flag, name) in flags.others.items()
    }
    if flags.share_prefixes and flags.group is None and {"parent", "shared"} <= set(names):
        roles.update({name: names.index(name) for name in ("parent", "shared")})
    steps = [at for at, name in enumerate(names) if _STEP.fullmatch(folded(name))]
    if steps and (flags.finds_step or roles.keys() & {"parent", "group"}):
        roles.setdefault("step", min(steps, key=lambda at: folded(names[at]) != "step"))
    roles = _with_lengths(roles, names, numeric, flags)
    if flags.lists != "lengths" and not names_lengths(flags.column or ""):
        masks = [find_mask(names, names[roles[r]]) for r in roles if r.startswith("length")]
        for number, at in enumerate(dict.fromkeys(mask for mask in masks if mask is not None)):
            roles[f"mask {number}"] = roles[f"padding {number}"] = at
    return roles


def _with_lengths(
    roles: dict[str, int], names: Sequence[str], numeric: Sequence[bool], flags: Flags
) -> dict[str, int]:
    if flags.column is not None:
        roles = {"length": find_column(names, flags.column, "--column", flags), **roles}
        summed = [at for role, at in roles.items() if role.startswith("length")]
        if len(set(summed)) < len(summed):
            raise flags.error("--column names one column twice; name each once")
        return roles

    free = {i: folded(name) for i, name in enumerate(names) if i not in roles.values()}
    named = [i for i in free if _LENGTH.fullmatch(free[i])]
    token_ids = [i for i in free if _TOKEN_IDS.fullmatch(free[i])]
    # Rows that hold tokens are samples, whatever else they count.
    counts = [i for i in free if _COUNT.fullmatch(free[i]) and not token_ids]
    if len(named) == 1 and len(counts) <= 1:
        return {"length": named[0], **dict(zip(["count"], counts, strict=False)), **roles}
    if len(token_ids) == 1 and not named:
        return {"length": token_ids[0], **roles}
    choices = [i for i in free if numeric[i] and (i > 0 or not _SAVED_INDEX.fullmatch(free[i]))]
    raw = [i for i in free if _CHAT.fullmatch(free[i]) or _TEXT.fullmatch(free[i])]
    if raw and not named and not token_ids and not any(_SIZE.search(free[i]) for i in choices):
        held = "records" if _CHAT.fullmatch(free[raw[0]]) else "text"
        raise flags.error(
            f"column {shown(names[raw[0]])} holds {held}, not tokens; tokenize first and save "
            f"input_ids, or pass --column with one of: {_listed(names, range(len(names)))}"
        )
    if len(names) == 1:
        choices = list(free)
    if len(choices) == 1 and choices == counts:
        raise flags.error(
            f"column {shown(names[counts[0]])} looks like a histogram's counts; save the lengths "
            "beside it in a column 'length', or pass --column if it holds lengths"
        )
    if len(choices) > 1:
        choices = [
            i for i in choices if not re.match("unnamed|.*attentionmask", free[i])
        ] or choices
    if len(choices) == 1 and not named and not _NO_LENGTH.fullmatch(free[choices[0]]):
        return {"length": choices[0], **roles}
    listing = _listed(names, choices if len(choices) > 1 else range(len(names)))
    raise flags.error(
        f"it is ambiguous which column holds the lengths; pass --column with one of: {listing}"
    )


def find_column(names: Sequence[str], wanted: str, flag: str, flags: Flags) -> int:
    # A byte that was not decoded stands for any one character.
    patterns = [re.sub("[\udc80-\udcff]", ".", re.escape(name.strip())) for name in names]
    found = [i for i, pattern in enumerate(patterns) if re.fullmatch(pattern, wanted)]
    if not found and folded(wanted):
        found = [i for i, name in enumerate(names) if folded(name) == folded(wanted)]
    found = found or [i for i in range(len(names)) if str(i + 1) == wanted]
    if len(found) == 1:
        return found[0]
    raise flags.error(
        f"has {'more than one' if found else 'no'} column {shown(wanted)}; pass {flag} with a "
        f"number from 1 to {len(names)} or one of: {_listed(names, range(len(names)))}"
    )


def _listed(names: Sequence[str], positions: Sequence[int]) -> str:
    listing = ", ".join(shown(names[i]) for i in positions[:20])
    return listing + (", ..." if len(positions) > 20 else "")
