"""What a formula's code computes across the rows, such as `x.min()`, is kept from the data that it first reads."""

import ast
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from mapfit.numerics.row_probes import has_most_rows

# The name by which rewritten code reaches its `Summaries`.
SUMMARIES = "_mapfit_summaries"


@dataclass
class Summaries:
    """The summaries in one expression, by the number of the part that computes each.

    `length` is the number of rows while they are being learnt, and None ever after.
    """

    length: int | None
    kept: dict[int, Any] = field(default_factory=dict)
    by_group: dict[int, dict[tuple, Any]] = field(default_factory=dict)

    def note(self, part: int, value: Any) -> Any:
        """`value`, which is kept if it is a summary."""
        if self.length is not None and _is_summary(value, self.length):
            self.kept[part] = value
        return value

    def note_groups(self, part: int, keys: Any, values: Any) -> Any:
        """The result of ``groupby(keys).transform``, in which a group that was fitted keeps its one value."""
        keys = keys if isinstance(keys, list) else [keys]
        if not all(isinstance(x, pd.Series) for x in (values, *keys)):
            return values
        groups, numbers = list(zip(*keys, strict=True)), values.tolist()
        if self.length is not None:
            table = dict(zip(groups, numbers, strict=True))
            if [table[group] for group in groups] == numbers:
                self.by_group[part] = table
        if part not in self.by_group:
            return values
        return pd.Series(list(map(self.by_group[part].get, groups, numbers)), values.index)


def _is_summary(value: Any, length: int) -> bool:
    if isinstance(value, dict):
        return all(map(pd.api.types.is_scalar, value.values()))
    if isinstance(value, np.ndarray | pd.Series | pd.DataFrame | pd.Index | list):
        is_ragged = isinstance(value, list) and not all(map(pd.api.types.is_scalar, value))
        return not is_ragged and not any(has_most_rows(axis, length) for axis in np.shape(value))
    return pd.api.types.is_scalar(value)


def remembering(code: str, columns: Collection[str]) -> str:
    """Python code over `columns`, rewritten so that each part that may be a summary goes through `SUMMARIES`."""
    tree = ast.parse(code, mode="eval")
    return ast.unparse(_Rewriter(tree, columns).visit(tree))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.AST, columns: Collection[str]) -> None:
        self.columns = columns
        self.parts = {node: k for k, node in enumerate(ast.walk(tree))}
        self.candidates = {
            child for node in self.parts for child in ast.iter_child_nodes(node) if self._may_summarise(child, node)
        }

    def _is_column(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id in {*self.columns, "Q"}

    def _reads_values(self, node: ast.AST) -> bool:
        match node:
            case ast.Call(func=ast.Name(id="len")) | ast.Attribute(attr="shape" | "size"):
                return False
        return self._is_column(node) or any(map(self._reads_values, ast.iter_child_nodes(node)))

    def _may_summarise(self, node: ast.AST, parent: ast.AST) -> bool:
        if not isinstance(node, ast.Call | ast.Attribute | ast.Subscript | ast.BinOp):
            return False
        is_called = isinstance(parent, ast.Call) and node is parent.func
        is_lag = isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice)
        if is_called or is_lag:
            return False
        # The number of rows is a summary in x / len(x), and a size in np.ones(len(x)).
        in_arithmetic = isinstance(parent, ast.BinOp) and self._reads_values(parent)
        return self._reads_values(node) or (in_arithmetic and any(map(self._is_column, ast.walk(node))))

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
            return node  # their parts run many times
        self.generic_visit(node)
        match node:
            case ast.Call(func=ast.Name(), args=[first, *_]) if not isinstance(first, ast.Starred):
                # Of several calls with the same text, such as center(x), formulaic lets only one remember anything.
                node.args[0] = _parsed(f"[{ast.unparse(first)}, {self.parts[node]}][0]")
        if node not in self.candidates:
            return node
        part, code = self.parts[node], ast.unparse(node)
        match node:
            case ast.Call(func=ast.Attribute(attr="transform", value=grouped)):
                keys = _group_keys(grouped)
                if keys is not None:
                    return _parsed(f"{SUMMARIES}.note_groups({part}, {ast.unparse(keys)}, {code})")
            case ast.Call(func=ast.Attribute(attr="groupby")):
                return node
        return _parsed(f"{SUMMARIES}.kept[{part}] if {part} in {SUMMARIES}.kept else {SUMMARIES}.note({part}, {code})")


def _group_keys(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Call(func=ast.Attribute(attr="groupby"), args=[keys, *_]):
            return keys
    return None


def _parsed(code: str) -> ast.expr:
    return ast.parse(code, mode="eval").body
