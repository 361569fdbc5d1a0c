"""The NumPy back end: expressions become one straight-line Python function of NumPy calls."""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from mapfit.graph.backends.base import Compiled
from mapfit.graph.backends.sharing import with_shared_exponentials, with_shared_powers, without_idle_calls
from mapfit.graph.backends.stencils import with_differences_written
from mapfit.graph.expression.algebra import FUNCTIONS, factors_of, terms_of
from mapfit.graph.expression.node import Node, walk
from mapfit.graph.expression.scalar_ops import vectorised

# Python's own compiler recurses once for each operator in a line.
_TERMS_PER_LINE = 100
_POWERS = {
    0.5: "sqrt({0})",
    1.0: "{0}",
    1.5: "({0}*sqrt({0}))",
    2.0: "({0}*{0})",
    2.5: "({0}*{0}*sqrt({0}))",
    3.0: "({0}*{0}*{0})",
    4.0: "square({0}*{0})",
}


def _function(x: Node) -> Callable:
    if x.op == "scalar_op":
        return vectorised(x.scalar_op)
    function = FUNCTIONS[x.op].value
    return function if x.payload is None else partial(function, x.payload)


def _sum(x: Node, names: dict[Node, str]) -> str:
    offset, terms = terms_of(x)
    # What is the same in every row comes first, so that it is combined before it meets an array.
    terms.sort(key=lambda pair: (pair[0].rows, pair[1] < 0))
    pieces = [f"+{offset!r}"] if offset else []
    for term, weight in terms:
        factor = "" if abs(weight) == 1 else f"{abs(weight)!r}*"
        pieces.append(f"{'-' if weight < 0 else '+'}{factor}{names[term]}")
    groups = [pieces[i : i + _TERMS_PER_LINE] for i in range(0, len(pieces), _TERMS_PER_LINE)]
    return "+".join(f"({''.join(group).removeprefix('+')})" for group in groups)


def _product(x: Node, names: dict[Node, str], absorbers: Collection[Node]) -> str:
    """A zero in a factor that is among the `absorbers` makes the product zero, whatever the rest is."""
    text = "1.0"
    absorbing = []
    for base, power in sorted(factors_of(x), key=lambda pair: (pair[0].rows, pair[1] < 0)):
        raised = _POWERS.get(abs(power), f"{{0}}**{abs(power)!r}").format(names[base])
        text += f"{'/' if power < 0 else '*'}{raised}"
        if base in absorbers:
            absorbing.append(f"({raised}==0)" if power > 0 else f"isinf({raised})")
    text = text.removeprefix("1.0*")
    return f"where({'|'.join(absorbing)}, 0.0, {text})[()]" if absorbing else text


@lru_cache(maxsize=512)
def generate(inputs: tuple[Node, ...], outputs: tuple[Node, ...], keep_zeros: Node | None = None) -> Compiled:
    """Write and load the function that `Backend.compile` describes. Equal requests share one function."""
    scope: dict[str, Any] = {
        "inf": np.inf,
        "nan": np.nan,
        "sqrt": np.sqrt,
        "square": np.square,
        "where": np.where,
        "isinf": np.isinf,
    }
    names = {x: f"i{i}" for i, x in enumerate(inputs)}
    outputs = tuple(with_differences_written(outputs, names))
    if keep_zeros is None:
        outputs = tuple(with_shared_powers(with_shared_exponentials(without_idle_calls(outputs, names), names), names))
    steps = [x for x in walk(outputs, stop=names.__contains__) if x not in names]
    in_value = set(walk([keep_zeros] if keep_zeros else []))
    last_use = {arg: x for x in steps for arg in x.args}
    lines = [f"def kernel({', '.join(f'i{i}' for i in range(len(inputs)))}):"]
    spare: list[str] = []
    for i, x in enumerate(steps):
        if x.op == "constant":
            names[x] = f"c{i}"
            scope[names[x]] = np.float64(x.value)
            continue
        if x.op == "add":
            text = _sum(x, names)
        elif x.op == "mul":
            absorbers = []
            if keep_zeros is not None:
                absorbers = [base for base in x.args if x not in in_value or not base.varies]
            text = _product(x, names, absorbers)
        else:
            scope[f"f{i}"] = _function(x)
            text = f"f{i}({', '.join(names[arg] for arg in x.args)})"
        # Reusing a name frees its array, which keeps a block's working set in the processor's cache.
        finished = (arg for arg in dict.fromkeys(x.args) if last_use[arg] is x and arg not in outputs)
        spare.extend(names[arg] for arg in finished if names[arg].startswith("v"))
        names[x] = spare.pop() if spare else f"v{i}"
        lines.append(f"    {names[x]} = {text}")
    lines.append(f"    return ({''.join(names[x] + ', ' for x in outputs)})")
    exec("\n".join(lines), scope)  # the source holds generated names and numbers only, never a user's text
    return scope["kernel"]


class NumpyBackend:
    """The `Backend` that needs no compiler, and can run every operation."""

    def compile(self, inputs: tuple[Node, ...], outputs: tuple[Node, ...], keep_zeros: Node | None = None) -> Compiled:
        """See `Backend.compile`."""
        return generate(inputs, outputs, keep_zeros)


NUMPY = NumpyBackend()


def evaluate_on_data(x: Node, data: Sequence[Any]) -> Any:
    """The value of an expression that does not move with the parameters."""
    if x.op == "data":
        return data[x.slot]
    if x.op == "constant":
        return np.float64(x.value)
    slots = tuple(leaf for leaf in walk([x]) if leaf.op == "data")
    with np.errstate(all="ignore"):
        return generate(slots, (x,))(*(data[slot.slot] for slot in slots))[0]
