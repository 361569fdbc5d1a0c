"""A model's random variable as a distribution of any size, which is drawn from and evaluated on NumPy."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.moments.means import mean as pymc_mean
from pymc.distributions.shape_utils import change_dist_size
from pymc.exceptions import UndefinedMomentException
from pytensor.graph.basic import Variable
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Nonzero
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor

from mapfit.compat.pymc import (
    family_name,
    is_distribution,
    mixture_parts,
    multivariate_mean,
    observed_mask,
    partly_observed_parts,
    tail_index,
)
from mapfit.distributions.censoring import Wrapper, unwrap
from mapfit.distributions.hazard import HazardRV
from mapfit.distributions.ordinal import OrderedRV
from mapfit.errors import ModelError
from mapfit.graph.backends.tensor_ops import as_function
from mapfit.graph.expression.scalar_ops import wide
from mapfit.graph.rewrite import copy_graph, has_named_dims, plain_tensor, simplest_form, variable_inputs
from mapfit.model.problem import Problem, explained
from mapfit.model.resizing import has_custom, resized, without_rejection
from mapfit.model.responses import Response, split_responses
from mapfit.model.row_summaries import FittedGraph, with_fitted_summaries
from mapfit.model.structure import Structure

# The value of each input of a graph: the data, the parameters, and a distribution's `size`.
type Inputs = Mapping[Variable, Any]
type Runner = Callable[[Inputs, np.random.Generator | None], np.ndarray]


class CannotDraw(ModelError):
    """The distribution has no random generator."""


@dataclass(frozen=True, eq=False)
class ResponseDistribution:
    """A distribution whose batch shape is the input `size`. It holds graphs and no data.

    `logp`, `logcdf`, `logccdf` and `icdf` are graphs of the input `value`, of shape (count, *size, *support), and
    `mean` is a graph of shape (*size, *support). Each is None if PyMC has no formula for it. `evaluate` runs them.
    """

    name: str
    declared: Variable  # the random variable, with the size that it has in the model
    others: Mapping[Variable, Variable]  # what stands for each of the model's random variables
    _built: dict[Hashable, Any] = field(default_factory=dict)

    def once[Built](self, key: Hashable, build: Callable[[], Built]) -> Built:
        """Graphs take milliseconds to build, so each is kept for as long as its model's structure is."""
        if key in self._built:
            return self._built[key]
        # Of two threads that build at once, both take the first one's result.
        return self._built.setdefault(key, build())

    @property
    def ndim_supp(self) -> int:
        """The number of axes of one value: 0 for a univariate distribution."""
        return self.declared.owner.op.ndim_supp

    @property
    def discrete(self) -> bool:
        """Whether the values are declared as whole numbers, before any censoring or truncation."""
        return _is_discrete(self.declared)

    @cached_property
    def detached(self) -> Variable:
        """`declared`, with the values of the model's other random variables in their place."""
        return copy_graph([self.declared], {x: value for x, value in self.others.items() if x is not self.declared})[0]

    # Censoring and truncation

    @cached_property
    def wrapper(self) -> Wrapper | None:
        """The outermost censoring or truncation."""
        return unwrap(self.declared)

    @cached_property
    def inner(self) -> "ResponseDistribution":
        """The distribution without `wrapper`."""
        return self if self.wrapper is None else ResponseDistribution(self.name, self.wrapper.inner, self.others)

    @property
    def innermost(self) -> "ResponseDistribution":
        """The distribution before all censoring and truncation."""
        return self if self.wrapper is None else self.inner.innermost

    @property
    def is_censored(self) -> bool:
        """Whether `wrapper` is censoring."""
        return self.wrapper is not None and self.wrapper.censors

    @property
    def uncensored(self) -> "ResponseDistribution":
        """The distribution before any censoring."""
        return self.inner.uncensored if self.is_censored else self

    # Parameters

    @cached_property
    def parameters(self) -> list[Variable]:
        """The arguments of the distribution, or what its cumulative hazard depends on, as graphs of the model."""
        node = self.declared.owner
        if isinstance(node.op, HazardRV):
            return list(node.op.split(node.inputs)[1])
        if isinstance(node.op, RandomVariable) or getattr(node.op, "extended_signature", None):
            return list(node.op.dist_params(node))
        raise ModelError(f"The distribution of {self.name!r} does not have plain parameters for each row.")

    def with_parameters(self, parameters: Sequence[Variable]) -> Variable:
        """A random variable of this family, for one that is not given by its hazard. The parameters set its size."""
        op = self.declared.owner.op
        return _call(op, parameters) if isinstance(op, RandomVariable) else op.rebuild_rv(*parameters)

    # Inputs

    @property
    def size(self) -> Variable:
        """The input that holds the batch shape."""
        return self.once("size", lambda: pt.tensor(shape=(self.declared.ndim - self.ndim_supp,), dtype="int64"))

    def size_for(self, shape: tuple[int, ...]) -> dict[Variable, np.ndarray]:
        """The `size` input for values of this shape."""
        return {self.size: np.array(shape[: len(shape) - self.ndim_supp], int)}

    @property
    def value(self) -> Variable:
        """The input that holds several values of the variable, stacked along a first axis."""
        shape = (None,) * (self.declared.ndim + 1)
        return self.once("value", lambda: pt.tensor(shape=shape, dtype=self.declared.dtype))

    def stack(self, values: np.ndarray) -> dict[Variable, np.ndarray]:
        """The `value` input for these values."""
        return {self.value: values.astype(wide(self.declared.dtype), copy=False)}

    # Graphs

    @cached_property
    def rv(self) -> Variable:
        """The random variable with the batch shape `size`."""
        return resized(self.declared, tuple(self.size), self.others)

    @cached_property
    def _stacked(self) -> Variable:
        """With values for the other random variables, which PyMC would otherwise take for part of this one."""
        return copy_graph([resized(self.declared, (self.value.shape[0], *self.size), self.others)], self.others)[0]

    def _lower(self, graph: Variable) -> Variable:
        return simplest_form([graph], self.others)[0]

    def _formula(self, method: Callable[..., Variable]) -> Variable:
        """PyMC's `method`, such as `pm.logp`, at `value`."""
        return method(self._stacked, self.value, warn_rvs=False)

    def _of_value(self, method: Callable[..., Variable]) -> Variable | None:
        def build() -> Variable | None:
            try:
                return self._lower(self._formula(method))
            except (NotImplementedError, TypeError):  # the second from a CDF that takes one value at a time
                return None

        return self.once(method, build)

    @property
    def logp(self) -> Variable | None:
        """The log density, or the log probability, of `value`."""
        return self._of_value(pm.logp)

    @property
    def logcdf(self) -> Variable | None:
        """log P(Y <= value)."""
        return self._of_value(pm.logcdf)

    @property
    def logccdf(self) -> Variable | None:
        """log P(Y > value)."""
        return self._of_value(pm.logccdf)

    @property
    def icdf(self) -> Variable | None:
        """The quantile at the probability `value`."""
        return self._of_value(pm.icdf)

    def _mean_formula(self) -> Variable:
        if not self.ndim_supp:
            return pt.broadcast_to(_univariate_mean(self.rv), tuple(self.size))
        mean = multivariate_mean(self.rv)
        return pt.broadcast_to(mean, (*self.size, *tuple(mean.shape)[-self.ndim_supp :]))

    @cached_property
    def tail_index(self) -> Variable | None:
        """The order below which moments are finite, where the formula for `mean` may not hold. Otherwise None."""
        return _tail_index(self.rv)

    @cached_property
    def mean(self) -> Variable | None:
        """E[Y] in closed form."""
        try:
            return self._lower(self._mean_formula())
        except (NotImplementedError, UndefinedMomentException):
            return None

    @cached_property
    def n_levels(self) -> Variable | None:
        """The number of levels of a categorical or an ordered distribution, and None for any other."""
        if isinstance(self.declared.owner.op, OrderedRV):
            return self.parameters[-1].shape[-1] + 1
        if family_name(self.declared) == "categorical":
            return self.parameters[-1].shape[-1]
        return None

    @cached_property
    def probabilities(self) -> Variable:
        """The probability of each of the values in `value`, of shape (*size, count)."""
        return pt.moveaxis(pt.exp(self.logp), 0, -1)

    # Numbers

    def evaluate(self, graph: Variable, inputs: Inputs, values: np.ndarray | None = None) -> np.ndarray:
        """One of this distribution's graphs, or a part of `declared`, at `inputs` and a stack of `values`."""
        run = self.once(graph, lambda: _runner(self._lower(graph)))
        with explained(self.name):
            return run(inputs if values is None else {**inputs, **self.stack(values)}, None)

    def bound(self, graph: Variable, inputs: Inputs) -> Callable[[np.ndarray], np.ndarray]:
        """`evaluate` as a function of the values. What does not depend on them, such as a Scan, is computed once."""
        fixed, compute, rest = self.once(("bound", graph), lambda: _split_at(self.value, self._lower(graph)))
        with explained(self.name):
            known = {**inputs, **dict(zip(fixed, compute(inputs), strict=True))}

        def evaluate(values: np.ndarray) -> np.ndarray:
            with explained(self.name):
                return rest(known | self.stack(values), None)

        return evaluate

    def draw(self, inputs: Inputs, random: np.random.Generator) -> np.ndarray:
        """One value, of shape (*size, *support). Raises `CannotDraw` if there is only a density."""
        return self._drawn(self.rv, inputs, random)

    def _drawn(self, rv: Variable, inputs: Inputs, random: np.random.Generator) -> np.ndarray:
        try:
            with explained(self.name):
                run = self.once(("draw", rv), lambda: _runner(self._lower(without_rejection(rv, self.others))))
                return run(inputs, random)
        except NotImplementedError:
            raise CannotDraw(
                f"{self.name!r} cannot be simulated, because its distribution has a density and no way to draw. "
                "Give a pm.CustomDist a random= or a dist= function, and a series an init_dist that is not Flat."
            ) from None

    @cached_property
    def is_custom(self) -> bool:
        """Whether a `pm.CustomDist` is any part of it."""
        return has_custom(self.rv)

    def draws(self, inputs: Inputs, count: int, random: np.random.Generator) -> np.ndarray:
        """Independent values, of shape (count, *size, *support)."""
        # A user's own generator was written for the size that it is given in the model.
        if self.is_custom:
            return np.stack([self.draw(inputs, random) for _ in range(count)])
        return self._drawn(self._stacked, {**inputs, self.value: np.empty((count, *[0] * self.declared.ndim))}, random)


