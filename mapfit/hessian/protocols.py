"""What the rest of the package may ask of a function of the parameters, and of a log density.

Throughout, `theta` is the vector of the p parameters as declared, and `basis` is a (p, k) matrix of directions in it.
None stands for the identity. A latent variable is one that is integrated or summed out, as a random effect is.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np
from pytensor.graph.basic import Variable
from scipy import sparse

from mapfit.graph.tracing.program import Program
from mapfit.graph.tracing.support import Requirement
from mapfit.model.problem import Problem
from mapfit.model.rows import RowMap
from mapfit.numerics.latent_error import LatentError
from mapfit.optimize.objective import Evaluation

if TYPE_CHECKING:
    from mapfit.hessian.density import Bounds, JointDensity


class VectorFunction(Protocol):
    """A function from `theta` to `size` numbers, with first derivatives: enough for the delta method.

    A class that names this as its base needs only `size`, `values` and `jacobian`.
    """

    size: int

    @abstractmethod
    def values(self, theta: np.ndarray) -> np.ndarray:
        """The elements, of shape (size,)."""

    @abstractmethod
    def jacobian(self, theta: np.ndarray, basis: np.ndarray | None = None) -> np.ndarray:
        """The Jacobian times `basis`, of shape (size, k)."""

    def jacobian_blocks(self, theta: np.ndarray, basis: np.ndarray | None = None) -> Iterator[tuple[slice, np.ndarray]]:
        """`jacobian` in consecutive blocks of rows, each with its place, so that it need not be stored whole."""
        yield slice(0, self.size), self.jacobian(theta, basis)

    def values_and_norms(self, theta: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`values`, and the length of each row of `jacobian`."""
        values = self.values(theta)
        blocks = self.jacobian_blocks(theta, basis)
        return values, np.concatenate([np.sqrt(np.einsum("ij,ij->i", block, block)) for _, block in blocks])

    def select(self, rows: np.ndarray) -> "VectorFunction":
        """The function that has only the elements at the positions `rows`."""
        return _Subset(self, rows)

    def distrust_wrong_rules(self, theta: np.ndarray, basis: np.ndarray) -> bool:
        """Check its derivative rules along `basis`. True if one was wrong, and is differenced from now on."""
        return False

    @property
    def depends_on_latents(self) -> bool:
        """Whether latent variables enter. The function then has no profile likelihood, and no true value."""
        return False

    def latent_error(self, theta: np.ndarray) -> LatentError | None:
        """The joint uncertainty that latent variables leave in the elements when `theta` is known, if there is any."""
        return None

    def conditional_std_errors(self, theta: np.ndarray) -> np.ndarray:
        """Each element's own part of `latent_error`, of shape (size,)."""
        error = self.latent_error(theta)
        if error is None:
            return np.full(self.size, np.nan if self.depends_on_latents else 0.0)
        return error.std_errors()


@runtime_checkable
class TwiceDifferentiable(VectorFunction, Protocol):
    """A function that also has second derivatives, which a profile likelihood and a constraint need."""

    @abstractmethod
    def total(
        self, theta: np.ndarray, order: int, basis: np.ndarray | None = None, weights: np.ndarray | None = None
    ) -> Evaluation:
        """The sum of the elements times `weights`, with its gradient (p,) from order 1 and B'HB (k, k) at order 2."""

    @abstractmethod
    def select(self, rows: np.ndarray) -> "TwiceDifferentiable":
        """The function that has only the elements at the positions `rows`."""


class _Subset(VectorFunction):
    """Some elements of a function that can only compute them all."""

    def __init__(self, function: VectorFunction, rows: np.ndarray) -> None:
        self.function = function
        self.rows = rows
        self.size = len(rows)

    def values(self, theta: np.ndarray) -> np.ndarray:
        return self.function.values(theta)[self.rows]

    def jacobian(self, theta: np.ndarray, basis: np.ndarray | None = None) -> np.ndarray:
        return self.function.jacobian(theta, basis)[self.rows]

    def distrust_wrong_rules(self, theta: np.ndarray, basis: np.ndarray) -> bool:
        return self.function.distrust_wrong_rules(theta, basis)

    @property
    def depends_on_latents(self) -> bool:
        return self.function.depends_on_latents

    def latent_error(self, theta: np.ndarray) -> LatentError | None:
        error = self.function.latent_error(theta)
        return None if error is None else error.combined(sparse.eye_array(self.function.size, format="csr")[self.rows])

    def conditional_std_errors(self, theta: np.ndarray) -> np.ndarray:
        return self.function.conditional_std_errors(theta)[self.rows]


