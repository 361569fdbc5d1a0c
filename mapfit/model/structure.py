"""A model's graphs with its data taken out. Building them is slow, so models of one form share them."""

import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from cachetools import LRUCache
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import PartialObservedRV, support_point
from pymc.distributions.distribution import _support_point as _support_point_of
from pymc.distributions.shape_utils import _change_dist_size
from pymc.logprob.abstract import _logcdf, _logprob
from pymc.logprob.basic import conditional_logp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.subtensor import AdvancedSubtensor

from mapfit.errors import ModelError
from mapfit.graph.rewrite import copy_graph, has_named_dims, plain, simplest_form
from mapfit.model.identity import data_and_key

# An entry holds graphs but no data, and takes some tens of kilobytes.
_structures: LRUCache[Hashable, "Structure"] = LRUCache(maxsize=64)
_lock = threading.Lock()
_ELEMENTWISE_TRANSFORMS = ("log", "logodds", "interval", "log_exp_m1")


@dataclass(frozen=True, eq=False)
class Parameter:
    """A free variable. `value` stands for it, on the scale declared, in every graph.

    If it has a transform, `maps` holds the unconstrained variable, the graph from that to the value,
    and the graph back. It is `elementwise` if each element has a range of its own.
    """

    name: str
    value: Variable
    start: Variable
    parents: tuple[str, ...]
    transform: Any
    elementwise: bool = True
    maps: tuple[Variable, Variable, Variable] | None = None

    @property
    def discrete(self) -> bool:
        return not self.value.dtype.startswith("float")


@dataclass(frozen=True)
class DeclaredTerm:
    """One term of the model's log density. An observed one also has its `response`."""

    name: str
    kind: Literal["observed", "potential", "prior"]
    graph: Variable
    response: Any = None


@dataclass(frozen=True, eq=False)
class Structure:
    """`named` is a copy of the model's own variables, in which `inputs` stand for the data."""

    named: Mapping[str, Variable]
    inputs: tuple[Variable, ...]
    responses: Mapping[str, Variable]
    values: Mapping[Variable, Variable]  # what replaces each random variable: a parameter or a response
    parameters: tuple[Parameter, ...]
    terms: tuple[DeclaredTerm, ...]
    deterministics: tuple[str, ...]

    def __getstate__(self) -> tuple[dict, list]:
        """With the methods that PyMC registered for each CustomDist's class, which another process would lack."""
        ops = (getattr(step.op, "base_rv_op", step.op) for step in toposort(list(self.named.values())))
        kinds = {type(op) for op in ops if isinstance(op, CustomDistRV | CustomSymbolicDistRV)}
        tables = (_logprob, _logcdf, _support_point_of, _change_dist_size)
        return vars(self), [(t, kind, t.registry[kind]) for t in tables for kind in kinds if kind in t.registry]

    def __setstate__(self, state: tuple[dict, list]) -> None:
        vars(self).update(state[0])
        for table, kind, method in state[1]:
            if kind not in table.registry:
                table.register(kind, method)

    def lower(self, graphs: Sequence[Variable]) -> list[Variable]:
        """Graphs of the variables in `named`, as graphs of the parameters and the data."""
        return simplest_form(graphs, self.values)

    def log_jacobian(self, parameter: Parameter) -> Variable:
        """The log Jacobian of a parameter's transform, as a graph of its unconstrained variable."""
        assert parameter.maps is not None
        rv = self.named[parameter.name]
        like = parameter.transform.forward(rv, *rv.owner.inputs)
        return self.lower([parameter.transform.log_jac_det(_like(like, parameter.maps[0]), *rv.owner.inputs)])[0]

    @cached_property
    def parameter_inputs(self) -> frozenset[Variable]:
        """The inputs that a parameter's shape, start or support depends on."""
        graphs = [graph for p in self.parameters for graph in (p.start, *(p.maps or ()))]
        return frozenset(ancestors(graphs)).intersection(self.inputs)

    @cached_property
    def index_inputs(self) -> frozenset[Variable]:
        """The inputs that pick elements of something, as group numbers do."""
        steps = toposort([density.graph for density in self.terms])
        indices = (x for step in steps if isinstance(step.op, AdvancedSubtensor) for x in step.inputs[1:])
        return frozenset(indices).intersection(self.inputs)

    @cached_property
    def deterministic_graphs(self) -> dict[str, Variable]:
        graphs = self.lower([self.named[name] for name in self.deterministics])
        return dict(zip(self.deterministics, graphs, strict=True))


def structure_of(model: Any) -> tuple[Structure, list[Variable]]:
    """The model's structure, and its own variables that hold the data for the structure's inputs."""
    responses = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    outputs = [*model.named_vars.values(), *responses]
    data, key = data_and_key(model, outputs)
    with _lock:
        structure = _structures.get(key)
    if structure is None:
        structure = _build(model, outputs, data)
        if key is not None:
            with _lock:
                _structures[key] = structure
    return structure, data


