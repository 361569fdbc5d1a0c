"""A model's graphs with its data taken out. Building them is slow, so models of one form share them."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.logprob.basic import conditional_logp
from pymc.logprob.transforms import Transform
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from mapfit.compat.pymc import (
    Registration,
    custom_registrations,
    is_custom,
    is_series,
    logp_by_time,
    partly_observed_parts,
    restore_registrations,
    size_argument,
)
from mapfit.compat.pytensor import without_tracebacks
from mapfit.errors import ModelError
from mapfit.graph.backends.tensor_ops import PASS_THROUGH
from mapfit.graph.equations import with_data_in_theta
from mapfit.graph.rewrite import (
    copy_graph,
    copy_node,
    has_named_dims,
    operations_under,
    plain_tensor,
    simplest_form,
    variable_inputs,
)
from mapfit.graph.tracing.folding import Folder, is_matmul
from mapfit.graph.tracing.settings import with_steps_at_once
from mapfit.model.areal import missing_log_normaliser
from mapfit.model.closures import may_read_from_outside, with_own_arrays, without_closures
from mapfit.model.gaps import has_normal_gaps, logp_with_gaps
from mapfit.model.identity import data_and_key, size_inputs
from mapfit.model.kronecker import kronecker_logp

type TermKind = Literal["observed", "potential", "prior"]

_ELEMENTWISE_TRANSFORMS = ("log", "logodds", "interval", "log_exp_m1")
_PLAIN_OPS = (Elemwise, DimShuffle, Subtensor, AdvancedSubtensor, Sum, MakeVector)


class TransformGraphs(NamedTuple):
    """A variable's transform, as graphs."""

    unconstrained: Variable
    backward: Variable  # the value, from `unconstrained`
    forward: Variable  # the unconstrained value, from the value


@dataclass(frozen=True, eq=False)
class Parameter:
    """A free variable. `value` stands for it, on the scale declared, in every graph.

    `start` is the graph of PyMC's initial value, and `parents` names the free variables in its distribution.
    If it has a `transform`, `maps` holds that as graphs. It is `elementwise` if each element has a range of its own.
    """

    name: str
    value: Variable
    start: Variable
    parents: tuple[str, ...]
    transform: Transform | None
    elementwise: bool = True
    maps: TransformGraphs | None = None

    @property
    def discrete(self) -> bool:
        """Whether it takes whole numbers. `Problem.role` says what a fit does with it."""
        return not self.value.dtype.startswith("float")

    @cached_property
    def constant_start(self) -> np.ndarray | None:
        """The value of `start`, if that reads neither data nor other variables. All fits share it."""
        if variable_inputs([self.start]):
            return None
        start = np.asarray(Folder({}).value(self.start))
        return np.broadcast_to(start, start.shape)

    @property
    def transform_name(self) -> str:
        """PyMC's name for its transform, or the empty string if it has none."""
        return getattr(self.transform, "name", "")


@dataclass(frozen=True)
class DeclaredTerm:
    """One term of the model's log density. An observed one also has its `response`."""

    name: str
    kind: TermKind
    graph: Variable
    response: Variable | None = None


