"""One term of the joint density, as a function of the linear predictors that hold random effects."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mapfit.graph.expression.node import walk
from mapfit.hessian.function import Function
from mapfit.hessian.predictors import Key


class EffectTerm:
    """The sum of `function` times `weights`, where the q effects are at the positions `effects` of the joint vector.

    `designs` has the sparse (size, q) matrix Z_i of each predictor i that holds effects, and `pairs` are the (i, j),
    i <= j, of those whose second derivative can be other than zero. Raises NotRowwise if effects enter otherwise.
    """

    def __init__(self, function: Function, weights: np.ndarray | None, effects: np.ndarray, joint_size: int) -> None:
        self.function = function
        self.size = function.size
        self.weights = weights
        self.designs = function.sparse_designs(effects, joint_size)
        self.transposed = {i: design.T for i, design in self.designs.items()}
        form = function.last.form
        self.pairs = tuple((i, j) for i in self.designs for j in self.designs if j >= i and form.depends_on((i, j)))
        self.is_quadratic = not any(form.depends_on((*pair, k)) for pair in self.pairs for k in self.designs)
        with_effects = {form.nodes[i] for i in self.designs}
        nonsmooth = [x for x in walk([form.expression], stop=lambda x: x.boolean) if x.op in ("abs", "sign")]
        self.is_nonsmooth = not with_effects.isdisjoint(walk(nonsmooth))
        self._keys: tuple[Key, ...] = ((), *((i,) for i in self.designs), *self.pairs)

    def values(self, point: np.ndarray) -> np.ndarray:
        """Each row's weighted value, of shape (size,)."""
        values = self.function.values(point)
        return values if self.weights is None else values * self.weights

    def derivatives(self, point: np.ndarray) -> dict[Key, np.ndarray]:
        """Each row's weighted value, under the key (), and its derivatives in `designs` and `pairs`: each (size,)."""
        found = self.function.per_row(point, self._keys)
        if self.weights is not None:
            found = {key: values * self.weights for key, values in found.items()}
        # A derivative may vanish on the branch that the parameters are on.
        return {key: found[key] if key in found else np.zeros(self.size) for key in self._keys}

    def gradient(self, point: np.ndarray, factors: Mapping[Key, Any]) -> np.ndarray:
        """The gradient, in the joint vector, of the sum of ``factors[key] * derivatives[key]`` over rows and keys."""
        return self.function.contracted_gradient(point, factors, self.weights)

    def mixed_derivatives(self, point: np.ndarray, basis: np.ndarray, total: np.ndarray) -> None:
        """Add to `total`, (q, k), the derivatives along `basis` of the gradient in the effects, sum_i Z_i' (w f_i)."""
        for i, design in self.designs.items():
            for rows, block in self.function.jacobian_blocks(point, basis, of=(i,)):
                if self.weights is not None:
                    block *= self.weights[rows, None]
                total += design[rows].T @ block
