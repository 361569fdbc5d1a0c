"""From a `Request` for a row's derivatives to a `Kernel` that computes them. No data is seen here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from itertools import chain
from operator import or_
from typing import Any, Literal, NamedTuple

from mapfit.graph.backends.base import Backend, Compiled
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.derivatives import Derivative, is_differenced, pullback, with_short_products
from mapfit.graph.expression.node import NAN, ONE, ZERO, Node, data_slot, input_slot, node, walk
from mapfit.hessian.predictors import Form, Key, Partials
from mapfit.hessian.summation import Summation, split_support

# Forward mode costs a pass through an expression for each predictor, and reverse mode about this many in all.
REVERSE_PASSES = 4
# The code for more second derivatives than this, of all of an expression's operations, takes about a second to write.
MOST_PAIRS = 10_000


class Request(NamedTuple):
    """What a kernel is to compute from a row's value f, as a function of its predictors.

    `derivatives` lists the keys wanted, or is an order, 0 to 2, which stands for all of them up to it. `output` is

    - "rows": each of those derivatives, in each row. The value is NaN where the form is not valid.
    - "factored": the same, each as ``offset + factor * row``, so that what the rows share is applied to their sum. The
      outputs are all the rows, then the factors, then the offsets. Keys that have the same row give the same array.
    - "contracted": given weights w_key for each row, the first derivatives of the sum over keys of w_key f_key.
    - "directional": given a tangent t_j of each predictor, the value, each first derivative f_i, and under the key
      (i, i) its change, the sum over j of f_ij t_j.
    - "sums": whether all rows are valid, and then each derivative under `summation`. One in a predictor that
      differs by row is only weighted, since its design matrix is still to be applied.
    """

    form: Form
    derivatives: int | tuple[Key, ...]
    output: Literal["rows", "factored", "contracted", "directional", "sums"] = "rows"
    summation: Summation | None = None


@dataclass(frozen=True, eq=False)
class Kernel:
    """`function` maps the predictors, any weights or tangents, and the values of `columns`, to the outputs.

    `keys` names the outputs. A derivative that is always zero is left out.
    """

    function: Compiled
    columns: tuple[Node, ...]  # expressions of the data alone, each computed once, ahead of any pass
    keys: tuple[Key, ...]
    differenced: bool  # whether some operation has no derivative rule

    def expanded(self, outputs: Sequence[Any]) -> list[Any]:
        """The derivative in each row for each key, from the `outputs` of a "factored" kernel."""
        count = len(self.keys)
        derivatives = []
        for row, factor, offset in zip(outputs[:count], outputs[count : 2 * count], outputs[2 * count :], strict=True):
            scaled = row if isinstance(factor, float) and factor == 1 else factor * row
            derivatives.append(scaled if isinstance(offset, float) and offset == 0 else offset + scaled)
        return derivatives

    @cached_property
    def first(self) -> tuple[tuple[int, int], ...]:
        """For each first derivative, its position among the outputs, and its predictor."""
        return tuple((position, key[0]) for position, key in enumerate(self.keys) if len(key) == 1)

    @cached_property
    def second(self) -> tuple[tuple[int, int, int], ...]:
        """For each second derivative, its position among the outputs, and its two predictors."""
        return tuple((position, key[0], key[1]) for position, key in enumerate(self.keys) if len(key) == 2)

    @cached_property
    def curved(self) -> frozenset[int]:
        """The predictors that appear in a second derivative."""
        return frozenset(predictor for _, i, j in self.second for predictor in (i, j))


@lru_cache(maxsize=1024)
def compile_kernel(request: Request, branches: tuple[bool, ...], keep_zeros: bool, backend: Backend) -> Kernel:
    """The kernel for one setting of the form's branches. With `keep_zeros`, zero times infinity is zero in it."""
    form = request.form
    expression, valid = form.on_branch(branches)
    in_reverse = request.output == "directional" and has_too_many_pairs(form)
    if in_reverse:
        expression = with_short_products(expression)
    weights: tuple[Node, ...] = ()
    if request.output == "sums":
        by_key, all_valid = _sums(request, expression, valid)
        outputs = (all_valid, *by_key.values())
        columns = _constant_parts(outputs)
    else:
        if request.output == "contracted":
            by_key, weights = _contracted(request, expression, keep_zeros)
        elif in_reverse:
            by_key = {(): a.switch(valid, expression, NAN), **_in_reverse(form, expression)}
        else:
            by_key = _derivatives(form, expression, request.derivatives)
            if () in by_key:
                by_key[()] = a.switch(valid, expression, NAN)
        if request.output == "directional":
            weights = tuple(input_slot(("tangent", i), rows=True) for i in range(len(form.nodes)))
            change = Derivative(dict(zip(form.nodes, weights, strict=True)))
            by_key |= {key * 2: change(x) for key, x in by_key.items() if key and change(x) is not ZERO}
        outputs = tuple(by_key.values())
        if request.output == "factored":
            # A product that keeps zeros must stay whole.
            split = [(x, ONE, ZERO) if keep_zeros else _factored(x, _by_row(form, key)) for key, x in by_key.items()]
            outputs = tuple(chain(*zip(*split, strict=True)))
        columns = _data_columns(outputs, weights)
    function = backend.compile((*form.nodes, *weights, *columns), outputs, expression if keep_zeros else None)
    return Kernel(function, columns, tuple(by_key), is_differenced(outputs))


