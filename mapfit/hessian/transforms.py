"""Unconstrained coordinates for the parameters that are free to move, with the exact chain rule."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from scipy import special

from mapfit.graph.rewrite import copy_graph
from mapfit.graph.tracing.folding import Folder
from mapfit.graph.tracing.trace import trace
from mapfit.hessian.density import Bounds
from mapfit.hessian.design import as_slice
from mapfit.hessian.function import Function
from mapfit.model.problem import Problem
from mapfit.model.structure import Parameter

# A distance from an edge, or a size, beyond this is taken as the limit: its square is near overflow.
EXTREME = 1e100


class Transform(Protocol):
    """A smooth map from coordinates `x` to the parameter vector `theta`."""

    size: int
    owners: np.ndarray  # for each coordinate, the position of the parameter it most directly moves
    scales: np.ndarray  # which coordinates are the logarithm of a distance from an edge

    def backward(self, x: np.ndarray) -> np.ndarray: ...

    def forward(self, theta: np.ndarray) -> np.ndarray: ...

    def jvp(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """J @ directions, where J is the Jacobian of `natural`."""

    def vjp(self, x: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """J' @ slopes, for a vector or for each column of a matrix."""

    def hessian_term(self, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The Hessian of ``gradient @ natural(x)``."""

    def resolution(self, x: np.ndarray) -> np.ndarray: ...

    def exhausted(self, x: np.ndarray) -> np.ndarray: ...


class ElementwiseTransform:
    """Each coordinate is a parameter itself, the log of its distance from its edge, or a logit."""

    def __init__(self, lower: np.ndarray, upper: np.ndarray) -> None:
        below, above = np.isfinite(lower), np.isfinite(upper)
        self.one, self.two = np.flatnonzero(below ^ above), np.flatnonzero(below & above)
        self.edge, self.side = np.where(below, lower, upper)[self.one], np.where(below, 1.0, -1.0)[self.one]
        self.low, self.high = lower[self.two], upper[self.two]
        self.lower, self.upper = lower, upper
        self._one, self._two, self._ones = as_slice(self.one), as_slice(self.two), np.ones(len(lower))
        # The usual bounds need no shift and no stretch, which are most of the work.
        self._only_positive = not len(self.one) or not lower[self._one].any()
        self._only_unit = len(self.two) > 0 and not self.low.any() and bool((self.high == 1).all())

    def _offsets(self, logs: np.ndarray) -> np.ndarray:
        return np.exp(logs) if self._only_positive else self.side * np.exp(logs)

    def backward(self, x: np.ndarray) -> np.ndarray:
        theta = x.copy()
        if len(self.one):
            offsets = self._offsets(x[..., self._one])
            theta[..., self._one] = offsets if self._only_positive else self.edge + offsets
        if self._only_unit:
            theta[..., self._two] = special.expit(x[..., self._two])
        elif len(self.two):
            # Measured from the nearest of the edges and the middle, so that wide bounds cost no digits.
            u, width = x[..., self.two], self.high - self.low
            near_edge = np.where(u < 0, self.low, self.high) - np.sign(u) * width * special.expit(-np.abs(u))
            theta[..., self.two] = np.where(
                np.abs(u) < 1, (self.low + self.high + width * np.tanh(u / 2)) / 2, near_edge
            )
        return theta

    def forward(self, theta: np.ndarray) -> np.ndarray:
        x, inside = theta.copy(), theta[self._two]
        x[self._one] = np.log(self.side * (theta[self._one] - self.edge))
        if self._only_unit:
            x[self._two] = np.log(inside / (1 - inside))
        elif len(self.two):
            offset = (2 * inside - (self.low + self.high)) / (self.high - self.low)
            far = np.log(inside - self.low) - np.log(self.high - inside)
            x[self._two] = np.where(np.abs(offset) < 0.5, 2 * np.arctanh(offset), far)
        return x

    def derivative(self, x: np.ndarray) -> np.ndarray:
        slope = self._ones.copy()
        if len(self.one):
            slope[self._one] = self._offsets(x[self._one])
        if len(self.two):
            odds = np.exp(-np.abs(x[self._two]))
            slope[self._two] = (self.high - self.low) * odds / (1 + odds) ** 2
        return slope

    def log_jac_gradient(self, x: np.ndarray) -> np.ndarray:
        """The second derivative over the first, which is also the gradient of the log Jacobian."""
        bend = np.zeros(len(x))
        bend[self.one] = 1.0
        if len(self.two):
            bend[self.two] = -np.tanh(x[self.two] / 2)
        return bend


class _Joint:
    """The variables whose transforms tie their elements together, or tie them to other variables."""

    def __init__(self, problem: Problem, parameters: Sequence[Parameter]) -> None:
        self.problem, self.parameters = problem, parameters
        self._latest: dict[str, tuple[bytes | None, np.ndarray]] = {}
        self.columns = np.concatenate([problem.layout.columns[p.name].ravel() for p in parameters])
        pieces, self.slots, size = self._forward(problem.start), {}, 0
        values: dict[Variable, Variable] = {}
        owners = []
        for p, piece in zip(parameters, pieces, strict=True):
            unconstrained, backward, _ = p.maps or (p.value, p.value, None)
            self.slots[unconstrained] = np.arange(size, size := size + piece.size).reshape(piece.shape)
            (values[p.value],) = copy_graph([backward], values)
            owners.append(problem.layout.columns[p.name].ravel()[: piece.size])
        self.size, self.owners = size, np.concatenate(owners)
        self.folder = Folder(problem.data, self.slots, np.zeros(size))
        unknown = np.zeros(size, bool)
        self.functions = [Function(trace(self.folder, value, unknown)) for value in values.values()]
        self.cuts = np.cumsum([function.size for function in self.functions])[:-1]

    def _forward(self, theta: np.ndarray) -> list[np.ndarray]:
        point = self.problem.layout.point(theta)
        folder = Folder(self.problem.data | {p.value: point[p.name] for p in self.problem.parameters})
        return [np.asarray(folder.value(p.maps[2] if p.maps else p.value)) for p in self.parameters]

    def forward(self, theta: np.ndarray) -> np.ndarray:
        return np.concatenate([piece.ravel() for piece in self._forward(theta)])

    def logarithms(self) -> np.ndarray:
        """Which coordinates are the logarithm of one element, as on the diagonal of a Cholesky factor."""
        x = np.linspace(0.1, 0.9, self.size)
        jacobian = self.jacobian(x)
        return ((jacobian != 0).sum(axis=0) == 1) & np.isclose(jacobian.sum(axis=0), np.exp(x), rtol=1e-12, atol=0)

    def _remembered(self, what: str, x: np.ndarray) -> np.ndarray:
        """One evaluation of an objective asks for the same point several times."""
        key, result = self._latest.get(what, (None, x))
        if key != x.tobytes():
            result = np.concatenate([getattr(function, what)(x) for function in self.functions])
            self._latest[what] = x.tobytes(), result
        return result

    def backward(self, x: np.ndarray) -> np.ndarray:
        return self._remembered("values", x)

    def jacobian(self, x: np.ndarray) -> np.ndarray:
        return self._remembered("jacobian", x)

    def hessian_term(self, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        pairs = zip(self.functions, np.split(gradient, self.cuts), strict=True)
        return np.sum([function.total(x, 2, weights=weights).hessian for function, weights in pairs], axis=0)


class ModelTransform:
    """The model's own transforms. Parameters that have a value in `fixed_values` are left out where they can be.

    The rest of those, each a part of a jointly transformed variable, are listed in `tied`.
    """

    def __init__(self, problem: Problem, bounds: Bounds, fixed_values: np.ndarray) -> None:
        columns, free = problem.layout.columns, np.isnan(fixed_values)
        moving = [p for p in problem.parameters if not p.elementwise and free[columns[p.name]].any()]
        needed = set(ancestors([p.maps[1] for p in moving if p.maps]))
        parents = [p for p in problem.parameters if p.value in needed and p not in moving]
        together = [p for p in problem.parameters if p in moving or p in parents]
        self.joint = _Joint(problem, together) if together else None
        elementwise = free.copy()
        if self.joint:
            elementwise[self.joint.columns] = False
        self.tied = self.joint.columns[~free[self.joint.columns]] if self.joint else np.array([], int)
        self._positive = bounds.lower[self.joint.columns if self.joint else []] == 0
        self.fixed_values, self.columns = fixed_values, np.flatnonzero(elementwise)
        self.box = ElementwiseTransform(bounds.lower[elementwise], bounds.upper[elementwise])
        self.cut = len(self.columns)
        self.plain = self.cut == len(fixed_values)
        self.size = self.cut + (self.joint.size if self.joint else 0)
        self.owners = np.concatenate([self.columns, self.joint.owners]) if self.joint else self.columns
        self.scales = np.zeros(self.size, bool)
        self.scales[self.box.one] = True
        if self.joint:
            self.scales[self.cut :] = self.joint.logarithms()

    def backward(self, x: np.ndarray) -> np.ndarray:
        if self.plain:
            return self.box.backward(x)
        theta = self.fixed_values.copy()
        theta[self.columns] = self.box.backward(x[: self.cut])
        if self.joint:
            theta[self.joint.columns] = self.joint.backward(x[self.cut :])
        return theta

    def forward(self, theta: np.ndarray) -> np.ndarray:
        """NaN or infinite where `theta` is outside the support, or on its edge."""
        x = self.box.forward(theta[self.columns])
        return np.concatenate([x, self.joint.forward(theta)]) if self.joint else x

    def jvp(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        result = np.zeros((len(self.fixed_values), *directions.shape[1:]))
        result[self.columns] = (directions[: self.cut].T * self.box.derivative(x[: self.cut])).T
        if self.joint:
            result[self.joint.columns] = self.joint.jacobian(x[self.cut :]) @ directions[self.cut :]
        return result

    def vjp(self, x: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        result = ((slopes if self.plain else slopes[self.columns]).T * self.box.derivative(x[: self.cut])).T
        if self.joint:
            return np.concatenate([result, self.joint.jacobian(x[self.cut :]).T @ slopes[self.joint.columns]])
        return result

    def hessian_term(self, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        result, own = np.zeros((self.size, self.size)), x[: self.cut]
        result.ravel()[: self.cut * (self.size + 1) : self.size + 1] = (
            gradient[self.columns] * self.box.derivative(own) * self.box.log_jac_gradient(own)
        )
        if self.joint:
            result[self.cut :, self.cut :] = self.joint.hessian_term(x[self.cut :], gradient[self.joint.columns])
        return result

    def resolution(self, x: np.ndarray) -> np.ndarray:
        result, own = np.spacing(np.abs(x)), x[: self.cut]
        rounding = np.spacing(np.abs(self.box.backward(own))) / np.abs(self.box.derivative(own))
        result[: self.cut] = np.maximum(result[: self.cut], np.minimum(rounding, 1.0))
        return result

    def exhausted(self, x: np.ndarray) -> np.ndarray:
        theta = self.box.backward(x[: self.cut])
        room = np.minimum(theta - self.box.lower, self.box.upper - theta)
        spent = (room < np.maximum(1 / EXTREME, 64 * np.spacing(np.abs(theta)))) | (np.abs(theta) > EXTREME)
        if not self.joint:
            return spent
        vanished = self.joint.columns[self._positive & (self.joint.backward(x[self.cut :]) < 1 / EXTREME)]
        owned = np.isin(self.joint.owners, vanished)  # the last element of a simplex has no coordinate of its own
        return np.concatenate(
            [spent, (owned if owned.any() else len(vanished) > 0) | (np.abs(x[self.cut :]) > EXTREME)]
        )
