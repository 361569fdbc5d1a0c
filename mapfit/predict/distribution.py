"""A model's random variable as a distribution of any size, which is drawn from and evaluated on NumPy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor

from mapfit.compat.pymc import censored_parts, partly_observed_parts
from mapfit.errors import ModelError
from mapfit.graph.backends.tensor_ops import as_function
from mapfit.graph.expression.scalar_ops import wide
from mapfit.graph.rewrite import copy_graph, has_named_dims, plain, simplest_form
from mapfit.graph.tracing.folding import Folder
from mapfit.graph.tracing.trace import trace
from mapfit.hessian.density import JointDensity
from mapfit.hessian.function import Function
from mapfit.model.new_data import with_fitted_statistics
from mapfit.model.problem import Problem, explained
from mapfit.model.pymc_compat import has_custom, resized, untruncated, without_rejection
from mapfit.model.responses import Response
from mapfit.model.structure import Structure

type Known = Mapping[Variable, Any]


def runner(graph: Variable) -> Callable[..., np.ndarray]:
    """A graph as a function of the values of its inputs, and of a generator if it draws."""
    inputs = [x for x in ancestors([graph]) if x.owner is None and not isinstance(x, Constant)]
    run = as_function(inputs, [graph])

    def value(x: Variable, known: Known, random: np.random.Generator | None) -> Any:
        if not isinstance(x.type, RandomType):
            return known[x]
        # PyTensor draws from a copy of its generator, so each must be a stream that no other is.
        return np.random.default_rng(0 if random is None else random.integers(2**63))

    return lambda known, random=None: np.asarray(run(*(value(x, known, random) for x in inputs))[0])


def traced(density: JointDensity, graph: Variable, data: Mapping[Variable, Any]) -> Function:
    """`Density.function` on other data. The likelihood is not traced again, as it may not fit those."""
    old = density.problem.folder()
    folder = Folder({**old.values, **data}, old.columns, density.problem.start)
    return Function(trace(folder, graph, density.bounds.lower >= 0))


@dataclass(frozen=True, eq=False)
class ResponseDistribution:
    """A distribution whose batch shape is the input `size`. It holds graphs and no data."""

    name: str
    declared: Variable
    others: Mapping[Variable, Variable]  # what stands for each of the model's random variables
    built: dict[Any, Any] = field(default_factory=dict)

    @property
    def ndim_supp(self) -> int:
        return self.declared.owner.op.ndim_supp

    @property
    def discrete(self) -> bool:
        return self.uncensored.discrete if self.uncensored else not self.declared.dtype.startswith("float")

    def stack(self, values: np.ndarray) -> dict[Variable, np.ndarray]:
        return {self.value: values.astype(wide(self.declared.dtype), copy=False)}

    @property
    def size(self) -> Variable:
        return self.once("size", lambda: pt.tensor(shape=(self.declared.ndim - self.ndim_supp,), dtype="int64"))

    def size_for(self, shape: tuple[int, ...]) -> dict[Variable, np.ndarray]:
        return {self.size: np.array(shape[: len(shape) - self.ndim_supp], int)}

    @cached_property
    def rv(self) -> Variable:
        return resized(self.declared, tuple(self.size), self.others)

    @property
    def value(self) -> Variable:
        """Several values of the variable, stacked along a first axis."""
        return self.once(
            "value", lambda: pt.tensor(shape=(None,) * (self.declared.ndim + 1), dtype=self.declared.dtype)
        )

    @cached_property
    def _stacked(self) -> Variable:
        """With values for the other random variables, which PyMC would otherwise take for part of this one."""
        return copy_graph([resized(self.declared, (self.value.shape[0], *self.size), self.others)], self.others)[0]

    @cached_property
    def uncensored(self) -> "ResponseDistribution | None":
        """The distribution that this one censors, if it is a censored one."""
        parts = censored_parts(self.declared)
        return None if parts is None else ResponseDistribution(self.name, parts[0], self.others)

    @cached_property
    def untruncated(self) -> "ResponseDistribution | None":
        step = self.declared.owner
        return (
            ResponseDistribution(self.name, untruncated(step), self.others)
            if isinstance(step.op, TruncatedRV)
            else None
        )

    def lower(self, graph: Variable) -> Variable:
        return simplest_form([graph], self.others)[0]

    def once[Built](self, key: Any, build: Callable[[], Built]) -> Built:
        """Graphs take milliseconds to build, so each is kept for as long as its model's structure is."""
        # Of two threads that build at once, both take the first one's result.
        return self.built[key] if key in self.built else self.built.setdefault(key, build())

    def graph(self, method: str) -> Variable | None:
        """PyMC's ``logp``, ``logcdf``, ``logccdf`` or ``icdf`` of `value`, or None if it has none."""

        def build() -> Variable | None:
            try:
                return self.lower(getattr(pm, method)(self._stacked, self.value, warn_rvs=False))
            except (NotImplementedError, TypeError):  # the second from a CDF that takes one value at a time
                return None

        return self.once(method, build)

    def evaluate(self, method: str, known: Known, values: np.ndarray) -> np.ndarray:
        run = self.once(("run", method), lambda: runner(self.graph(method)))
        with explained(self.name):
            return run({**known, **self.stack(values)})

    def draw(self, known: Known, random: np.random.Generator) -> np.ndarray:
        try:
            with explained(self.name):
                return self.once("draw", lambda: runner(self.lower(without_rejection(self.rv, self.others))))(
                    known, random
                )
        except NotImplementedError:
            raise CannotDraw(
                f"{self.name!r} cannot be simulated, because its distribution has a density and no way to draw. "
                "Give pm.CustomDist a random= or a dist= function."
            ) from None

    def draws(self, known: Known, count: int, random: np.random.Generator) -> np.ndarray:
        # A user's own generator was written for the size that it is given in the model.
        if self.once("custom", lambda: has_custom(self.rv)):
            return np.stack([self.draw(known, random) for _ in range(count)])
        run = self.once("draws", lambda: runner(self.lower(without_rejection(self._stacked, self.others))))
        with explained(self.name):
            return run({**known, self.value: np.empty((count, *[0] * self.declared.ndim))}, random)


