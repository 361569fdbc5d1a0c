"""Finds the effects that enter a model only as a Cholesky factor times a vector."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import permutations
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable, equal_computations
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky

from mapfit.graph.rewrite import copy_graph, open_wrapped
from mapfit.graph.tracing.folding import Folder, is_matmul
from mapfit.graph.tracing.small_matrices import LARGEST_INVERSE, LARGEST_MATRIX
from mapfit.graph.tracing.trace import trace
from mapfit.hessian.density import JointDensity, density_of
from mapfit.hessian.function import Function
from mapfit.marginal.covariance import Covariance
from mapfit.marginal.integrands import LOG_ROOT_TWO_PI
from mapfit.model.usage import OpClass, class_of
from mapfit.numerics.tolerances import RELATIVE_ROUNDING

# Two ways to multiply by the same factors agree to this share, even in an element whose terms nearly cancel.
SAME_PRODUCT = 1e-7
# At the start two factors may be equal, which hides their order. Each parameter moves by up to this share of its size.
MOVE_FROM_START = 0.05


class _Product(NamedTuple):
    """`output` is the Cholesky factor of `covariance` times the vectors in `operand`, which has the same shape."""

    output: Variable
    covariance: Variable
    operand: Variable
    columns: np.ndarray  # the vectors' positions in the joint vector, one in each row


def dense_covariances(joint: JointDensity, effects: np.ndarray) -> tuple[JointDensity, list[Covariance]]:
    """The terms with each such product L v read from the place of v, less the density of v; and the covariances."""
    problem = joint.problem
    names = {term.name for term in joint.terms}
    declared = problem.structure.terms
    if joint.is_opaque or not any(
        isinstance(step.op, Cholesky) for step in toposort([term.graph for term in declared])
    ):
        return joint, []
    folder = problem.folder()
    products = list(_kronecker_products([term.graph for term in declared], folder, joint))
    taken = np.concatenate([effects[:0], *(product.columns.ravel() for product in products)])
    products += [x for x in _products([term.graph for term in declared], folder) if not np.isin(x.columns, taken).any()]
    numbers = np.full(problem.layout.size, -1)
    numbers[effects] = np.arange(len(effects))
    covariances = []
    for p in problem.parameters:
        own = np.isin(np.arange(len(numbers)), problem.layout.columns[p.name])
        mine = [product for product in products if own[product.columns].all()]
        if not mine or (numbers[own] < 0).any() or not _are_one(mine, own):
            continue
        is_standard = _is_standard(joint, p.name, own)
        if not is_standard and len(mine[0].columns) > 1:  # many vectors may stay in rows
            continue
        others = [term for term in declared if term.name != p.name]
        without = copy_graph([x.graph for x in others], {x.output: pt.zeros(folder.shapes[x.output]) for x in mine})
        size = mine[0].columns.shape[1]
        first, second = np.triu_indices(size)
        positive = problem.known_positive(joint.bounds.lower)
        function = Function(trace(folder, mine[0].covariance, positive, second * size + first), native=True)
        if function.involves(numbers >= 0) or p.value in ancestors(without):
            continue
        covariances.append(Covariance(function, numbers[mine[0].columns], is_standard))
        replacements = {product.output: product.operand for product in mine}
        graphs = copy_graph([term.graph for term in others], replacements | _kept(products, mine))
        declared = tuple(replace(term, graph=graph) for term, graph in zip(others, graphs, strict=True))
    if not covariances:
        return joint, []
    inner = density_of(replace(problem, structure=replace(problem.structure, terms=declared)))
    return replace(inner, terms=tuple(term for term in inner.terms if term.name in names)), covariances


def _kept(products: list[_Product], replaced: list[_Product]) -> dict[Variable, Variable]:
    """The other products, each standing for itself, so that a copy of the graph still holds them."""
    gone = {product.output for product in replaced}
    return {product.output: product.output for product in products if product.output not in gone}


def _products(graphs: list[Variable], folder: Folder) -> Iterator[_Product]:
    """Each L @ V and V @ L.T, where L is a large lower Cholesky factor that varies, and V holds parameters."""
    for step in toposort(graphs):
        if not is_matmul(step.op) or step.outputs[0].ndim != 2:
            continue
        for side in (0, 1):
            factor, transposed = _untransposed(step.inputs[side])
            if factor.owner is None or not isinstance(factor.owner.op, Cholesky):
                continue
            operand = step.inputs[1 - side]
            folder.learn(step.outputs)
            is_lower = factor.owner.op.lower != transposed
            if is_lower == (side == 0) and folder.varies(factor) and operand in folder.columns:
                columns = folder.columns[operand] if side else folder.columns[operand].T
                # Many short vectors stay in rows, where their Hessian is sparse.
                if columns.shape[1] > (LARGEST_MATRIX if len(columns) == 1 else LARGEST_INVERSE):
                    yield _Product(step.outputs[0], factor.owner.inputs[0], operand, columns)


def _kronecker_products(graphs: list[Variable], folder: Folder, joint: JointDensity) -> Iterator[_Product]:
    """Each array of parameters that has a Cholesky factor applied along each of several axes in turn.

    That is (L1 x L2 x ...) v, and the Kronecker product of the factors is the factor of that of the covariances. The
    order of the result's elements is found from their values at a random point, which also confirms the form.
    """
    problem = joint.problem
    for step in toposort(graphs):
        if not is_matmul(step.op):
            continue
        factors, vector = _factors_before(step.outputs[0])
        if len(factors) < 2:
            continue
        folder.learn(step.outputs)
        if vector not in folder.columns or not all(map(folder.varies, factors)):
            continue
        columns = np.sort(folder.columns[vector], axis=None)
        if not LARGEST_INVERSE < len(columns) == math.prod(folder.shapes[x][0] for x in factors):
            continue
        random = np.random.default_rng(0)
        shares = random.uniform(0, MOVE_FROM_START, len(problem.start))
        point = problem.start + shares * joint.bounds.yardsticks(problem.start)
        point[columns] = random.normal(size=len(columns))
        output, *values = problem.evaluate_at([step.outputs[0], *factors], point, lowered=True)
        for order in permutations(range(len(factors))):
            expected = point[columns].reshape([len(values[k]) for k in order])
            for k in order:
                expected = np.tensordot(expected, values[k], (0, 1))
            places = np.argsort(expected, axis=None)[np.argsort(np.argsort(output, axis=None))]
            if np.allclose(expected.ravel()[places], output.ravel(), SAME_PRODUCT, 0):
                covariance = reduce(pt.linalg.kron, [factors[k].owner.inputs[0] for k in order])
                picks = np.argsort(folder.columns[vector], axis=None)[places].reshape(output.shape)
                operand = pt.specify_shape(vector.ravel()[picks], output.shape)
                yield _Product(step.outputs[0], open_wrapped([covariance], {})[0], operand, columns[None])
                break


def _factors_before(x: Variable) -> tuple[list[Variable], Variable]:
    """The lower Cholesky factors that give `x` by products and rearrangements, and what they are applied to."""
    if x.owner is not None and class_of(x.owner) is OpClass.REARRANGE:
        return _factors_before(x.owner.inputs[0])
    if x.owner is not None and is_matmul(x.owner.op):
        for side in (0, 1):
            factor, _ = _untransposed(x.owner.inputs[side])
            if factor.ndim == 2 and factor.owner and isinstance(factor.owner.op, Cholesky) and factor.owner.op.lower:
                earlier, vector = _factors_before(x.owner.inputs[1 - side])
                return [*earlier, factor], vector
    return [], x


def _untransposed(x: Variable) -> tuple[Variable, bool]:
    """The matrix behind any transpositions and added axes, and whether `x` is its transpose."""
    axes = list(range(x.ndim))
    while (
        x.owner is not None
        and isinstance(x.owner.op, DimShuffle)
        and "x" not in [x.owner.op.new_order[i] for i in axes]
    ):
        axes = [x.owner.op.new_order[i] for i in axes]
        x = x.owner.inputs[0]
    return x, axes == [1, 0]


def _are_one(products: list[_Product], own: np.ndarray) -> bool:
    """Whether the products are copies of one, whose vectors hold each element of the mask once, in order."""
    first = products[0]
    whole = np.array_equal(np.sort(first.columns, axis=None), np.flatnonzero(own))
    alike = all(
        np.array_equal(x.columns, first.columns) and equal_computations([x.covariance], [first.covariance])
        for x in products[1:]
    )
    return whole and alike and bool((np.diff(first.columns) > 0).all())


def _is_standard(joint: JointDensity, name: str, own: np.ndarray) -> bool:
    """Whether the term of this name is the standard normal density of the elements in the mask, at a random point."""
    function = next((term.function for term in joint.terms if term.name == name), None)
    if function is None or function.involves(~own):
        return False
    point = np.random.default_rng(0).normal(size=len(own)) * own
    value, gradient, _ = function.total(point, 1)
    exact = -point @ point / 2 - own.sum() * LOG_ROOT_TWO_PI
    return bool(np.allclose(gradient, -point, RELATIVE_ROUNDING, 0) and np.isclose(value, exact, RELATIVE_ROUNDING))