def _runner(graph: Variable) -> Runner:
    """A graph as a function of the values of its inputs, and of a generator if it draws."""
    roots = variable_inputs([graph])
    function = as_function(roots, [graph])

    def argument(x: Variable, inputs: Inputs, random: np.random.Generator | None) -> Any:
        if not isinstance(x.type, RandomType):
            return inputs[x]
        # PyTensor draws from a copy of its generator, so each must be a stream that no other is.
        return np.random.default_rng(0 if random is None else random.integers(2**63))

    def run(inputs: Inputs, random: np.random.Generator | None) -> np.ndarray:
        return np.asarray(function(*(argument(x, inputs, random) for x in roots))[0])

    return run


def _split_at(value: Variable, graph: Variable) -> tuple[list[Variable], Callable[[Inputs], Sequence], Runner]:
    """Stand-ins for the parts of a graph that do not depend on `value`, a function for those, and one for the rest."""
    varying = {value}
    parts: dict[Variable, Variable] = {}
    for step in toposort([graph]):
        if any(x in varying or isinstance(x.type, RandomType) for x in step.inputs):
            varying.update(step.outputs)
            parts |= {x: x.type() for x in step.inputs if x not in varying and x.owner is not None}
    roots = variable_inputs(parts)
    function = as_function(roots, list(parts))
    return (
        list(parts.values()),
        lambda inputs: function(*(inputs[x] for x in roots)),
        _runner(*copy_graph([graph], parts)),
    )