class CannotDraw(ModelError):
    """The distribution has no random generator."""


_laws: WeakKeyDictionary[Structure, dict[str, ResponseDistribution]] = WeakKeyDictionary()


def distribution_for(problem: Problem, name: str) -> ResponseDistribution:
    """The law of a random variable. A response that PyMC split for its missing values is whole again."""
    structure = problem.structure
    known = _laws.setdefault(structure, {})
    if name not in known:
        split = name in problem.imputed.values()
        rv, others = structure.named[f"{name}_observed" if split else name], structure.values
        if has_named_dims(rv):
            (copied,) = copy_graph([plain(rv)], {x: value for x, value in others.items() if x is not rv})
            rv, others = rewrite_graph(copied, include=("lower_xtensor", "useless")), {}
        while isinstance(rv.owner.op, SpecifyShape):
            rv = rv.owner.inputs[0]
        if getattr(rv.owner.op, "ndim_supp", None) is None:
            raise ModelError(
                f"{name!r} is a transformation of a distribution, which cannot be given a new size. Declare it with "
                "pm.CustomDist(..., dist=), or with its dims in the order that its parameters have."
            )
        known[name] = ResponseDistribution(name, _whole(rv) if split else rv, others)
    return known[name]


def distribution_of(response: Response) -> ResponseDistribution:
    """The distribution of an observed variable."""
    return distribution_for(response.problem, response.name)


# Marginal effects predict many times from one fit, and each new distribution is traced anew.
_for_new_rows: WeakKeyDictionary[Problem, dict[str, ResponseDistribution]] = WeakKeyDictionary()


def distribution_for_new_rows(response: Response) -> ResponseDistribution:
    """The distribution of an observed variable, with statistics of the fitted rows frozen at their values."""
    distribution, shape = distribution_of(response), response.values.shape
    if len(shape) <= distribution.ndim_supp:
        return distribution
    known = _for_new_rows.setdefault(response.problem, {})
    if response.name not in known:
        declared = with_fitted_statistics(response.problem, distribution.declared, shape[0])
        if declared is not distribution.declared:
            others = {declared if rv is distribution.declared else rv: x for rv, x in distribution.others.items()}
            distribution = ResponseDistribution(response.name, declared, others)
        known[response.name] = distribution
    return known[response.name]


def _whole(part: Variable) -> Variable:
    """The distribution of which `part` is the observed elements."""
    step = part.owner
    parts = partly_observed_parts(part)
    if parts is not None:
        return parts[0]

    def unmasked(x: Variable) -> Variable:
        masked = x.owner and isinstance(x.owner.op, AdvancedSubtensor) and x.owner.inputs[1].dtype == "bool"
        return x.owner.inputs[0] if masked else x

    parameters = map(unmasked, step.op.dist_params(step))
    return step.op(*parameters, rng=pt.random.shared_rng(seed=0), return_next_rng=True)[1]
