"""Objectives from formulas, so that the optimiser is tested apart from any model."""

import numpy as np
import pytest

from mapfit.optimize.multistart import Restarts
from mapfit.optimize.objective import Evaluation, Objective

quietly = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class Plain(Objective):
    """An objective from functions for the value, the gradient and the Hessian."""

    def __init__(self, value, gradient, hessian, nonsmooth=False):
        self.functions, self.nonsmooth, self.calls = (value, gradient, hessian), nonsmooth, []

    def evaluate(self, x, order, basis=None):
        self.calls.append(order)
        result = Evaluation(*(function(x) for function in self.functions[: order + 1]))
        return result if basis is None or order < 2 else result._replace(hessian=basis.T @ result.hessian @ basis)

    def is_nonsmooth(self):
        return self.nonsmooth


def bowl(matrix, centre):
    return Plain(
        lambda x: -(x - centre) @ matrix @ (x - centre) / 2, lambda x: matrix @ (centre - x), lambda x: -matrix
    )


def separable(*terms, nonsmooth=False):
    """A sum of functions of one coordinate each. A term returns its value and two derivatives."""

    def part(x, order):
        return np.array([term(u)[order] for term, u in zip(terms, x, strict=True)], float)

    return Plain(lambda x: part(x, 0).sum(), lambda x: part(x, 1), lambda x: np.diag(part(x, 2)), nonsmooth)


class Listed(Restarts):
    """Restarts from a list."""

    def __init__(self, *points):
        self.points = points

    def row_difference(self, x, other):
        return np.inf

    def starts(self, best):
        return [np.array(point, float) for point in self.points]
