"""Decides which column holds the lengths, for every format."""

import re
import unicodedata
from collections.abc import Sequence

from packing._cli.reading.model import Flags, shown

_LENGTH = re.compile(
    r"(seq|sequence|token|sample|total)?(len|lens|length|lengths)(tokens)?"
    r"|(n|num|numberof|total)tokens|tokencounts?"
)
_TOKEN_IDS = re.compile(r"inputids|tokenids")
# A name such as `response_length`, which is taken where no other is like it.
_QUALIFIED = re.compile(
    r"(?!char|word|byte|max|prompt(len|tok(?!enids))).*(len|length|tokens|nids|putids)"
)
_TOKENS = re.compile(r".*ids|tokens|labels|.*attentionmask")
_COUNT = re.compile(
    r"count(s|star)?|cnt|freq(uency|uencies)?|occurrences|(n|num)(samples|sequences)"
)
_NO_COUNT = re.compile(r".*(id|idx|index|step|score|reward|label)")
_SAVED_INDEX = re.compile(r"(unnamed\d+|index|level0)?")
# Rewards may be named for what they measure, as `reward_len` and `length_penalty` are.
_REWARD = re.compile(r".*(reward|score|penalt|bonus|advantage).*")
_HINTS_AT_TOKENS = ".*(len|tok|ids).*"
_STEP = re.compile(r"(global|train|training)?step")


def folded(name: str) -> str:
    """The name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def names_lengths(name: str) -> bool:
    return _LENGTH.fullmatch(folded(name)) is not None


def names_steps(name: str) -> bool:
    return _STEP.fullmatch(folded(name)) is not None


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
    """Each role's place among `names`. `numeric` marks the columns of plain numbers."""
    roles = {
        role: find_column(names, name, flag, flags) for role, (flag, name) in flags.others.items()
    }
    if flags.share_prefixes and flags.group is None and {"parent", "shared"} <= set(names):
        roles.update({name: names.index(name) for name in ("parent", "shared")})
    steps = [at for at, name in enumerate(names) if names_steps(name)]
    if steps and (flags.finds_step or roles.keys() & {"parent", "group"}):
        roles.setdefault("step", min(steps, key=lambda at: folded(names[at]) != "step"))
    free = {at: folded(name) for at, name in enumerate(names) if at not in roles.values()}
    if len(names) > 1 and _SAVED_INDEX.fullmatch(folded(names[0])):
        free.pop(0, None)
    if flags.column is None:
        roles = {**_named(free, names, flags), **roles}
    else:
        roles = {"length": find_column(names, flags.column, "--column", flags), **roles}
    summed = [at for role, at in roles.items() if role.startswith("length")]
    if len(set(summed)) < len(summed):
        raise flags.error("--column names one column twice; name each once")
    if flags.column and names_lengths(names[summed[0]]):
        return roles
    # Rows that hold tokens are samples, whatever else they count.
    if flags.count is None and not any(map(_TOKEN_IDS.fullmatch, free.values())):
        rest = {at: name for at, name in free.items() if at not in summed}
        roles.update(_counts(rest, numeric, flags))
    masks = [] if flags.lists == "lengths" else [find_mask(names, names[at]) for at in summed]
    for number, at in enumerate(dict.fromkeys(mask for mask in masks if mask is not None)):
        roles[f"mask {number}"] = roles[f"padding {number}"] = at
    return roles


def _named(free: dict[int, str], names: Sequence[str], flags: Flags) -> dict[str, int]:
    """The column whose name says lengths or tokens, or else the only one."""

    def like(pattern: str | re.Pattern[str]) -> list[int]:
        found = (at for at, name in free.items() if re.fullmatch(pattern, name))
        return [at for at in found if not _REWARD.fullmatch(free[at])]

    # In TRL's log of completions, each column between these is a reward, under any name.
    if list(names[:3]) == ["step", "prompt", "completion"] and names[-1] == "advantage":
        free = {at: name for at, name in free.items() if _TOKEN_IDS.fullmatch(name)}

    lengths, tokens = like(_LENGTH), like(_TOKEN_IDS) or like("tokens")
    if len(lengths) == len(tokens) == 1:
        return {"length": tokens[0], "stated": lengths[0]}
    found = [*lengths, *tokens]
    if not found and any("." not in names[at] for at in like(_QUALIFIED)):
        found = like(_HINTS_AT_TOKENS)
    is_log = any(map(names_steps, names))  # of any figure
    if not found and len(free) == 1 and not like(_COUNT) and not is_log:
        found = list(free)
    if len(found) == 1:
        return {"length": found[0]}
    raise flags.error(
        f"{'several names say' if found else 'no name says'} which column holds lengths or tokens; "
        f"{'' if found else 'tokenize first and save input_ids, or '}pass --column with one of: "
        f"{_listed(names)}"
    )


def _counts(rest: dict[int, str], numeric: Sequence[bool], flags: Flags) -> dict[str, int]:
    """A histogram's counts, or in the role "doubt" a column that could hold them."""
    named = [at for at, name in rest.items() if _COUNT.fullmatch(name)]
    if len(named) == 1 and flags.column is None:
        return {"count": named[0]}
    if not named and flags.column is None:
        named = [at for at, name in rest.items() if not _NO_COUNT.fullmatch(name)]
        is_alone = len(rest) == 1 and not flags.others
        named = [at for at in named if is_alone or rest[at] in ("n", "num", "number")]
    return dict(zip(["doubt"], (at for at in named if numeric[at]), strict=False))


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
        f"number from 1 to {len(names)} or one of: {_listed(names)}"
    )


def _listed(names: Sequence[str]) -> str:
    """If there are too many, the likeliest come first."""

    def unlikeliness(name: str) -> list[bool]:
        own = folded(name.rpartition(".")[2])
        patterns = _LENGTH, _TOKEN_IDS, _QUALIFIED, _HINTS_AT_TOKENS
        return [not re.fullmatch(pattern, own) for pattern in patterns]

    names = sorted(names, key=unlikeliness) if len(names) > 20 else names
    return ", ".join(map(shown, names[:20])) + ", ..." * (len(names) > 20)