def _build(model: Any, outputs: list[Variable], data: list[Variable]) -> Structure:
    inputs = {x: x.type(name=x.name) for x in data}
    # Interpolated reads its table while it builds, so that stays a constant.
    tables = [x for step in toposort(outputs) if "Interpolated" in type(step.op).__name__ for x in step.inputs]
    kept = (x for x in ancestors(outputs) if isinstance(x, Constant) and (x not in inputs or x in tables))
    copies = {x: type(x)(x.type, x.data.copy(), x.name) for x in kept if isinstance(x.data, np.ndarray)}
    copied = copy_graph(outputs, inputs | copies)
    named = dict(zip(model.named_vars, copied, strict=False))
    responses = dict(zip((rv.name for rv in model.observed_RVs), copied[len(named) :], strict=True))
    free = {rv.name: plain(rv).type(name=rv.name) for rv in model.free_RVs}
    values = {named[name]: _like(named[name], x) for name, x in free.items()}
    values |= {named[name]: response for name, response in responses.items()}

    transforms = {rv.name: model.rvs_to_transforms[rv] for rv in model.free_RVs}
    informative = [x for x in values if x.name in responses or not _says_nothing(x, transforms[x.name])]
    logps = _log_densities(informative, values)
    named_graphs = [(x.name, "observed" if x.name in responses else "prior", logps[x]) for x in informative]
    named_graphs += [(x.name, "potential", named[x.name]) for x in model.potentials]
    named_graphs.sort(key=lambda term: list(named).index(term[0]))
    graphs = simplest_form([graph for *_, graph in named_graphs] + list(responses.values()), values)
    lowered = dict(zip(responses, graphs[len(named_graphs) :], strict=True))
    terms = tuple(
        DeclaredTerm(name, kind, graph, lowered.get(name))  # type: ignore[arg-type]
        for (name, kind, _), graph in zip(named_graphs, graphs, strict=False)
    )
    _refuse_random(terms)
    parameters = tuple(_parameter(named[name], free, transforms[name], values) for name in free)
    deterministics = tuple(x.name for x in model.deterministics)
    return Structure(named, tuple(inputs.values()), responses, values, parameters, terms, deterministics)


def _says_nothing(rv: Variable, transform: Any) -> bool:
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
    stand_ins = {rv: rv.type(name=rv.name) for rv in values}
    # PyMC would spend its time on the flat priors' densities, which are zero.
    flat = {rv: stand_ins[rv] for rv in values if rv not in rvs}
    copies = copy_graph(rvs, flat)
    try:
        logps = conditional_logp({c: stand_ins[rv] for c, rv in zip(copies, rvs, strict=True)}, warn_rvs=False)
    except (NotImplementedError, RuntimeError, TypeError) as error:
        names = ", ".join(rv.name for rv in rvs)
        raise ModelError(f"PyMC cannot write down the log density of this model ({names}): {error}") from error
    graphs = copy_graph([logps[stand_ins[rv]] for rv in rvs], {stand_ins[rv]: values[rv] for rv in values})
    return dict(zip(rvs, graphs, strict=True))


def _refuse_random(terms: Iterable[DeclaredTerm]) -> None:
    for density in terms:
        for x in ancestors([density.graph]):
            if x.owner and isinstance(x.owner.op, RandomVariable):
                raise ModelError(
                    f"The log density of {density.name!r} involves a random draw ({x.name or x.owner.op}), so it "
                    "has no maximum. Use the full data rather than a Minibatch, and variables of this model only."
                )


def _parameter(
    rv: Variable, free: Mapping[str, Variable], transform: Any, values: Mapping[Variable, Variable]
) -> Parameter:
    name, value, arguments = rv.name, free[rv.name], rv.owner.inputs
    if isinstance(rv.owner.op, PartialObservedRV):
        return Parameter(name, value, pt.zeros(rv.owner.inputs[1].sum()), (), None)
    (start,) = simplest_form([_support_point(rv)], {x: v for x, v in values.items() if x is not rv})
    # A support point may ask a variable for its shape, which must not need a draw.
    drawn = [
        x for x in ancestors([start]) if x.owner and isinstance(x.owner.op, RandomVariable) and hasattr(x, "dtype")
    ]
    (start,) = copy_graph(
        [start], {x: pt.zeros(x.owner.op.infer_shape(x.owner, _shapes(x.owner))[1], x.dtype) for x in drawn}
    )
    others = [x for x in values if x is not rv]
    parents = tuple(x.name for x in ancestors([rv], others) if x in others and x.name in free)
    if transform is None:
        return Parameter(name, value, start, parents, None)
    forward = transform.forward(values[rv], *arguments)
    unconstrained = plain(forward).type(name=f"{name}_{transform.name}__")
    backward = transform.backward(_like(forward, unconstrained), *arguments)
    backward, forward = simplest_form([backward, forward], values)
    box = transform.name in _ELEMENTWISE_TRANSFORMS and not set(ancestors([backward])) & set(free.values())
    return Parameter(name, value, start, parents, transform, box, (unconstrained, backward, forward))


def _shapes(step: Apply) -> list[tuple | None]:
    return [tuple(x.shape) if hasattr(x, "ndim") else None for x in step.inputs]


def _support_point(rv: Variable) -> Variable:
    try:
        return support_point(rv)
    except NotImplementedError:
        return pt.zeros(plain(rv).shape)
