"""One term of the joint density, as a function of the linear predictors that hold random effects."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import scipy
from scipy import sparse

from mapfit.graph.expression.node import walk
from mapfit.graph.expression.scalar_ops import can_jump, is_step_function, under_absolute_values
from mapfit.graph.tracing.program import is_reached, reaching
from mapfit.hessian.design import Part, as_slice
from mapfit.hessian.function import Function
from mapfit.hessian.predictors import Key
from mapfit.hessian.recorded import contracted_gradient, per_row
from mapfit.marginal.sums import Sums


class EffectTerm:
    """The sum of `function` times `weights`, where the q effects are at the positions `effects` of the joint vector.

    `designs` has the sparse (size, q) matrix Z_i of each predictor i that holds effects, and `pairs` are the (i, j),
    i <= j, of those whose second derivative can be other than zero. Raises NotRowwise if effects enter otherwise.
    The function reads the joint vector with its m `sums` appended, so the designs have m further columns for those.
    """

    def __init__(
        self, function: Function, weights: np.ndarray | None, effects: np.ndarray, sums: Sums, is_prior: bool
    ) -> None:
        self.is_prior = is_prior  # whether it is of the effects' own density
        self.function = function
        self.size = function.size
        self.weights = weights
        self.sums = sums
        n_sums, joint_size = sums.matrix.shape
        self._columns = np.concatenate([effects, joint_size + np.arange(n_sums)])
        self.designs = function.sparse_designs(self._columns, joint_size + n_sums)
        self.transposed = {i: design.T for i, design in self.designs.items()}
        form = function.last.form
        self.pairs = tuple((i, j) for i in self.designs for j in self.designs if j >= i and form.depends_on((i, j)))
        with_effects = {form.nodes[i] for i in self.designs}
        # A term that is quadratic in pieces, as an asymmetric normal's is, has no third derivatives either.
        in_pieces = not with_effects.isdisjoint(walk(filter(can_jump, walk([form.expression]))))
        has_third = any(form.depends_on((*pair, k)) for pair in self.pairs for k in self.designs)
        self.is_quadratic = not in_pieces and not has_third
        self._keys: tuple[Key, ...] = ((), *((i,) for i in self.designs), *self.pairs)

    @property
    def is_nonsmooth(self) -> bool:
        """Whether it has a corner or a jump in the effects.

        Pieces that a condition or a remainder joins may meet smoothly, so they are left to the check of the integral.
        But that sees only the predictors in `designs`. A likelihood that reads any other only in a condition is a step
        in it. One that is read as a number and has no slope cancels, as a mean does in a difference of centred effects.
        """
        rows = self.function.last
        is_effect = np.isin(np.arange(sum(self.sums.matrix.shape)), self._columns)
        reached = reaching(self.function.program[:-1], is_effect)
        numbers = [x for x in walk([rows.form.expression], stop=lambda x: x.boolean) if not x.boolean]
        in_conditions = set(walk([rows.form.expression])).difference(numbers)
        in_corners = set(walk(chain(filter(is_step_function, numbers), *map(under_absolute_values, numbers))))
        for i, (node, parts) in enumerate(zip(rows.form.nodes, rows.parts, strict=True)):
            is_step = node in in_conditions and i not in self.designs and not self.is_prior
            if (is_step or node in in_corners) and any(is_reached(part, reached, is_effect) for part in parts):
                return True
        return False

    @cached_property
    def reads_effects(self) -> bool:
        """Whether the effects enter it at all, if only in a condition."""
        return bool(self.designs) or bool(np.isin(self.function.columns(), self._columns).any())

    @cached_property
    def _read(self) -> slice | np.ndarray:
        """The positions that the function reads. A direction that moves none of them needs no pass."""
        return as_slice(self.function.columns())

    def moving_the_curvature(self) -> np.ndarray:
        """A mask of the joint vector's elements on which the second derivatives in `pairs` may depend."""
        rows = self.function.last
        columns = [np.zeros(0, int)]
        for k, parts in enumerate(rows.parts):
            if any(rows.form.depends_on((*pair, k)) for pair in self.pairs):
                columns += [self.function.columns() if part.source else part.columns for part in parts]
        moving = np.zeros(sum(self.sums.matrix.shape))
        moving[np.concatenate(columns)] = 1.0
        return Sums(np.abs(self.sums.matrix)).folded(moving) > 0

    def curvature(self, point: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """The Hessian of the term along k directions of the joint vector, (k, k)."""
        point, basis = self.sums.appended(point), self.sums.appended(basis)
        if not basis[self._read].any():
            return np.zeros((basis.shape[1],) * 2)
        return self.function.total(point, 2, basis, self.weights).hessian

    def values(self, point: np.ndarray) -> np.ndarray:
        """Each row's weighted value, of shape (size,)."""
        return self.derivatives(point, ((),))[()]

    def derivatives(self, point: np.ndarray, keys: tuple[Key, ...] | None = None) -> dict[Key, np.ndarray]:
        """The rows' weighted derivatives, each (size,): by default their values, and those in `designs` and `pairs`."""
        keys = self._keys if keys is None else keys
        found = per_row(self.function, self.sums.appended(point), keys)
        if self.weights is not None:
            found = {key: values * self.weights for key, values in found.items()}
        # A derivative may vanish on the branch that the parameters are on.
        return {key: found[key] if key in found else np.zeros(self.size) for key in keys}

    def gradient(self, point: np.ndarray, factors: Mapping[Key, Any]) -> np.ndarray:
        """The gradient, in the joint vector, of the sum of ``factors[key] * derivatives[key]`` over rows and keys."""
        return self.sums.folded(contracted_gradient(self.function, self.sums.appended(point), factors, self.weights))

    def mixed_derivatives(self, point: np.ndarray, basis: np.ndarray, total: np.ndarray) -> None:
        """Add to `total`, (q + m, k), the derivatives along `basis` of the effects' gradient, sum_i Z_i' (w f_i)."""
        point, basis = self.sums.appended(point), self.sums.appended(basis)
        if not basis[self._read].any():
            return
        for i, design in self.designs.items():
            whole = Part(0, np.arange(len(total)), design)
            for rows, block in self.function.jacobian_blocks(point, basis, of=(i,)):
                if self.weights is not None:
                    block *= self.weights[rows, None]
                part = whole.rows(rows)
                total[part.where] += part.transposed @ block


def blocks_of(terms: Sequence[EffectTerm], count: int) -> tuple[np.ndarray, dict[EffectTerm, np.ndarray]]:
    """The sets of effects that no row links: the number of each effect's, (count,), and of each row's, by term.

    A row with no effect has the next number. Terms that read none are left out. Any sum ties all the effects together.
    """
    terms = [term for term in terms if term.reads_effects]
    if any(len(term.sums.matrix) for term in terms):
        return np.zeros(count, int), {term: np.zeros(term.size, int) for term in terms}
    firsts = {term: np.full(term.size, count) for term in terms}
    links = [np.zeros((2, 0), int)]
    for term, first in firsts.items():
        for design in term.designs.values():
            rows = np.repeat(np.arange(term.size), np.diff(design.indptr))
            first[rows] = np.where(first[rows] < count, first[rows], design.indices)
            other = first[rows] != design.indices
            links.append(np.array([first[rows[other]], design.indices[other]]))
    ends = np.hstack(links)
    graph = sparse.coo_array((np.ones(ends.shape[1]), tuple(ends)), (count + 1,) * 2)
    blocks = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    return blocks[:count], {term: blocks[first] for term, first in firsts.items()}
