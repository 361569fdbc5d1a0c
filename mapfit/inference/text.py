"""Reads text such as ``exp(beta[x]) / sigma`` as a graph. It is parsed, and no part of it is ever run as code."""

import ast
import math
import re
from collections.abc import Callable, Iterable

import pytensor.tensor as pt
from pymc import math as pymc_math
from pytensor.graph.basic import Variable

from mapfit.errors import ModelError, unknown_name

# Gives the graph for a name or a label in the model, or raises a ModelError.
type Lookup = Callable[[str], Variable]

_OF_ONE: dict[str, Callable[..., Variable]] = {
    "exp": pt.exp,
    "expm1": pt.expm1,
    "log": pt.log,
    "log1p": pt.log1p,
    "log2": pt.log2,
    "log10": pt.log10,
    "sqrt": pt.sqrt,
    "abs": pt.abs,
    "logit": pymc_math.logit,
    "invlogit": pt.sigmoid,
    "expit": pt.sigmoid,
    "sigmoid": pt.sigmoid,
    "probit": pymc_math.probit,
    "invprobit": pymc_math.invprobit,
    "sin": pt.sin,
    "cos": pt.cos,
    "tan": pt.tan,
    "arcsin": pt.arcsin,
    "arccos": pt.arccos,
    "arctan": pt.arctan,
    "sinh": pt.sinh,
    "cosh": pt.cosh,
    "tanh": pt.tanh,
    "arctanh": pt.arctanh,
    "gamma": pt.gamma,
    "gammaln": pt.gammaln,
    "sum": pt.sum,
    "mean": pt.mean,
    "prod": pt.prod,
    "cumsum": pt.cumsum,
    "diff": pt.diff,
}
_OF_TWO: dict[str, Callable[..., Variable]] = {"minimum": pt.minimum, "maximum": pt.maximum, "arctan2": pt.arctan2}
_OPERATORS: dict[type, Callable[..., Variable]] = {
    ast.Add: pt.add,
    ast.Sub: pt.sub,
    ast.Mult: pt.mul,
    ast.Div: pt.true_div,
    ast.Pow: pt.pow,
    ast.MatMult: pt.dot,
}
# A number comes first, so that its exponent is not taken for a name. A nested model's names have "::" in them.
_TOKEN = r"(?P<number>(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?)|`(?P<quoted>[^`]+)`|(?P<name>[^\W\d](\w|\.|::)*)"
_GRAMMAR = "It may have numbers, names, + - * / ** and functions such as exp(a). Put any odd name in backticks."


def graph_of_text(text: str, lookup: Lookup, labels: Iterable[str]) -> Variable:
    """The graph for an arithmetic expression of the model's names and `labels`, in which any character may be."""
    code, names = _with_placeholders(text, [label for label in labels if label in text])
    try:
        return _Reader(text, names, lookup).graph(ast.parse(code, mode="eval").body)
    except ModelError:
        raise
    except SyntaxError:
        raise _unreadable(text) from None
    except (RecursionError, MemoryError):
        raise ModelError("The expression is nested too deeply to read. Use sum(), or a PyTensor expression.") from None
    except (TypeError, ValueError) as error:
        raise ModelError(f"The shapes in {text!r} do not fit together: {error}") from None


def _unreadable(text: str) -> ModelError:
    hint = " To test a = b, write 'a - b'." if "=" in text else ""
    return ModelError(f"{text!r} is neither a name in the model nor an expression that can be read. {_GRAMMAR}{hint}")


def _with_placeholders(text: str, labels: list[str]) -> tuple[str, dict[str, str]]:
    """The text with an identifier for each name, which may be a keyword or a label, and the names by those."""
    pieces = []
    names: dict[str, str] = {}
    position = 0
    # A label's brackets need not pair up, as in beta[age[T.(30, 40]]], so the longest that the model has is taken.
    known = "|".join(map(re.escape, sorted(labels, key=len, reverse=True))) or "(?!)"
    tokens = re.compile(f"(?P<tick>`?)(?P<label>{known})(?P=tick)|{_TOKEN}")
    token = tokens.search(text)
    while token is not None:
        pieces.append(text[position : token.start()])
        position = token.end()
        if token["number"]:
            pieces.append(token["number"])
        else:
            position = _end_of_brackets(text, position)
            placeholder = f"name_{len(names)}"
            names[placeholder] = (token["label"] or token["quoted"] or token["name"]) + text[token.end() : position]
            pieces.append(f" {placeholder} ")
        token = tokens.search(text, position)
    code = "".join([*pieces, text[position:]])
    if "#" in code:  # Python would drop the rest as a comment
        raise _unreadable(text)
    return " ".join(code.replace("^", "**").split()), names


def _end_of_brackets(text: str, start: int) -> int:
    """The position after the square brackets that open at `start`, or `start` itself if there are none."""
    if not text.startswith("[", start):
        return start
    depth = 0
    for position in range(start, len(text)):
        depth += {"[": 1, "]": -1}.get(text[position], 0)
        if not depth:
            return position + 1
    return start


class _Reader:
    """Builds a graph from the few kinds of node that arithmetic has, and refuses any other."""

    def __init__(self, text: str, names: dict[str, str], lookup: Lookup) -> None:
        self.text = text
        self.names = names
        self.lookup = lookup

    def graph(self, node: ast.expr) -> Variable:
        """The graph for one node and all below it."""
        match node:
            case ast.Constant(value=int(number) | float(number)):
                return pt.constant(float(str(number)), dtype="float64")
            case ast.Name(id=placeholder):
                return self._named(self.names[placeholder])
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return self.graph(operand)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return pt.neg(self.graph(operand))
            case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
                return _OPERATORS[type(operator)](self.graph(left), self.graph(right))
            case ast.Call(func=ast.Name(id=placeholder), args=arguments, keywords=[]):
                return self._call(self.names[placeholder], arguments)
        raise _unreadable(self.text)

    def _named(self, name: str) -> Variable:
        try:
            return self.lookup(name)
        except ModelError:
            if name == "pi":
                return pt.constant(math.pi, dtype="float64")
            raise

    def _call(self, name: str, arguments: list[ast.expr]) -> Variable:
        functions = _OF_ONE | _OF_TWO
        if name not in functions:
            raise unknown_name(name, functions, f"the functions of {self.text!r}")
        count = 1 if name in _OF_ONE else 2
        if len(arguments) != count:
            raise ModelError(f"In {self.text!r}, {name} has {len(arguments)} arguments, but it takes {count}.")
        return functions[name](*map(self.graph, arguments))
