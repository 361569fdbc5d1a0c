"""PyMC's own transforms of the variables whose elements are tied to each other, or to other variables."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from pytensor.graph.basic import Variable

from mapfit.graph.backends.tensor_ops import as_function
from mapfit.graph.rewrite import copy_graph
from mapfit.graph.tracing.folding import Folder
from mapfit.graph.tracing.trace import trace
from mapfit.hessian.function import Function
from mapfit.hessian.recorded import Pullback, linearised
from mapfit.model.problem import Problem
from mapfit.model.structure import Parameter

# A derivative that agrees with exp(x) this closely is exp(x), but for rounding.
SAME_DERIVATIVE = 1e-12


class JointTransform:
    """The joint block of a `ModelTransform`: simplexes, ordered vectors, Cholesky factors and moving bounds.

    It maps `size` coordinates to the parameters at the positions `columns`, by tracing PyMC's graphs.
    `owners` (size,) has the position of the parameter that each coordinate most directly moves.
    """

    def __init__(self, problem: Problem, parameters: Sequence[Parameter]) -> None:
        self._problem = problem
        self._parameters = parameters
        inputs = [*problem.data, *(p.value for p in problem.parameters)]
        self._forward = as_function(inputs, [p.maps[2] if p.maps else p.value for p in parameters])
        self.columns = np.concatenate([problem.layout.columns[p.name].ravel() for p in parameters])
        self.size = 0
        slots: dict[Variable, np.ndarray] = {}
        values: dict[Variable, Variable] = {}
        owners = []
        for p, piece in zip(parameters, self._forward_by_variable(problem.start), strict=True):
            unconstrained, backward, _ = p.maps or (p.value, p.value, None)
            slots[unconstrained] = np.arange(self.size, self.size + piece.size).reshape(piece.shape)
            self.size += piece.size
            (values[p.value],) = copy_graph([backward], values)
            owners.append(problem.layout.columns[p.name].ravel()[: piece.size])
        self.owners = np.concatenate(owners)
        self._folder = Folder(problem.data, slots, np.zeros(self.size))
        self._functions = [self._traced(value) for value in values.values()]
        self._splits = np.cumsum([function.size for function in self._functions])[:-1]
        # One evaluation of an objective asks for the same point several times, so the last answers are kept.
        self._last_values: tuple[bytes | None, np.ndarray] = (None, np.empty(0))
        self._last_jacobian: tuple[bytes | None, np.ndarray] = (None, np.empty(0))

    def _traced(self, graph: Variable) -> Function:
        return Function(trace(self._folder, graph, np.zeros(self.size, bool)))

    def _forward_by_variable(self, theta: np.ndarray) -> list[np.ndarray]:
        point = self._problem.layout.point(theta)
        with np.errstate(all="ignore"):
            pieces = self._forward(*self._problem.data.values(), *(point[p.name] for p in self._problem.parameters))
        return list(map(np.asarray, pieces))

    def forward(self, theta: np.ndarray) -> np.ndarray:
        """The block's coordinates (size,), from the whole parameter vector."""
        return np.concatenate([piece.ravel() for piece in self._forward_by_variable(theta)])

    def backward(self, x: np.ndarray) -> np.ndarray:
        """The parameters at `columns`, from the block's coordinates."""
        key, values = self._last_values
        if key != x.tobytes():
            values = np.concatenate([function.values(x) for function in self._functions])
            self._last_values = (x.tobytes(), values)
        return values

    def jacobian(self, x: np.ndarray) -> np.ndarray:
        """The Jacobian of `backward`, (len(columns), size)."""
        key, jacobian = self._last_jacobian
        if key != x.tobytes():
            jacobian = np.concatenate([function.jacobian(x) for function in self._functions])
            self._last_jacobian = (x.tobytes(), jacobian)
        return jacobian

    def hessian_term(self, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The Hessian of ``gradient @ backward(x)``, (size, size)."""
        pairs = zip(self._functions, np.split(gradient, self._splits), strict=True)
        return np.sum([function.total(x, 2, weights=weights).hessian for function, weights in pairs], axis=0)

    def linearised(self, x: np.ndarray) -> tuple[np.ndarray, float, Pullback]:
        """`Transform.linearised` for this block."""
        pieces = [linearised(function, x) for function in self._functions]
        log_jacs = [linearised(function, x) for function in self.log_jac_terms]

        def pullback(gradient: np.ndarray) -> np.ndarray:
            places = np.split(np.arange(len(self.columns)), self._splits)
            shares = [back(gradient[place]) for (_, back), place in zip(pieces, places, strict=True)]
            shares += [back(np.ones(len(values))) for values, back in log_jacs]
            return sum(shares[1:], shares[0])

        return np.concatenate([values for values, _ in pieces]), sum(values.sum() for values, _ in log_jacs), pullback

    def logarithms(self) -> np.ndarray:
        """A mask of the coordinates that are the logarithm of one element, as on the diagonal of a Cholesky factor."""
        x = np.linspace(0.1, 0.9, self.size)
        jacobian = self.jacobian(x)
        moves_one = (jacobian != 0).sum(axis=0) == 1
        return moves_one & np.isclose(jacobian.sum(axis=0), np.exp(x), rtol=SAME_DERIVATIVE, atol=0)

    @cached_property
    def log_jac_terms(self) -> list[Function]:
        """PyMC's log Jacobian determinant for each transformed variable, as a function of the block's coordinates."""
        functions = []
        values: dict[Variable, Variable] = {}
        for p in self._parameters:
            if p.maps is not None:
                graph, values[p.value] = copy_graph([self._problem.structure.log_jacobian(p), p.maps[1]], values)
                functions.append(self._traced(graph))
        return functions