@dataclass(frozen=True, eq=False)
class Structure:
    """A model without its data. `named` is a copy of the model's own variables, in which `inputs` stand for data."""

    named: Mapping[str, Variable]
    inputs: tuple[Variable, ...]
    responses: Mapping[str, Variable]
    values: Mapping[Variable, Variable]  # what replaces each random variable: a parameter or a response
    parameters: tuple[Parameter, ...]
    terms: tuple[DeclaredTerm, ...]
    deterministics: tuple[str, ...]

    def __getstate__(self) -> tuple[dict, list[Registration]]:
        steps = toposort(list(self.named.values()))
        return vars(self), custom_registrations(step.op for step in steps)

    def __setstate__(self, state: tuple[dict, list[Registration]]) -> None:
        attributes, registrations = state
        vars(self).update(attributes)
        restore_registrations(registrations)

    def parameters_named(self, names: Collection[str]) -> list[Parameter]:
        """The free variables that have these names, in the order declared."""
        return [p for p in self.parameters if p.name in names]

    def sizes_of(self, name: str) -> list[Variable]:
        """The inputs that hold the size of a random variable or of its components, and so can resize it."""
        return [x for x in size_inputs(self.named[name], self.values) if x in self.inputs]

    def declared_distribution(self, parameter: Parameter) -> Variable:
        """A free variable's distribution, without any transposition or named dims that PyMC put around it."""
        rv = self.named[parameter.name]
        while isinstance(rv.owner.op, (DimShuffle, *PASS_THROUGH)):
            rv = rv.owner.inputs[0]
        return rv

    def lower(self, graphs: Sequence[Variable]) -> list[Variable]:
        """Graphs of the variables in `named`, as graphs of the parameters and the data."""
        return simplest_form(graphs, self.values)

    def log_jacobian(self, parameter: Parameter) -> Variable:
        """The log Jacobian of a parameter's transform, as a graph of its unconstrained variable."""
        assert parameter.transform is not None
        assert parameter.maps is not None
        rv = self.named[parameter.name]
        like = parameter.transform.forward(rv, *rv.owner.inputs)
        unconstrained = _like(like, parameter.maps.unconstrained)
        return self.lower([parameter.transform.log_jac_det(unconstrained, *rv.owner.inputs)])[0]

    @cached_property
    def parameter_inputs(self) -> frozenset[Variable]:
        """The inputs that a parameter's shape, start or support depends on."""
        graphs = [graph for p in self.parameters for graph in (p.start, *(p.maps or ()))]
        return frozenset(ancestors(graphs)).intersection(self.inputs)

    @cached_property
    def deterministic_graphs(self) -> dict[str, Variable]:
        """The lowered graph of each Deterministic, by name."""
        graphs = self.lower([self.named[name] for name in self.deterministics])
        return dict(zip(self.deterministics, graphs, strict=True))


def structure_of(model: pm.Model) -> tuple[Structure, list[Variable]]:
    """The model's structure, and its own variables that hold the data for the structure's inputs."""
    responses = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    outputs = [*model.named_vars.values(), *responses]
    if any(may_read_from_outside(x.owner) for x in ancestors(outputs) if x.owner):
        outputs = with_data_in_theta(without_closures(outputs, model.basic_RVs))
    data, key = data_and_key(model, outputs)
    built = [] if key is None else _built(key)
    if not built:
        built.append(_build(model, outputs, data))
    return built[0], data


@lru_cache(maxsize=64)
def _built(key: Hashable) -> list[Structure]:
    """The list that holds the structure with this key, once it is built. It takes some tens of kilobytes."""
    return []


@without_tracebacks()
def _build(model: pm.Model, outputs: list[Variable], data: list[Variable]) -> Structure:
    inputs = {x: x.type(name=x.name) for x in data}
    # Interpolated reads its table while it builds, so that stays a constant.
    tables = [x for step in toposort(outputs) if "Interpolated" in type(step.op).__name__ for x in step.inputs]
    kept = (x for x in ancestors(outputs) if isinstance(x, Constant) and (x not in inputs or x in tables))
    copies = {x: type(x)(x.type, x.data.copy(), x.name) for x in kept if isinstance(x.data, np.ndarray)}
    copied = with_own_arrays(copy_graph(outputs, inputs | copies))
    named = dict(zip(model.named_vars, copied, strict=False))
    responses = dict(zip((rv.name for rv in model.observed_RVs), copied[len(named) :], strict=True))
    free = {rv.name: plain_tensor(rv).type(name=rv.name) for rv in model.free_RVs}
    values = {named[name]: _like(named[name], x) for name, x in free.items()}
    values |= {named[name]: response for name, response in responses.items()}

    transforms = {rv.name: model.rvs_to_transforms[rv] for rv in model.free_RVs}
    terms = _terms(model, named, responses, values)
    parameters = tuple(_parameter(named[name], free, transforms[name], values) for name in free)
    deterministics = tuple(x.name for x in model.deterministics)
    return Structure(named, tuple(inputs.values()), responses, values, parameters, terms, deterministics)


