"""The log Jacobian of a chart, which turns a density of the parameters into a density of their coordinates."""

import numpy as np

from mapfit.graph.rewrite import copy_graph
from mapfit.graph.tracing.trace import trace
from mapfit.hessian.constrained import ConstrainedChart
from mapfit.hessian.function import Function
from mapfit.hessian.transforms import Chart, DeclaredChart
from mapfit.optimize.objective import Evaluation, Objective


def _joint_terms(chart: DeclaredChart) -> list[Function]:
    """PyMC's own log determinants for the jointly transformed variables, as functions of their coordinates."""
    if (joint := chart.joint) is None:
        return []
    functions = []
    values: dict = {}
    for p in joint.parameters:
        if p.maps is not None:
            graph, values[p.value] = copy_graph([joint.problem.structure.log_jacobian(p), p.maps[1]], values)
            functions.append(Function(trace(joint.facts, graph, np.zeros(joint.size, bool))))
    return functions


class DeclaredJacobian(Objective):
    """Up to a constant. A boxed parameter follows the chart and not PyMC's transform: a Flat scale has none."""

    def __init__(self, chart: DeclaredChart) -> None:
        self.chart, self.terms, self.logs = chart, _joint_terms(chart), np.zeros(chart.size)
        self.logs[chart.box.one] = 1.0

    def evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        logits, cut = self.chart.box.two, self.chart.cut
        value, gradient = self.logs.dot(x), self.logs.copy()
        hessian = np.zeros((len(x), len(x)) if order > 1 else 0)
        if len(logits):
            half = x[logits] / 2
            value -= 2 * np.logaddexp(half, -half).sum()
            gradient[logits] = -np.tanh(half)
            if order > 1:
                hessian[logits, logits] = (gradient[logits] ** 2 - 1) / 2
        for term in self.terms:
            part = term.total(x[cut:], max(order, 1))
            value += part.value
            gradient[cut:] += part.gradient
            if order > 1:
                hessian[cut:, cut:] += part.hessian
        if order < 2:
            return Evaluation(value, gradient if order else None)
        return Evaluation(value, gradient, hessian if basis is None else basis.T @ hessian @ basis)


class ConditionalJacobian(Objective):
    """For fixed elements of jointly transformed variables, in the coordinates that stay free.

    By the coarea formula, it is the declared one over the determinant of the fixed values' slopes in the
    coordinates that are solved for. The Hessian is only the declared one's: it does no more than guide a search.
    """

    def __init__(self, declared: DeclaredChart, chart: ConstrainedChart) -> None:
        self.declared, self.chart, self.whole = declared, chart, DeclaredJacobian(declared)
        self.units = (declared.tied[:, None] == np.arange(len(declared.held))).astype(float)

    def evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        solved, kept, point = self.chart.solved, self.chart.kept, self.chart.whole(x)
        slopes = self.declared.pull(point, self.units.T).T
        if not np.isfinite(slopes).all():
            width = len(x) if basis is None else basis.shape[1]
            undefined = np.full(len(x), np.nan), np.full((width, width), np.nan)
            return Evaluation(np.nan, *undefined[:order])
        inverse, tangents = np.linalg.pinv(slopes[:, solved], rtol=0.0), np.eye(len(point))[:, kept]
        tangents[solved] = -inverse @ slopes[:, kept]
        value, gradient, hessian = self.whole.evaluate(point, order, tangents if basis is None else tangents @ basis)
        value -= np.log(np.linalg.svd(slopes[:, solved], compute_uv=False)).sum()
        if order:
            for row, weights in zip(solved, inverse @ self.units, strict=True):
                gradient -= self.declared.curvature(point, weights)[row]
        return Evaluation(value, gradient @ tangents if order else None, hessian)


def log_jacobian(declared: DeclaredChart, chart: Chart) -> Objective:
    """For `chart`, which is `declared` or a surface in it on which its tied parameters are held."""
    return ConditionalJacobian(declared, chart) if isinstance(chart, ConstrainedChart) else DeclaredJacobian(declared)
