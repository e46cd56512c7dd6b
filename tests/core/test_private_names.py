"""The table of other libraries' private names is complete and true, and a missing name is loud."""

import ast
import dataclasses
import importlib
import re
from pathlib import Path

import pytest

import packing
from packing import _private_names
from packing._private_names import TABLE, missing, release_of

pytestmark = [pytest.mark.versions, pytest.mark.verl, pytest.mark.old_torch, pytest.mark.deepspeed]
SOURCE = Path(packing.__file__).parent
# These look private, but are the standard library's public names, or parts of longer strings.
NOT_NAMES = {"_asdict", "_replace", "_is_gil_enabled", "_getframe", "_global", "_ref_cnt"}
NOT_NAMES |= {"_head_dim", "_heads", "_token_", "_token_id", "_view"}
# We put these on other libraries' objects, or into pickles.
OURS = {"_packing", "_unpacked_forward", "_argument_names", "_packed_call", "_takes_collated_rows"}
OURS |= {"_device", "_unread", "_inner", "_patterns", "_result"}


def private_names_used():
    """Attributes, strings and imports that begin with one underscore, and that we do not define."""
    used, defined = set(), set()
    for path in set(SOURCE.rglob("*.py")) - {Path(_private_names.__file__)}:
        defined.update(path.with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute):
                is_own = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self"
                (defined if is_own else used).add(node.attr)
            elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
                used.update(str(node.value).split("."))
            elif isinstance(node, ast.ImportFrom) and not node.module.startswith("packing"):
                used.update(node.module.split("."), (each.name for each in node.names))
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                # A method that calls its parent's overrides a name of the library's.
                (used if f"super().{node.name}" in ast.unparse(node) else defined).add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined.add(node.id)
    return {name for name in used - defined if re.match(r"_[a-zA-Z]", name)}


def test_the_table_has_every_private_name_in_the_source():
    listed = {word for row in TABLE for word in re.findall(r"\w+", repr(row))}
    assert private_names_used() - NOT_NAMES - OURS - listed == set()


@pytest.mark.parametrize("row", TABLE, ids=lambda row: row.owner)
def test_each_name_exists_and_is_missed_if_it_goes(row, monkeypatch):
    library = pytest.importorskip(row.library)
    if not row.since <= release_of(library) <= row.until:
        pytest.skip(f"{row.library} {library.__version__} does not need it")
    importlib.import_module(row.used_with or row.library)
    monkeypatch.setattr(_private_names, "TABLE", [row])
    assert missing(row.feature) is None
    for change in ({"defines": "_gone"}, {"mentions": "_gone"}):
        monkeypatch.setattr(_private_names, "TABLE", [dataclasses.replace(row, **change)])
        if "mentions" not in change or row.mentions:
            assert f"{row.library} {library.__version__} has no _gone" in missing(row.feature)
