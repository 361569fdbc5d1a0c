"""Private names of other libraries are used in mapfit/compat, and nowhere else."""

import ast
from pathlib import Path

import pytest

import mapfit

PACKAGE = Path(mapfit.__file__).parent
# These are reached through objects, so no import shows them.
PRIVATE_ATTRIBUTES = {"_print_name", "_create_dummy_core_node", "_props_dict", "base_rv_op", "tap_array", "tag"}


def is_private(dotted):
    return any(part.startswith("_") and not part.startswith("__") for part in dotted.split("."))


def private_uses(source):
    """The private names that some code imports from other libraries, or reads from their modules and Ops."""
    tree = ast.parse(source)
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {prefix + x.name: (x.asname or x.name).split(".")[0] for x in node.names}
    foreign = {path: name for path, name in imported.items() if not path.startswith("mapfit")}
    found = [path for path in foreign if is_private(path)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            path = ast.unparse(node)
            of_library = path.split(".")[0] in foreign.values() and is_private(node.attr)
            two_deep = node.attr == "inputs" and path.count(".owner.inputs") > 1
            if of_library or two_deep or node.attr in PRIVATE_ATTRIBUTES:
                found.append(path)
        elif isinstance(node, ast.Constant) and node.value in PRIVATE_ATTRIBUTES - {"tag"}:
            found.append(node.value)
    return found


@pytest.mark.parametrize(
    "source",
    [
        "from pymc.logprob.abstract import _logprob",
        "from scipy._lib import array_api",
        "import pymc as pm; pm.logprob.abstract._logcdf",
        "getattr(op, '_print_name')",
        "x.owner.inputs[0].owner.inputs[2]",
        "step.tag.opened",
    ],
)
def test_a_private_use_is_found(source):
    assert private_uses(source)


def test_there_is_none_outside_compat():
    files = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE / "compat"]
    uses = {str(path.relative_to(PACKAGE)): private_uses(path.read_text(encoding="utf-8")) for path in files}
    assert {name: found for name, found in uses.items() if found} == {}
