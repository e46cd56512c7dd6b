"""Rows whose every token says where it came from, and a check of their packing."""

import itertools


def make_rows(lengths):
    return [
        {
            "input_ids": [1000 * row + at for at in range(length)],
            "weight": [at / 2 for at in range(length)],
            "mask": [at % 3 == 0 for at in range(length)],
            "name": f"row {row}",
            "tags": ["a"] * (row % 3 + 1),
        }
        for row, length in enumerate(lengths)
    ]


def check_packed(packed, rows, capacity):
    """Every token exactly once, with its own values beside it. Split pieces are joined again."""
    pieces = []
    for each in packed:
        assert sum(each["seq_lengths"]) == len(each["input_ids"]) <= capacity
        assert all(each["seq_lengths"])
        spans = itertools.pairwise([0, *itertools.accumulate(each["seq_lengths"])])
        for (start, end), name, tags in zip(spans, each["name"], each["tags"], strict=True):
            tokens = {key: list(each[key][start:end]) for key in ("input_ids", "weight", "mask")}
            pieces.append({**tokens, "name": name, "tags": list(tags)})
    found = {}
    for piece in sorted(pieces, key=lambda piece: piece["input_ids"][0]):
        whole = found.setdefault(piece["name"], piece)
        for key in ("input_ids", "weight", "mask") if whole is not piece else ():
            whole[key] += piece[key]
    assert found == {row["name"]: row for row in rows if row["input_ids"]}
