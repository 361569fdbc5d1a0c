"""The log Jacobian of a transform, which turns a density of the parameters into a density of their coordinates."""

import numpy as np

from mapfit.graph.rewrite import copy_graph
from mapfit.graph.tracing.trace import trace
from mapfit.hessian.constrained import ConstrainedTransform
from mapfit.hessian.function import Function
from mapfit.hessian.transforms import ModelTransform, Transform
from mapfit.optimize.objective import Evaluation, Objective


def _joint_terms(transform: ModelTransform) -> list[Function]:
    """PyMC's own log determinants for the jointly transformed variables, as functions of their coordinates."""
    if (joint := transform.joint) is None:
        return []
    functions = []
    values: dict = {}
    for p in joint.parameters:
        if p.maps is not None:
            graph, values[p.value] = copy_graph([joint.problem.structure.log_jacobian(p), p.maps[1]], values)
            functions.append(Function(trace(joint.folder, graph, np.zeros(joint.size, bool))))
    return functions


class DeclaredJacobian(Objective):
    """Up to a constant. A boxed parameter follows the transform and not PyMC's transform: a Flat scale has none."""

    def __init__(self, transform: ModelTransform) -> None:
        self.transform, self.terms, self.logs = transform, _joint_terms(transform), np.zeros(transform.size)
        self.logs[transform.box.one] = 1.0

    def evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        logits, cut = self.transform.box.two, self.transform.cut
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

    def __init__(self, declared: ModelTransform, transform: ConstrainedTransform) -> None:
        self.declared, self.transform, self.whole = declared, transform, DeclaredJacobian(declared)
        self.units = (declared.tied[:, None] == np.arange(len(declared.fixed_values))).astype(float)

    def evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        solved, kept, point = self.transform.solved, self.transform.kept, self.transform.lift(x)
        slopes = self.declared.vjp(point, self.units.T).T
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
                gradient -= self.declared.hessian_term(point, weights)[row]
        return Evaluation(value, gradient @ tangents if order else None, hessian)


def log_jacobian(declared: ModelTransform, transform: Transform) -> Objective:
    """For `transform`, which is `declared` or a surface in it on which its tied parameters are held."""
    return (
        ConditionalJacobian(declared, transform)
        if isinstance(transform, ConstrainedTransform)
        else DeclaredJacobian(declared)
    )