class LogDensity(Protocol):
    """A model's log density in `theta`, with no Jacobian of a transform, and with any latent variables removed.

    `JointDensity` is a sum of traced terms, and `MarginalDensity` integrates random effects out of one.
    """

    @property
    def problem(self) -> Problem:
        """The model and its data."""

    @property
    def rows(self) -> RowMap:
        """The row of the data that each element of a likelihood term belongs to."""

    @property
    def bounds(self) -> "Bounds":
        """The range of each parameter."""

    @property
    def constraints(self) -> tuple[tuple[Program, Requirement], ...]:
        """The conditions on several parameters at once, which `bounds` cannot express, each with its term's program."""

    # Evaluation

    def evaluate(self, theta: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        """The value, with the gradient (p,) from order 1, and B'HB (k, k) at order 2."""

    def by_element(self, theta: np.ndarray) -> np.ndarray:
        """The log density in the finest pieces that it has, as one vector, without their weights."""

    def function(self, graph: Variable, data: Mapping[Variable, Any] | None = None) -> VectorFunction:
        """The flattened elements of a graph of the model, with `data` in place of the values of those inputs."""

    def distrust_wrong_rules(self, theta: np.ndarray) -> bool:
        """Check PyTensor's derivative rules at `theta`. True if one was wrong, and is differenced from now on."""

    # Related densities

    def only(self, *roles: str) -> "LogDensity":
        """The terms with these roles ("likelihood", "prior" or "penalty"), less the constant priors."""

    @property
    def likelihood(self) -> "LogDensity":
        """The likelihood alone."""

    @property
    def priors(self) -> "JointDensity":
        """The priors and penalties of the parameters, as traced terms. There may be none."""

    @property
    def barrier(self) -> "LogDensity | None":
        """The mean logarithm of the slack in each constraint, or None if there is no constraint."""

    def subsample(self, size: int) -> "LogDensity":
        """An estimate from about `size` elements of each long term; or this very object, if none can be shortened."""

    @property
    def as_terms(self) -> "JointDensity | None":
        """This density as a plain sum of traced terms, or None if latent variables join their elements."""

    def by_rows(self, purpose: str) -> "JointDensity":
        """The likelihood as a sum over independent rows. If it is not one, a ModelError says that `purpose` fails."""

    def without_history(self) -> "LogDensity":
        """An equal density whose rounding does not depend on where this one has been evaluated."""

    # What is known of its form

    @property
    def longest_term(self) -> int:
        """The greatest number of elements in one term."""

    @property
    def differenced_hessian(self) -> bool:
        """Whether each column of the Hessian costs a gradient, so that it should be asked for along a basis."""

    @property
    def is_nonsmooth(self) -> bool:
        """Whether the gradient can jump, as that of an absolute value does."""

    @property
    def is_opaque(self) -> bool:
        """Whether a tensor operation has no derivative rule, and so is differenced."""

    def prior_names(self, free: np.ndarray) -> tuple[str, ...]:
        """The priors and penalties that involve a parameter in the mask `free`."""

    def differenced_terms(self, theta: np.ndarray) -> list[str]:
        """The names of the terms in which some derivative is taken by differences."""

    def why_not_finite(self, theta: np.ndarray) -> tuple[str, int | None, tuple[str, ...]] | None:
        """The first term that is not finite: its name, its row if it has one, and the conditions that it checks."""

    # Latent variables. With none, the answers are empty.

    @property
    def latents(self) -> Mapping[str, VectorFunction]:
        """The prediction of each latent variable given the data, flattened, on the scale declared."""

    def latent_values(self, theta: np.ndarray, random: np.random.Generator | None = None) -> dict[str, np.ndarray]:
        """The values of `latents`, each in its variable's shape. With `random`, a draw of them given the data."""

    def given_latents(self, fixed_values: np.ndarray) -> "tuple[JointDensity, np.ndarray]":
        """The density with the latent variables as parameters, and `fixed_values` with those fixed at their starts."""

    @property
    def latents_look_multimodal(self) -> bool:
        """Whether some evaluation so far found the joint density not to be concave in the latent variables."""

    @property
    def notes(self) -> tuple[str, ...]:
        """Lines for a summary, on how the latent variables were removed."""