def _call(op: RandomVariable, parameters: Sequence[Variable]) -> Variable:
    return op(*parameters, rng=pt.random.shared_rng(seed=0), return_next_rng=True)[1]


def _is_discrete(rv: Variable) -> bool:
    """PyMC gives some truncated and censored counts the type float."""
    wrapper, mixture = unwrap(rv), mixture_parts(rv)
    if wrapper is not None:
        return _is_discrete(wrapper.inner)
    if not rv.dtype.startswith("float"):
        return True
    return mixture is not None and all(map(_is_discrete, mixture[1]))


def _tail_index(rv: Variable) -> Variable | None:
    """A mixture has the heaviest of its components' tails."""
    mixture = mixture_parts(rv)
    if mixture is None:
        return tail_index(rv)
    indices = [index for index in map(_tail_index, mixture[1]) if index is not None]
    return pt.stack([index.min() for index in indices]).min() if indices else None


def _univariate_mean(rv: Variable) -> Variable:
    """PyMC's mean, which it does not extend to hurdles: that of a mixture is sum_k w_k E[Y_k]."""
    weights, components = mixture_parts(rv) or (None, [])
    if weights is None or len(components) == 1:
        return pymc_mean(rv)
    return sum(weights[..., k] * _univariate_mean(component) for k, component in enumerate(components))


