"""One draw of a multivariate normal or t, such as a Gaussian process, at other inputs given that draw."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky

from mapfit.compat.pymc import elliptical_parts
from mapfit.errors import ModelError
from mapfit.graph.expression.scalar_ops import scalar_op_of
from mapfit.graph.rewrite import copy_graph
from mapfit.graph.tracing.folding import core_op_of, is_matmul
from mapfit.model.usage import sources
from mapfit.predict.predictive import Predictive

# New rows are taken in blocks of at least this many, so that the work is linear in their number.
BLOCK_ROWS = 256
# Two ways to compute one covariance agree to this share of its largest element.
SAME_COVARIANCE = 1e-6


def location_scale(nu: Variable | None, mean: Variable, variance: Variable) -> Variable:
    """A univariate normal, or a t if there are degrees of freedom `nu`, whose squared scale is `variance`."""
    sigma = pt.sqrt(variance)
    return pm.Normal.dist(mean, sigma) if nu is None else pm.StudentT.dist(nu, mu=mean, sigma=sigma)


def given_earlier(rv: Variable, values: Variable) -> Variable:
    """The distribution of each element of a multivariate normal or t, given the `values` of those before it.

    With the covariance L L' and z = L^-1 (y - mu), element k has the mean y_k - L_kk z_k and the scale L_kk. A t
    gains a degree of freedom with each element, and its squared scale the factor (nu + sum_{j<k} z_j^2) / (nu + k).
    """
    parts = elliptical_parts(rv)
    assert parts is not None
    nu, mean, covariance = parts
    factor = pt.linalg.cholesky(covariance)
    scales = pt.diagonal(factor, axis1=-2, axis2=-1)
    z = pt.linalg.solve_triangular(factor, values - mean, lower=True, b_ndim=1)
    if nu is None:
        return location_scale(None, values - scales * z, scales**2)
    degrees = nu[..., None] + pt.arange(z.shape[-1])
    inflation = (nu[..., None] + pt.cumsum(z**2, axis=-1) - z**2) / degrees
    return location_scale(degrees, values - scales * z, scales**2 * inflation)


def _addends(matrix: Variable) -> list[Variable]:
    """Matrices that add up to this one, as far as its graph shows them."""
    if matrix.owner is None:
        return [matrix]
    op, inputs = scalar_op_of(matrix.owner.op), matrix.owner.inputs
    if isinstance(op, ps.Add):
        return [addend for x in inputs for addend in _addends(x)]
    whole = [x for x in inputs if not all(getattr(x.type, "broadcastable", ()))]
    if isinstance(op, ps.Mul) and len(whole) == 1:
        return [pt.mul(addend, *(x for x in inputs if x is not whole[0])) for addend in _addends(whole[0])]
    if is_matmul(op) and inputs[0].owner is not None and isinstance(core_op_of(inputs[0].owner.op), Cholesky):
        transposed = inputs[1].owner
        if transposed is not None and transposed.inputs == [inputs[0]]:
            return _addends(inputs[0].owner.inputs[0])
    return [matrix]


def _without_broadcast(mean: Variable) -> Variable:
    """The mean as the user gave it. PyMC broadcasts it against a column of the covariance."""
    while mean.owner is not None and isinstance(scalar_op_of(mean.owner.op), ps.Second):
        mean = mean.owner.inputs[1]
    return mean


@dataclass(frozen=True, eq=False)
class Kriging:
    """A response that is one vector y, with the mean mu and the covariance K = S + D, where the noise D is diagonal.

    New rows have the covariance C with the fitted ones and the variance s, both from the signal S. Given y, their
    signal has (Rasmussen and Williams 2006, Gaussian Processes for Machine Learning, chapter 2)

        mean = mu_new + C K^-1 (y - mu),    variance = s - diag(C K^-1 C')

    A t has nu + n degrees of freedom, and the factor (nu + (y - mu)' K^-1 (y - mu)) / (nu + n) on its variances.
    `old` is the response in the fitted rows, and `new` in the rows to predict.
    """

    old: Predictive
    new: Predictive
    nu: Variable | None
    mean: Variable
    covariance: Variable

    @cached_property
    def _changed(self) -> set[Variable]:
        """The inputs that have new values."""
        return {x for x, value in self.old.problem.data.items() if value is not self.new.problem.data[x]}

    def _value(self, graph: Variable) -> np.ndarray:
        return self.new.distribution.evaluate(graph, self.new.inputs)

    def _as_fitted(self, graph: Variable) -> Variable:
        return copy_graph([graph], {x: pt.as_tensor(self.old.problem.data[x]) for x in self._changed})[0]

    @cached_property
    def _split(self) -> tuple[list[Variable], list[Variable]]:
        """The addends of the signal, and those of the noise."""
        signal: list[Variable] = []
        noise: list[Variable] = []
        for addend in _addends(self.covariance):
            values = self._value(self._as_fitted(addend))
            is_diagonal = values.shape == self.old.shape * 2 and np.array_equal(values, np.diag(values.diagonal()))
            (noise if is_diagonal else signal).append(addend)
        return signal, noise

    @property
    def moves(self) -> bool:
        """Whether the new data change the signal."""
        return not self._changed.isdisjoint(ancestors(self._split[0]))

    @property
    def learns_from_data(self) -> bool:
        """Whether there is a signal to predict: at other inputs, or apart from the noise at the fitted ones."""
        signal, noise = self._split
        return bool(signal) and (self.moves or bool(noise))

    def _on_rows(self, graphs: Sequence[Variable], rows: slice, *, joined: bool) -> list[Variable]:
        """The graphs in some new rows. If `joined` they are in the fitted rows and then in those, twice."""
        replacements = {}
        for x in set(ancestors(graphs)).intersection(self.old.problem.data):
            old, new = self.old.problem.data[x], self.new.problem.data[x]
            if np.shape(old)[:1] == self.old.shape and np.shape(new)[:1] == self.new.shape:
                replacements[x] = pt.as_tensor(np.concatenate([old, new[rows], new[rows]]) if joined else new[rows])
        return copy_graph(graphs, replacements)

    def _blocks(self) -> list[slice]:
        size = max(self.old.size // 2, BLOCK_ROWS)
        count = self.new.size
        return [slice(first, min(first + size, count)) for first in range(0, count, size)]

    def _signal_in(self, rows: slice) -> tuple[Variable, Variable]:
        """C, of shape (rows, n), and s. Two copies of a row share its signal, but no nugget on the diagonal."""
        n, m = self.old.size, rows.stop - rows.start
        signal = pt.add(*self._split[0])
        [joint] = self._on_rows([signal], rows, joined=True)
        if rows.start == 0 and not self._extends(joint, self._as_fitted(signal), n + 2 * m):
            raise ModelError(
                f"The covariance of {self.new.response.name!r} between the fitted rows and the new ones cannot be "
                "worked out. Compute it inside the model, from pm.Data that have one entry a row, such as times or "
                "coordinates and not distances, and give new values for all of them."
            )
        return joint[n : n + m, :n], pt.diagonal(joint[n : n + m, n + m :])

    def _extends(self, joint: Variable, fitted: Variable, size: int) -> bool:
        """Whether `joint` is a covariance of this size that begins with the `fitted` one."""
        try:
            found, expected = self._value(joint), self._value(fitted)
        except ModelError:
            return False
        n = self.old.size
        tolerance = SAME_COVARIANCE * np.abs(expected).max()
        return found.shape == (size, size) and bool((np.abs(found[:n, :n] - expected) <= tolerance).all())

    def _is_constant(self, graph: Variable, by_row: np.ndarray) -> bool:
        """Whether a graph had one value in every fitted row, and reads nothing that has changed."""
        return bool((by_row == by_row[0]).all()) and self._changed.isdisjoint(sources([graph]))

    def _noise(self, addend: Variable) -> Variable:
        """An addend's variance in each new row."""
        fitted = pt.diagonal(self._as_fitted(addend))
        if self._is_constant(addend, self._value(fitted)):
            return fitted[0]
        blocks = [self._on_rows([addend], rows, joined=False)[0] for rows in self._blocks()]
        variances = pt.concatenate([pt.diagonal(block) for block in blocks])
        try:
            is_known = self._value(variances).shape == self.new.shape
        except ModelError:
            is_known = False
        if not is_known:
            raise ModelError(
                f"Each fitted row of {self.new.response.name!r} has its own noise. Declare that with pm.Data and put "
                "it in the new data, or use kind='mean', which needs none."
            )
        return variances

    @property
    def _new_mean(self) -> Variable:
        fitted = pt.atleast_1d(self._as_fitted(self.mean))
        return fitted[:1] if self._is_constant(self.mean, self._value(fitted)) else self.mean

    def marginal(self, *, with_noise: bool) -> Variable:
        """The distribution of each new row by itself."""
        variance = self._noise(self.covariance) if with_noise else pt.diagonal(self._as_fitted(self.covariance))[0]
        return location_scale(self.nu, pt.atleast_1d(self._new_mean), variance)

    def conditional(self, *, with_noise: bool) -> tuple[Variable, Variable]:
        """The distribution of each new row given y, and the variance of its signal."""
        n = self.old.size
        fitted_mean = pt.atleast_1d(self._as_fitted(self.mean))
        factor = pt.linalg.cholesky(self._as_fitted(self.covariance))
        z = pt.linalg.solve_triangular(factor, self.old.response.values - fitted_mean, lower=True)
        if self.moves:
            crosses, variances = zip(*map(self._signal_in, self._blocks()), strict=True)
            cross, variance = pt.concatenate(crosses), pt.concatenate(variances)
        elif self.new.shape == self.old.shape:
            cross = pt.broadcast_to(pt.add(*self._split[0]), (n, n))
            variance = pt.diagonal(cross)
        else:
            raise ModelError(
                f"The covariance of {self.new.response.name!r} is for its {n} fitted rows. To predict others, compute "
                "it inside the model from pm.Data that have one entry a row, and give new values for those too."
            )
        # A solve would spread the NaN of one new row to all the others.
        missing = pt.isnan(variance)
        whitened = pt.linalg.solve_triangular(factor, pt.switch(missing, 0.0, cross.T), lower=True)
        mean = self._new_mean + z @ whitened + pt.switch(missing, np.nan, 0.0)
        nu = None if self.nu is None else self.nu + n
        inflation = 1.0 if self.nu is None else (self.nu + z @ z) / nu
        variance = pt.maximum(variance - (whitened**2).sum(axis=0), 0.0)  # which rounding may leave below zero
        noise = sum(map(self._noise, self._split[1])) if with_noise else 0.0
        rv = location_scale(nu, mean, inflation * (variance + noise))
        return rv, inflation * variance * (1.0 if nu is None else nu / (nu - 2))


def kriging_of(old: Predictive, new: Predictive) -> Kriging | None:
    """How to predict a response that is one normal or t vector, or None for any other response."""
    distribution = new.distribution
    if len(old.shape) != 1 or distribution.ndim_supp != 1:
        return None
    parts = elliptical_parts(distribution.detached)
    if parts is None:
        return None
    nu, mean, covariance = parts
    return Kriging(old, new, nu, _without_broadcast(mean), covariance)