@lru_cache(maxsize=256)
def has_too_many_pairs(form: Form) -> bool:
    """Whether the code for each pair of predictors would be a wait, since many nodes each read many of them."""
    if len(form.nodes) <= REVERSE_PASSES:
        return False
    read = {x: 1 << i for i, x in enumerate(form.nodes)}  # a bit for each predictor
    pairs = 0
    for x in walk([form.expression]):
        if x.varies and not x.boolean and x not in read:
            read[x] = reduce(or_, (read.get(arg, 0) for arg in x.args), 0)
            operations = {"add": 0, "mul": len(x.args) - 1}.get(x.op, 1)
            pairs += operations * math.comb(read[x].bit_count() + 1, 2)
    return pairs > MOST_PAIRS


def _in_reverse(form: Form, expression: Node) -> dict[Key, Node]:
    """The first derivatives that can be other than zero, from one reverse pass."""
    return {(i,): x for i, x in enumerate(pullback([expression], [ONE], form.nodes)) if x is not ZERO}


def _derivatives(form: Form, expression: Node, wanted: int | tuple[Key, ...]) -> dict[Key, Node]:
    """The derivatives that are wanted and can be other than zero. For an order, a pair (i, j) has i <= j."""
    partials = Partials(form, expression)
    keys: list[Key] = []
    if isinstance(wanted, tuple):
        keys += wanted
    else:
        keys.append(())
        if wanted > 0:
            used = [i for i in range(len(form.predictors)) if partials.of((i,)) is not ZERO]
            keys += [(i,) for i in used]
            if wanted > 1:
                keys += [(i, j) for i in used for j in used if j >= i]
    found = {key: partials.of(key) for key in keys}
    return {key: x for key, x in found.items() if x is not ZERO or key == ()}


def _by_row(form: Form, key: Key) -> bool:
    """Whether a derivative is in a predictor that differs by row, so that it meets a design matrix."""
    return any(form.nodes[i].rows for i in key)


def _factored(x: Node, by_row: bool) -> tuple[Node, Node, Node]:
    """The row, the factor and the offset of `x`. One that is wanted `by_row` has no offset.

    Terms that differ by row in different ways stay together, since their sums would cancel with a loss of digits.
    """
    if not x.rows:
        return ONE, x, ZERO
    number, terms = a.terms_of(x)
    offset = a.combination([(term, weight) for term, weight in terms if not term.rows], number)
    rows = [(term, weight) for term, weight in terms if term.rows]
    if len(rows) > 1 or (by_row and offset is not ZERO):
        return x, ONE, ZERO
    [(term, weight)] = rows
    shared = [(base, power) for base, power in a.factors_of(term) if not base.rows]
    row = a.product([(base, power) for base, power in a.factors_of(term) if base.rows]) if shared else term
    return (x, ONE, ZERO) if row.boolean else (row, a.scale(a.product(shared), weight), offset)


def _contracted(request: Request, expression: Node, keep_zeros: bool) -> tuple[dict[Key, Node], tuple[Node, ...]]:
    """The first derivatives of the contraction, and the slots of its weights.

    Reverse mode lets in the NaN of a branch that is not taken, so the second try that follows a NaN goes forward.
    """
    form, keys = request.form, request.derivatives
    assert isinstance(keys, tuple)
    partials = Partials(form, expression)
    weights = tuple(data_slot(-1 - i, finite=True) for i in range(len(keys)))  # numbers that no data column has
    contraction = a.add(*map(a.multiply, weights, map(partials.of, keys)))
    if len(form.predictors) > REVERSE_PASSES and not keep_zeros:
        return _in_reverse(form, contraction), weights
    return _derivatives(form, contraction, tuple((i,) for i in range(len(form.predictors)))), weights


def _sums(request: Request, expression: Node, valid: Node) -> tuple[dict[Key, Node], Node]:
    """The summed derivatives, and the condition that every row is valid and in its support."""
    form, summation = request.form, request.summation
    assert summation is not None
    expression, conditions = split_support(expression)
    valid = a.connect("and", valid, *conditions)
    by_key = {}
    for key, derivative in _derivatives(form, expression, request.derivatives).items():
        by_key[key] = summation.weigh(derivative) if _by_row(form, key) else summation.total(derivative)
    return by_key, node("all", (valid,)) if valid.rows else valid


def _data_columns(outputs: Sequence[Node], weights: Sequence[Node]) -> tuple[Node, ...]:
    """The largest parts that differ by row, and depend on neither the parameters nor the `weights`."""
    varying = set(weights)
    for x in walk(outputs):
        if x.varies or not varying.isdisjoint(x.args):
            varying.add(x)
    return tuple(x for x in walk(outputs, stop=lambda x: x not in varying) if x.rows and x not in varying)


def _constant_parts(outputs: Sequence[Node]) -> tuple[Node, ...]:
    """The largest parts that do not depend on the parameters, among them sums of the data."""
    return tuple(x for x in walk(outputs, stop=lambda x: not x.varies) if not x.varies and x.op != "constant")