_as_declared: WeakKeyDictionary[Structure, dict[str, ResponseDistribution]] = WeakKeyDictionary()
# Marginal effects predict many times from one fit, and each new distribution would build its graphs again.
_for_new_rows: WeakKeyDictionary[Problem, dict[str, tuple[ResponseDistribution, FittedGraph]]] = WeakKeyDictionary()


def distribution_for(problem: Problem, name: str) -> ResponseDistribution:
    """The distribution of any random variable. A response that PyMC split for its missing values is whole again."""
    structure = problem.structure
    known = _as_declared.setdefault(structure, {})
    if name in known:
        return known[name]
    split = name in split_responses(problem)
    rv = structure.named[f"{name}_observed" if split else name]
    others = structure.values
    if has_named_dims(rv):
        (copied,) = copy_graph([plain_tensor(rv)], {x: value for x, value in others.items() if x is not rv})
        rv = rewrite_graph(copied, include=("lower_xtensor", "useless"))
        others = {}
    while isinstance(rv.owner.op, SpecifyShape):
        rv = rv.owner.inputs[0]
    if isinstance(rv.owner.op, DimShuffle) and rv.owner.op.is_transpose and is_distribution(rv.owner.inputs[0]):
        rv = _transposed(name, rv)
    if getattr(rv.owner.op, "ndim_supp", None) is None:
        raise ModelError(
            f"{name!r} is a transformation of a distribution, which cannot be given a new size. Declare it with "
            "pm.CustomDist(..., dist=), or with its dims in the order that its parameters have."
        )
    if split:
        rv = _whole(rv, observed_mask(structure.named[name]))
    return known.setdefault(name, ResponseDistribution(name, rv, others))


def distribution_of(response: Response) -> ResponseDistribution:
    """The distribution of an observed variable."""
    return distribution_for(response.problem, response.name)


def distribution_for_new_rows(response: Response) -> tuple[ResponseDistribution, FittedGraph]:
    """The distribution of an observed variable with its summaries of the fitted rows kept, and its graph to check."""
    distribution, shape = distribution_of(response), response.values.shape
    # The elements of a lone composition are shares of one total, and not rows.
    is_composition = distribution.discrete or family_name(distribution.declared) == "dirichlet"
    if not shape or (len(shape) <= distribution.ndim_supp and is_composition):
        return distribution, FittedGraph(distribution.declared)
    known = _for_new_rows.setdefault(response.problem, {})
    if response.name not in known:
        kept = with_fitted_summaries(response.problem, distribution.declared, shape[0])
        if kept.graph is not distribution.declared:
            others = {kept.graph if rv is distribution.declared else rv: x for rv, x in distribution.others.items()}
            distribution = ResponseDistribution(response.name, kept.graph, others)
        known[response.name] = distribution, kept
    return known[response.name]


def _transposed(name: str, transposition: Variable) -> Variable:
    """The distribution with transposed parameters, if only its batch axes are transposed. Else `transposition`."""
    distribution = ResponseDistribution(name, transposition.owner.inputs[0], {})
    order = transposition.owner.op.new_order
    n_batch = transposition.ndim - distribution.ndim_supp
    if sorted(order[:n_batch]) != list(range(n_batch)) or any(x.ndim < n_batch for x in distribution.parameters):
        return transposition
    parameters = [x.transpose(*order[:n_batch], *range(n_batch, x.ndim)) for x in distribution.parameters]
    return distribution.with_parameters(parameters)


def _whole(part: Variable, mask: Variable) -> Variable:
    """The distribution of which `part` is the elements that `mask` picks."""
    parts = partly_observed_parts(part)
    if parts is not None:
        return parts[0]

    def is_mask(index: Variable) -> bool:
        return index.dtype == "bool" or (index.owner is not None and isinstance(index.owner.op, Nonzero))

    def unmasked(x: Variable) -> Variable:
        masked = x.owner and isinstance(x.owner.op, AdvancedSubtensor) and any(map(is_mask, x.owner.inputs[1:]))
        return x.owner.inputs[0] if masked else x

    node = part.owner
    whole = _call(node.op, [unmasked(x) for x in node.op.dist_params(node)])
    return change_dist_size(whole, tuple(mask.shape)) if whole.ndim - node.op.ndim_supp < mask.ndim else whole
