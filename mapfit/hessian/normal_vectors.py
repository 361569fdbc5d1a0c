"""A sum over normal vectors with one covariance, at many points at once, with its expected information.

For n residuals r with the covariance K, let P = inv(K), and let D be the derivatives of the means. Then

    gradient = sum(r'P D) + tr((P S P - n P) dK) / 2,   where S = sum(r r')
    information = sum(D'P D) + n tr(P dK P dK) / 2

That needs no second derivative of the model, and is never indefinite.
"""

import math
from functools import lru_cache, reduce
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from mapfit.graph.expression.node import Node, input_slot, walk
from mapfit.graph.expression.polynomials import bent_arguments
from mapfit.graph.tracing.program import Address, Linear, OpStage, RowStage, in_rows
from mapfit.hessian.design import as_slice
from mapfit.hessian.factors import factor_stage
from mapfit.hessian.function import Function
from mapfit.hessian.gaussian_form import covariance_order, layout_of_crosses, packed_places
from mapfit.hessian.kernels import Request
from mapfit.numerics.dense_cholesky import triangle

# The information takes the square of the number of crosses, which beyond this costs more than exact Hessians would.
MOST_CROSSES = 1000


class Slopes:
    """A function's elements and their first derivatives at many points, on the branch of the point `generic`.

    The derivatives are those of the `rows` in the parameters at `columns`, which are all that are not zero there.
    """

    def __init__(self, function: Function, generic: np.ndarray) -> None:
        self._function = function
        self.columns, self.rows = function.jacobian(generic).T.nonzero()
        self._used, self._starts = np.unique(self.columns, return_index=True)
        self._count = len(generic)
        if function.is_single_stage:
            last = function.last
            self._kernel = last.kernel(function.tape(generic), Request(last.form, 1))
            self._data = [last.column(x) for x in self._kernel.columns]
            designs = last.designs(self._count)
            self._entries = [design[self.rows % len(design), self.columns] for design in designs]

    def at(self, thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The elements (m, size) and the derivatives (m, len(rows)), at the points (m, p)."""
        function = self._function
        values, slopes = np.empty((len(thetas), function.size)), np.zeros((len(thetas), len(self.rows)))
        if not function.is_single_stage:
            for i, tape in enumerate(map(function.tape, thetas)):
                values[i] = function.last.values(tape)
                slopes[i] = function.last.jacobian(tape)[self.rows, self.columns]
            return values, slopes
        predictors = (reduce(np.add, [part.times(thetas.T) for part in parts]) for parts in function.last.parts)
        outputs = self._kernel.function(*(x.T.reshape(len(thetas), -1) for x in predictors), *self._data)
        values[:] = outputs[0]
        for position, i in self._kernel.first:
            output = outputs[position]
            by_row = np.ndim(output) and output.shape[-1] > 1
            slopes += (output.take(self.rows, axis=-1) if by_row else output) * self._entries[i]
        return values, slopes

    def summed(self, by_derivative: np.ndarray) -> np.ndarray:
        """The sums (m, p), by parameter, of a number for each derivative."""
        sums = np.zeros((len(by_derivative), self._count))
        if len(self._used):
            sums[:, self._used] = np.add.reduceat(by_derivative, self._starts, axis=1)
        return sums


class Scores(NamedTuple):
    """At m points: the `values` up to a constant, the `gradients` (m, p), and the `information` (m, p, p).

    Two points that are only relabellings have the same `rows`, (m, r), which are weighted to be in standard errors.
    """

    values: np.ndarray
    gradients: np.ndarray
    information: np.ndarray
    rows: np.ndarray


class NormalVectors:
    """The sum of a function that `has_normal_vectors`, from its shortest form. `generic` is as for `Slopes`."""

    def __init__(self, function: Function, generic: np.ndarray) -> None:
        short = function.shortest
        form = short.program[-2]
        assert isinstance(form, OpStage)
        entries, self._values, self._means = form.inputs
        self.count, self._weight = function.size, function.size / short.size
        self._order, width = covariance_order(form), len(generic)
        self._entries = Slopes(_at_address(short, entries), generic)
        moved = self._entries.columns * entries.columns.size + self._entries.rows
        self._crosses = layout_of_crosses(moved.tobytes(), self._order, width)
        self.is_affordable = len(self._crosses.units) <= MOST_CROSSES
        used = np.unique(self._entries.columns)
        self._of_covariance, self._owners = _square(used), self._crosses.owners[used]
        self.locations = np.zeros(0, int)  # the parameters that the means read
        if isinstance(self._means, Address):
            shape = self._order, self._means.columns.shape[1]
            whole = Address(self._means.source, np.broadcast_to(self._means.columns, shape))
            self._of_means = Slopes(_at_address(short, whole), generic)
            self.locations, self._places = np.unique(self._of_means.columns, return_inverse=True)
            self._among_means = _square(self.locations)

    def at(self, thetas: np.ndarray) -> Scores:
        """At the points (m, p). The value is NaN where the covariance is not positive definite."""
        k, count = self._order, len(thetas)
        entries, changes = self._entries.at(thetas)
        precisions, log_determinants = _inverses(entries, k)
        means = self._means
        if isinstance(means, Address):
            means, slopes = self._of_means.at(thetas)
            means = means.reshape(count, k, -1)
        residuals = self._values - means
        scaled = precisions @ residuals
        rows = -((scaled * residuals).sum(axis=1) + log_determinants[:, None]) / 2
        adjoints = self._weight * scaled @ scaled.mT - self.count * precisions
        adjoints = adjoints.reshape(count, -1).take(_in_the_whole(k), axis=1)
        adjoints[:, packed_places(k, whole=False)] /= 2
        gradients = self._entries.summed(adjoints.take(self._entries.rows, axis=1) * changes)
        information = np.zeros((*thetas.shape, thetas.shape[1]))
        information[:, *self._of_covariance] = self._information(precisions, changes)
        if len(self.locations):
            design = np.zeros((count, means[0].size, len(self.locations)))
            design[:, self._of_means.rows, self._places] = slopes
            totals = scaled.reshape(*means.shape, -1).sum(axis=-1).reshape(count, 1, -1)
            gradients[:, self.locations] += self._weight * (totals @ design)[:, 0]
            weighted = (precisions @ design.reshape(count, k, -1)).reshape(design.shape)
            information[:, *self._among_means] += self.count / means.shape[2] * design.mT @ weighted
        return Scores(self._weight * rows.sum(axis=1), gradients, information, math.sqrt(self._weight) * rows)

    def lack_of_fit(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """That of the means, and the k ratios of the residuals' variances to the model's: the eigenvalues of P S / n.

        The first is what the sum of r'P r would lose, over n, if every response were regressed on all the predictors.
        A mean that all share has only a constant. Otherwise the predictors span all but the last k of the few vectors.
        """
        lower = lapack.dpotrf(triangle(self._entries.at(theta[None])[0][0], self._order), lower=True)[0]
        means = self._means
        if isinstance(means, Address):
            means = self._of_means.at(theta[None])[0].reshape(self._order, -1)
        whitened = lapack.dtrtrs(lower, self._values - means, lower=True)[0]
        ratios = np.linalg.eigvalsh(whitened @ whitened.T) / whitened.shape[1]
        if not len(self.locations):
            return 0.0, ratios
        explained = whitened.mean(axis=1) if means.shape[1] == 1 else whitened[:, : -self._order]
        return float(np.vdot(explained, explained)) / means.shape[1], ratios

    def _information(self, precisions: np.ndarray, changes: np.ndarray) -> np.ndarray:
        """Two crosses e u' + u e' and f v' + v f' give n (e'P f u'P v + e'P v u'P f)."""
        units, arms = self._crosses.units, self._crosses.arms(changes)
        scaled = precisions @ arms
        mixed = scaled.take(units, axis=1)
        pairs = precisions.take(units, axis=1).take(units, axis=2) * (arms.mT @ scaled) + mixed * mixed.mT
        return self.count * (pairs if len(self._owners) == len(units) else self._owners @ pairs @ self._owners.T)


def has_normal_vectors(function: Function) -> bool:
    """Whether its form shows that its sum is that of many normal vectors with one covariance, and smooth."""
    short = function.shortest
    if short is function or short.has_nonsmooth_rows:
        return False
    *earlier, _, last = short.program
    assert isinstance(last, RowStage)
    x = last.expression
    is_normal = x.op == "add" and x.weights == (-0.5, -0.5) and all(arg.op == "input" for arg in x.args)
    reads_the_form = [(y.source, y.matrix is None) for y in last.inputs]
    is_normal &= sorted(reads_the_form) == [(len(earlier) + 1, False), (len(earlier) + 1, True)]
    return is_normal and all(isinstance(stage, RowStage) or factor_stage(stage) for stage in earlier)


def has_curves(function: Function) -> bool:
    """Whether parameters meet data inside something that is no polynomial, as a range does in exp(-distance / range).

    Such a function can be level around one maximum and matter elsewhere.
    """
    program = function.shortest.program[:-2]
    for stage in program:
        if isinstance(stage, RowStage):
            for x in _within_functions(stage.expression):
                if x.op == "data" or not _picks_parameters(stage.inputs[x.slot]):
                    return True
    return False


def _picks_parameters(x: Linear) -> bool:
    if x.source or x.matrix is None:
        return not x.source
    return not ((x.matrix != 0) != (x.matrix == 1)).sum()


@lru_cache(maxsize=256)
def _within_functions(expression: Node) -> tuple[Node, ...]:
    """The leaves under each part that is not a polynomial in its own arguments that vary."""
    bent = [part for x in walk([expression]) for part in bent_arguments(x, attrgetter("varies"))]
    return tuple(x for x in walk(bent) if x.op in ("data", "input"))


def _square(positions: np.ndarray) -> tuple:
    """The index of the rows and the columns at these positions."""
    where = as_slice(positions)
    return (where, where) if isinstance(where, slice) else np.ix_(positions, positions)


def _at_address(function: Function, address: Address) -> Function:
    """The elements at an address among a function's stages."""
    source, columns = address.source, address.columns.ravel()
    if not source:
        used, places = np.unique(columns, return_inverse=True)
        picks = Linear(0, used, np.eye(len(used))[places])
        return Function((RowStage(len(columns), input_slot(0, rows=True), (), (), (picks,)),))
    stage = function.program[source - 1]
    assert isinstance(stage, RowStage)
    earlier = function.program[: source - 1] if any(x.source for x in stage.inputs) else ()
    return Function((*earlier, stage if np.array_equal(columns, range(stage.size)) else in_rows(stage, columns)))


@lru_cache(maxsize=16)
def _in_the_whole(size: int) -> np.ndarray:
    """The flat positions of the packed entries."""
    return np.ravel_multi_index(np.triu_indices(size), (size, size))


def _inverses(entries: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The inverses (m, k, k) and log determinants (m,) of packed matrices, or NaN. NumPy's fail for all if for one."""
    roots = np.full((len(entries), size, size), np.nan)
    for root, packed in zip(roots, entries, strict=True):
        lower, failed = lapack.dpotrf(lapack.dtpttr(size, packed, "L")[0], lower=True, overwrite_a=True)
        if not failed:
            root[:] = lapack.dtrtri(lower, lower=True, overwrite_c=True)[0]
    return roots.mT @ roots, -2 * np.log(roots.diagonal(axis1=1, axis2=2)).sum(axis=1)