def _terms(
    model: pm.Model,
    named: Mapping[str, Variable],
    responses: Mapping[str, Variable],
    values: Mapping[Variable, Variable],
) -> tuple[DeclaredTerm, ...]:
    """The terms of the log density in the order declared, less the priors that are zero everywhere."""
    flat = {rv.name for rv in model.free_RVs if _says_nothing(named[rv.name], model.rvs_to_transforms[rv])}
    logps = _log_densities([rv for rv in values if rv.name not in flat], values)
    kinds: dict[str, TermKind] = {rv.name: "observed" if rv.name in responses else "prior" for rv in logps}
    graphs = {rv.name: logp for rv, logp in logps.items()}
    for rv in logps:
        normaliser = missing_log_normaliser(rv, values)
        if normaliser is not None:
            graphs[rv.name] += normaliser
    for name, response in responses.items():
        if is_series(named[name]) and graphs[name].ndim == 0:
            graphs[name] = logp_by_time(graphs[name], response)
    for potential in model.potentials:
        kinds[potential.name] = "potential"
        graphs[potential.name] = named[potential.name]
    for name, response in responses.items():
        # Values that another term reads must stay in the joint density, to be integrated out with that term.
        if has_normal_gaps(named[name]) and not _gaps_are_read(name, named, values, graphs):
            graphs[name] = logp_with_gaps(named[name], response)
        whole = kronecker_logp(named[name], response)
        if whole is not None:
            graphs[name] = whole
    names = [name for name in named if name in graphs]
    # They are lowered together, so that they go on sharing their nodes.
    lowered = simplest_form([*(graphs[name] for name in names), *responses.values()], values)
    lowered_responses = dict(zip(responses, lowered[len(names) :], strict=True))
    discrete = {plain_tensor(values[named[rv.name]]) for rv in model.free_RVs if not rv.dtype.startswith("float")}
    if discrete:  # a sum over them needs to see which of their elements each step reads
        lowered = [x if discrete.isdisjoint(ancestors([x])) else with_steps_at_once(x) for x in lowered]
    terms = tuple(
        DeclaredTerm(name, kinds[name], graph, lowered_responses.get(name))
        for name, graph in zip(names, lowered, strict=False)
    )
    _refuse_random(terms)
    return terms


def _gaps_are_read(
    name: str, named: Mapping[str, Variable], values: Mapping[Variable, Variable], graphs: Mapping[str, Variable]
) -> bool:
    """Whether any of the terms `graphs`, other than its own, uses the missing part of the response `name`."""
    missing = next(rv for rv in named[name].owner.outputs if rv is not named[name])
    others = [graph for other, graph in graphs.items() if other not in (name, missing.name)]
    return not {missing, values[missing]}.isdisjoint(ancestors(others))


def _says_nothing(rv: Variable, transform: Transform | None) -> bool:
    """Whether a prior's log density is zero wherever its transform can reach."""
    logarithmic = getattr(transform, "name", None) == "log"
    return isinstance(rv.owner.op, pm.Flat) or (isinstance(rv.owner.op, pm.HalfFlat) and logarithmic)


def _like(rv: Variable, x: Variable) -> Variable:
    """`x` with the named dims of `rv`, if that has any."""
    if not has_named_dims(rv):
        return x
    from pytensor.xtensor import as_xtensor

    return as_xtensor(x, dims=rv.dims)


def _log_densities(rvs: list[Variable], values: Mapping[Variable, Variable]) -> dict[Variable, Variable]:
    """The log density of each of `rvs`.

    PyMC first rewrites the graph, to derive distributions and to simplify, and that is a third of a first fit's time.
    Univariate distributions of plain arithmetic and indexing need neither, as tracing does its own simplifying.
    """
    sizes = [size for size in map(size_argument, values) if size is not None]  # which no density reads
    are_plain = all(isinstance(rv.owner.op, RandomVariable) and not rv.owner.op.ndim_supp for rv in rvs) and all(
        type(step.op) in _PLAIN_OPS or is_matmul(step.op) or step.outputs[-1] in values
        for step in toposort(rvs, blockers=sizes)
    )
    try:
        graphs = _as_declared(rvs, values) if are_plain else _after_rewriting(rvs, values)
    except (IndexError, NotImplementedError, RuntimeError, TypeError) as error:
        names = ", ".join(rv.name for rv in rvs)
        raise ModelError(f"PyMC cannot write down the log density of this model ({names}): {error}") from error
    return dict(zip(rvs, graphs, strict=True))


def _as_declared(rvs: list[Variable], values: Mapping[Variable, Variable]) -> list[Variable]:
    inputs = map(_folded, copy_graph([x for rv in rvs for x in rv.owner.inputs], values))
    copies = [copy_node(rv.owner, [next(inputs) for _ in rv.owner.inputs])[rv.index] for rv in rvs]
    return [pm.logp(copy, values[rv], warn_rvs=False) for rv, copy in zip(rvs, copies, strict=True)]


def _folded(x: Variable) -> Variable:
    """`x` as a constant, if it is computed from constants alone. Some formulas ask, as for a limit that is infinite."""
    if x.owner is None or variable_inputs([x]):
        return x
    return x.type.make_constant(np.asarray(Folder({}).value(x), x.dtype))


