"""A whole density of a few parameters as one native call, for a search that evaluates it at thousands of points.

Each predictor is written out as eta_i = sum_a X_ia theta_a, so that a row adds straight to the sums

    gradient_a = sum_i f_i X_ia,    Hessian_ab = sum_ij X_ia f_ij X_jb.
"""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from mapfit.graph.backends.numpy import NUMPY
from mapfit.graph.backends.point_loop import PointLoop, Summand, Tables
from mapfit.hessian.density import JointDensity, Term
from mapfit.hessian.kernels import Kernel, Request, compile_kernel
from mapfit.hessian.predictors import Form
from mapfit.optimize.objective import Evaluation

# The code grows with the square of the parameters that a row reads. Beyond so many, the compiler would be a wait.
MOST_PARAMETERS = 24
# One call runs on one core, where NumPy would share the blocks of a longer term among several.
MOST_ROWS = 32_768
# So many single points that are left to NumPy repay the compiling of loops that keep zeros.
MOST_FAILURES = 50


class _Shape(NamedTuple):
    """A term without its data: its `form`, and for each predictor the parameter that it is, or those that it sums."""

    form: Form
    predictors: tuple[int | tuple[int, ...], ...]


class _Code(NamedTuple):
    """The `loop` that adds up the `kernels` of all the terms."""

    loop: PointLoop
    kernels: tuple[Kernel, ...]