def _after_rewriting(rvs: list[Variable], values: Mapping[Variable, Variable]) -> list[Variable]:
    stand_ins = {rv: rv.type(name=rv.name) for rv in values}
    # PyMC would spend its time on the flat priors' densities, which are zero.
    flat = {rv: stand_ins[rv] for rv in values if rv not in rvs}
    copies = copy_graph(rvs, flat)
    logps = conditional_logp({c: stand_ins[rv] for c, rv in zip(copies, rvs, strict=True)}, warn_rvs=False)
    return copy_graph([logps[stand_ins[rv]] for rv in rvs], {stand_ins[rv]: values[rv] for rv in values})


def _refuse_random(terms: Iterable[DeclaredTerm]) -> None:
    for term in terms:
        draws = [op for op in operations_under([term.graph]) if isinstance(op, RandomVariable)]
        if draws:
            names = [x.name for x in ancestors([term.graph]) if x.name and x.owner and x.owner.op in draws]
            raise ModelError(
                f"The log density of {term.name!r} involves a random draw ({names[0] if names else draws[0]}), so it "
                "has no maximum. Use the full data rather than a Minibatch, and variables of this model only."
            )


def _parameter(
    rv: Variable, free: Mapping[str, Variable], transform: Transform | None, values: Mapping[Variable, Variable]
) -> Parameter:
    name = rv.name
    value = free[name]
    partly_observed = partly_observed_parts(rv)
    if partly_observed is not None:
        _, missing = partly_observed
        start = pt.zeros(missing.sum())
        if rv.dtype.startswith("float"):  # its density may have no value at zero
            start += next(values[part] for part in rv.owner.outputs if part is not rv).mean()
        return Parameter(name, value, simplest_form([start], {})[0], (), None)
    start = _start(rv, values)
    others = [x for x in values if x is not rv]
    parents = tuple(x.name for x in ancestors([rv], others) if x in others and x.name in free)
    if transform is None:
        return Parameter(name, value, start, parents, None)
    forward = transform.forward(values[rv], *rv.owner.inputs)
    unconstrained = plain_tensor(forward).type(name=f"{name}_{transform.name}__")
    backward = transform.backward(_like(forward, unconstrained), *rv.owner.inputs)
    backward, forward = simplest_form([backward, forward], values)
    has_fixed_range = set(free.values()).isdisjoint(ancestors([backward]))
    elementwise = transform.name in _ELEMENTWISE_TRANSFORMS and has_fixed_range
    return Parameter(
        name, value, start, parents, transform, elementwise, TransformGraphs(unconstrained, backward, forward)
    )


def _shape_with_ones(x: Variable) -> tuple[Variable, ...]:
    """The shape of `x`, with a constant for each axis that broadcasts. PyTensor lets no other length of one do so."""
    return tuple(pt.constant(1, dtype="int64") if known == 1 else x.shape[i] for i, known in enumerate(x.type.shape))


def _without_static_shape(rv: Variable) -> Variable:
    """A CustomDist whose support point follows its size. PyMC would take the shape that it was declared with."""
    step = rv.owner
    if (
        not (is_custom(step.op) and isinstance(step.op, RandomVariable))
        or step.op.ndim_supp
        or size_argument(rv) is None
    ):
        return rv
    draw = rv.type.clone(shape=tuple(1 if length == 1 else None for length in rv.type.shape))()
    return Apply(step.op, step.inputs, [step.outputs[0].type(), draw]).outputs[1]


def _start(rv: Variable, values: Mapping[Variable, Variable]) -> Variable:
    """The graph of PyMC's support point for `rv`, or of zeros if it has none."""
    try:
        point = support_point(_without_static_shape(rv))
    except NotImplementedError:
        point = pt.zeros(plain_tensor(rv).shape)
    (start,) = simplest_form([point], {x: value for x, value in values.items() if x is not rv})
    # A support point may ask a variable for its shape, which must not need a draw.
    stand_ins = {}
    for x in ancestors([start]):
        if x.owner and isinstance(x.owner.op, RandomVariable) and isinstance(x.type, pt.TensorType):
            shapes = [_shape_with_ones(i) if isinstance(i.type, pt.TensorType) else None for i in x.owner.inputs]
            stand_ins[x] = pt.zeros(x.owner.op.infer_shape(x.owner, shapes)[1], x.dtype)
    return copy_graph([start], stand_ins)[0]