class CompiledDensity:
    """The sum of single-stage `terms` of so many parameters. Raises NotImplementedError if it has no native form."""

    def __init__(self, terms: Sequence[Term], size: int) -> None:
        self._terms = terms
        self._size = size
        self._shapes, self._designs = zip(*(_laid_out(term, size) for term in terms), strict=True)
        self._sums_parameters = any(isinstance(x, tuple) and len(x) > 1 for s in self._shapes for x in s.predictors)
        self._places = _places_of_the_hessian(size)
        self._values = self._bound(0, False)
        self._derivatives = self._bound(2, False)
        self._keeps_zeros = False
        self._failures = 0

    def _keep_zeros(self) -> None:
        """From now on zero times infinity is zero, as for a dose of 0. Such loops are slower."""
        self._keeps_zeros = True
        self._values = self._bound(0, True)
        self._derivatives = self._bound(2, True)

    def _bound(self, order: int, keep_zeros: bool) -> partial[np.ndarray]:
        """From points (m, p) to their sums: the value, and at order 2 the gradient and a triangle of the Hessian."""
        code = _code(self._shapes, self._size, order, keep_zeros)
        if code is None:
            raise NotImplementedError("a term has no native form")
        tables = [
            [*design, *map(term.function.last.column, kernel.columns), term.counts]
            for term, design, kernel in zip(self._terms, self._designs, code.kernels, strict=True)
        ]
        return partial(code.loop, Tables(tables))

    def evaluate(self, theta: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation | None:
        """As `LogDensity.evaluate`, or None if NumPy's rows may have a better answer.

        They do for a `basis` that is applied to nearly collinear columns, and wherever zero has met infinity.
        """
        if basis is not None and self._sums_parameters:
            return None
        sums = (self._derivatives if order else self._values)(theta[None])[0]
        value = float(sums[0])
        if not math.isfinite(np.add.reduce(sums) if order else value):
            self._failures += 1
            if self._failures > MOST_FAILURES and not self._keeps_zeros:
                self._keep_zeros()
                return None
            if math.isfinite(value) or not self._keeps_zeros:
                return None
        if order < 2:
            return Evaluation(value, sums[1 : self._size + 1] if order else None)
        hessian = sums[self._places]
        return Evaluation(value, sums[1 : self._size + 1], hessian if basis is None else basis.T @ hessian @ basis)

    def values(self, thetas: np.ndarray) -> np.ndarray:
        """The values (m,) at the points (m, p). One that is infinite may come out as NaN."""
        return self._values(thetas)[:, 0]

    def derivatives(self, thetas: np.ndarray, moving: np.ndarray) -> list[np.ndarray]:
        """The values (m,), and the gradients (m, k) and Hessians (m, k, k) in the positions `moving` (k,)."""
        sums = self._derivatives(thetas)
        values, hessians = sums[:, 0], sums[:, self._places[moving[:, None], moving]]
        if not self._keeps_zeros and not np.isfinite(hessians.sum()):
            has_derivatives = np.isfinite(hessians[np.isfinite(values)]).all(axis=(1, 2))
            if 2 * has_derivatives.sum() < len(has_derivatives):
                self._keep_zeros()
                return self.derivatives(thetas, moving)
        return [values, sums[:, 1 + moving], hessians]


def compiled(density: JointDensity) -> CompiledDensity | None:
    """The density in native code, or None if it has none, or is too large to gain by that."""
    size = len(density.bounds.lower)
    terms = [term for term in density.terms if term.function.size]
    if not terms or size > MOST_PARAMETERS or density.longest_term > MOST_ROWS:
        return None
    if not all(term.function.is_single_stage for term in terms):
        return None
    try:
        return CompiledDensity(terms, size)
    except NotImplementedError:
        return None


def _laid_out(term: Term, size: int) -> tuple[_Shape, list[np.ndarray]]:
    """A term's shape, and the columns X_ia of its predictors that are sums, in the same order."""
    rows = term.function.last
    predictors: list[int | tuple[int, ...]] = []
    columns = []
    for parts, design in zip(rows.parts, rows.designs(size), strict=True):
        if parts[0].is_a_parameter:
            predictors.append(parts[0].first)
            continue
        used = np.flatnonzero(design.any(axis=0))
        predictors.append(tuple(used.tolist()))
        columns += list(np.broadcast_to(design, (rows.size, size)).T[used])
    return _Shape(rows.form, tuple(predictors)), columns


@lru_cache(maxsize=MOST_PARAMETERS)
def _places_of_the_hessian(size: int) -> np.ndarray:
    """The position of each element (p, p) among the sums."""
    rows, columns = np.triu_indices(size)
    places = np.empty((size, size), int)
    places[rows, columns] = places[columns, rows] = 1 + size + np.arange(len(rows))
    return places


@lru_cache(maxsize=128)
def _code(shapes: tuple[_Shape, ...], size: int, order: int, keep_zeros: bool) -> _Code | None:
    """The code of order 0 or 2, or None if there is none."""
    requests = (Request(x.form.with_every_branch, order, "factored") for x in shapes)  # as `Rows` has made already
    kernels = tuple(compile_kernel(request, (), keep_zeros, NUMPY) for request in requests)
    summands = []
    for shape, kernel in zip(shapes, kernels, strict=True):
        columns = sum(len(x) for x in shape.predictors if isinstance(x, tuple)) + len(kernel.columns)
        summands.append(Summand(partial(_summands, shape, kernel, keep_zeros), columns))
    try:
        return _Code(PointLoop(summands, size, (size + 1) * (size + 2) // 2 if order else 1), kernels)
    except NotImplementedError:
        return None


def _summands(
    shape: _Shape, kernel: Kernel, keep_zeros: bool, theta: Sequence[Any], row: Sequence[Any]
) -> dict[int, Any]:
    """What a row adds to each sum. It has the columns of the predictors, and then the kernel's."""
    columns = iter(row)
    designs = [{a: next(columns) for a in x} if isinstance(x, tuple) else {x: None} for x in shape.predictors]

    def add(sums: dict[int, Any], position: int, derivative: Any, entry: Any) -> None:
        term = derivative if entry is None else derivative * entry
        if keep_zeros and entry is not None:
            term = np.where(entry == 0, 0.0, term)
        sums[position] = sums[position] + term if position in sums else term

    predictors = [
        sum((theta[a] * entry for a, entry in design.items()), np.float64(0)) if isinstance(x, tuple) else theta[x]
        for x, design in zip(shape.predictors, designs, strict=True)
    ]
    outputs = kernel.expanded(kernel.function(*predictors, *columns))
    sums = {0: outputs[0]}
    for position, i in kernel.first:
        for a, entry in designs[i].items():
            add(sums, 1 + a, outputs[position], entry)
    halves: list[dict[int, Any]] = [{} for _ in designs]  # for each i, and by b, the sum over j of f_ij X_jb
    for position, one, other in kernel.second:
        for i, j in dict.fromkeys([(one, other), (other, one)]):
            for b, entry in designs[j].items():
                if b >= min(designs[i], default=len(theta)):
                    add(halves[i], b, outputs[position], entry)
    places = _places_of_the_hessian(len(theta))
    for design, half in zip(designs, halves, strict=True):
        for a, entry in design.items():
            for b in (b for b in half if b >= a):
                add(sums, int(places[a, b]), half[b], entry)
    return sums
