"""A model's structure, bound to a private copy of its data."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pymc as pm
import xarray as xr
from pymc.logprob.transforms import Transform
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors

from mapfit.errors import ModelError, listing, names_of, unknown_name
from mapfit.graph.rewrite import copy_graph, plain_tensor, variable_inputs
from mapfit.graph.tracing.folding import Folder
from mapfit.model.discrete_ranges import FIRST_REACH
from mapfit.model.layout import Coords, Layout, by_name
from mapfit.model.private_copy import numeric_copy, numeric_view
from mapfit.model.responses import (
    check_response,
    imputed_variables,
    observations_in_a_row,
    present_elements,
    reads_own_gaps,
)
from mapfit.model.rows import RowMap, TermShape, map_rows
from mapfit.model.structure import Parameter, Structure, TransformGraphs, structure_of
from mapfit.model.summation import Summation, summation_of
from mapfit.model.usage import sources

if TYPE_CHECKING:  # importing formulas is slow
    from mapfit.formula.specification import Specification

# What a fit does with a free variable.
type Role = Literal["estimated", "fixed", "integrated", "summed"]

# The cached properties of a `Problem` that only the inputs of its parameters can change.
_ABOUT_PARAMETERS = ("imputed", "summed", "absent", "parameters", "_starts", "layout", "start", "support")


@dataclass(frozen=True, eq=False)
class BoundTerm:
    """One term of the log density. `elements` lists those of its elements that count, if not all do."""

    name: str
    role: Literal["likelihood", "penalty", "prior"]
    graph: Variable
    elements: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Problem:
    """Everything about a model that a fit needs. Later changes to the user's model do not reach it."""

    structure: Structure
    data: dict[Variable, Any]  # for each of the structure's inputs
    dims: Mapping[str, tuple[str | None, ...]]
    coords: Coords
    dim_lengths: Mapping[str, Variable]  # the input that holds a dim's length, where there is one
    initvals: Mapping[str, Any] = field(default_factory=dict)  # as declared in the model
    penalties: tuple[str, ...] = ()
    discrete: dict[str, np.ndarray] = field(default_factory=dict)  # the values of the variables whose role is "fixed"
    weights: np.ndarray | None = None  # one for each row before any is left out
    has_sampling_weights: bool = False  # whether those are a survey's, scaled to a mean of 1, and not frequencies
    specification: "Specification | None" = None  # the formula, for a model that was built from one
    random: tuple[str, ...] = ()  # the random effects
    quadrature: int = 1  # the number of nodes on which they are integrated
    chooses_nodes: bool = False  # whether a fit may raise that number
    integrated_coefficients: tuple[int, ...] = ()  # the positions that REML integrates over, where a value is a start
    zeros: tuple[tuple[str, int], ...] = ()  # the elements, by variable, that are fixed at a lower bound of zero
    reach: int = FIRST_REACH  # how many values past its start a discrete variable with no bound is summed over
    # In a resample of clusters, how often each element under the integral and each random effect occurs.
    copies: tuple[np.ndarray, np.ndarray] | None = None
    effects_as_parameters: tuple[str, ...] = ()  # in a `joint` problem, those that were its random effects
    read_gaps: frozenset[str] = frozenset()  # the missing values of each response whose own density reads them

    @cached_property
    def joint(self) -> "Problem":
        """The problem with its random effects as parameters."""
        if not self.random:
            return self
        joint = replace(self, random=(), quadrature=1, effects_as_parameters=self.random)
        vars(joint)["_starts"] = self._starts  # they are the same, and a long series takes a Scan to find
        return joint

    @cached_property
    def imputed(self) -> dict[str, str]:
        """The variables that PyMC made for missing responses and nothing else uses, with their responses."""
        return {name: base for name, base in imputed_variables(self.structure).items() if name not in self.read_gaps}

    @cached_property
    def summed(self) -> tuple[str, ...]:
        """The discrete variables that are not fixed, and on which the data depend."""
        open_ = [p for p in self.structure.parameters if p.discrete and p.name not in self.discrete]
        if not open_:
            return ()
        graphs = {term.name: term.graph for term in self.structure.terms if term.name not in self.imputed}
        names = {p.name for p in open_}
        needed = sources([graph for name, graph in graphs.items() if name not in names])
        for p in reversed(open_):
            if p.value in needed and p.name in graphs:
                needed |= sources([graphs[p.name]])
        return tuple(p.name for p in open_ if p.value in needed and p.name not in self.imputed)

    @cached_property
    def absent(self) -> frozenset[str]:
        """The missing responses and the discrete variables on which no data depend. Their densities add up to one."""
        open_ = {p.name for p in self.structure.parameters if p.discrete} - self.discrete.keys()
        return frozenset(self.imputed) | (open_ - set(self.summed))

    def role(self, variable: Parameter) -> Role:
        """What a fit does with one of the structure's free variables.

        Random effects and missing responses are ``"integrated"`` out. A discrete variable is ``"summed"`` out, or is
        ``"fixed"``, and then a constant in every graph. A continuous one that `fixed=` names is still
        ``"estimated"`` here: the density keeps its derivatives in it, and the target leaves it out of the search.
        """
        if variable.name in self.random or variable.name in self.absent:
            return "integrated"
        if variable.name in self.summed:
            return "summed"
        return "fixed" if variable.name in self.discrete else "estimated"

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        """The variables in the parameter vector: those that are not integrated or summed out."""
        return tuple(p for p in self.structure.parameters if self.role(p) in ("estimated", "fixed"))

    @cached_property
    def _starts(self) -> dict[Parameter, np.ndarray]:
        """PyMC's own initial point."""
        starts: dict[Parameter, np.ndarray] = {}
        for parameter in self.structure.parameters:
            with explained(parameter.name):
                start = parameter.constant_start
                if start is None:
                    start = Folder(self.data | {p.value: x for p, x in starts.items()}).value(parameter.start)
            given = self.discrete.get(parameter.name, self.initvals.get(parameter.name))
            starts[parameter] = np.asarray(start) if given is None else np.broadcast_to(given, np.shape(start))
            if parameter.discrete:
                starts[parameter] = starts[parameter].astype(np.int64)
        return starts

    @property
    def discrete_starts(self) -> dict[str, np.ndarray]:
        """A value in the support of each discrete variable, by name."""
        return {p.name: start for p, start in self._starts.items() if p.discrete}

    def data_of(self, name: str) -> Any:
        """The value of the `pm.Data` with this name."""
        return self.data[self.structure.named[name]]

    def shape_of(self, name: str) -> tuple[int, ...]:
        """The shape of a free variable, whatever its role."""
        return next(start.shape for p, start in self._starts.items() if p.name == name)

    @cached_property
    def layout(self) -> Layout:
        """The positions and labels of `parameters` in the parameter vector."""
        return Layout({p.name: self._starts[p].shape for p in self.parameters}, self.dims, self.coords)

    @cached_property
    def start(self) -> np.ndarray:
        """PyMC's initial point, as a parameter vector on the scale declared."""
        return np.concatenate([self._starts[p].ravel() for p in self.parameters], dtype=float)

    @cached_property
    def support(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper bounds, each of shape (parameters,), that the transforms imply by themselves."""
        lower, upper = np.full(self.layout.size, -np.inf), np.full(self.layout.size, np.inf)
        for p in self.parameters:
            if p.maps is None:
                continue
            columns = self.layout.columns[p.name]
            if p.elementwise:
                ends = _constant_range(p.maps, columns.shape) or _range(p.maps, columns.shape, self.data)
                lower[columns], upper[columns] = ends
            else:
                lower[columns], upper[columns] = _joint_range(p.transform)
        return lower, upper

    def known_positive(self, lower: np.ndarray) -> np.ndarray:
        """The mask of the parameters with these `lower` bounds that tracing may take to be above zero."""
        positive = lower >= 0
        for name, element in self.zeros:
            positive[self.layout.columns[name].flat[element]] = False
        return positive

    def folder(self, sample: np.ndarray | None = None) -> Folder:
        """A new `Folder` for tracing graphs, in which the estimated variables vary and all else is constant."""
        columns = {p.value: self.layout.columns[p.name] for p in self.parameters if self.role(p) == "estimated"}
        constants = {p.value: x for p, x in self._starts.items() if p.value not in columns}
        # Random effects have no value of their own here. What depends on them goes through the marginal density.
        constants |= {p.value: x * np.nan for p, x in self._starts.items() if p.name in self.random}
        return Folder(self.data | constants, columns, self.start if sample is None else sample)

    def terms(self, folder: Folder) -> tuple[tuple[BoundTerm, ...], RowMap]:
        """The terms of the log density, and the rows of those that are likelihood."""
        if self.summed:
            return self.summation.terms, self.summation.rows
        terms, shapes = self._declared_terms(folder)
        return terms, map_rows(shapes)

    @cached_property
    def summation(self) -> Summation:
        """The sum over the variables in `summed`, of which there must be some."""
        folder = self.folder()
        with explained(self.summed[0]):
            return summation_of(self, folder, *self._declared_terms(folder))

    def refuse_summed(self, graph: Variable, what: str) -> None:
        """Raise a ModelError, which begins with `what`, if `graph` depends on a discrete variable that has no value."""
        names = self.discrete_in(graph)
        if names:
            raise ModelError(
                f"{what} depends on {names[0]!r}, which is discrete and was summed out, so it has no one value. Use "
                f"class_probabilities({names[0]!r}) or simulate, or fit with mcmc=True and use the draws in idata."
            )

    def discrete_in(self, graph: Variable) -> list[str]:
        """The discrete variables with no value on which a graph depends, other than missing responses."""
        names = {*self.summed, *self.absent} - self.imputed.keys()
        used = sources([graph]) if names else set()
        open_ = self.structure.parameters_named(names)
        return [p.name for p in open_ if p.value in used or self.structure.named[p.name] in used]

    def joint_vector(self, theta: np.ndarray, latent: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        """The parameter vector of `joint`, with the random effects at their values in `latent`, or at their starts."""
        vector = self.joint.start.copy()
        for name, values in {**self.layout.point(theta), **(latent or {})}.items():
            vector[self.joint.layout.columns[name]] = values
        return vector

    def _declared_terms(self, folder: Folder) -> tuple[tuple[BoundTerm, ...], list[TermShape]]:
        terms, shapes = [], []
        for term in self.structure.terms:
            name, graph = term.name, term.graph
            if name in self.absent:
                continue
            with explained(name):
                folder.learn([graph])
            if term.kind == "prior" or name in self.penalties:
                terms.append(BoundTerm(name, "prior" if term.kind == "prior" else "penalty", graph))
                continue
            shape = folder.shapes[graph]
            present = elements = None
            observations: int | np.ndarray = 1
            if term.response is not None:
                check_response(term, self.structure, folder)
                observations = observations_in_a_row(term, self.structure, folder)
                name, shape, present, elements = present_elements(term, self.structure, folder)
            dims = self.dims.get(name, ()) if shape else ()
            dim = dims[0] if dims else None
            shapes.append(TermShape(name, term.kind == "potential", shape, present, dim, observations))
            terms.append(BoundTerm(name, "likelihood", graph, elements))
        return tuple(terms), shapes

    def graph(self, what: str | Variable) -> Variable:
        """The graph for a name in the model, or for an expression of the model's variables."""
        named = self.structure.named
        if isinstance(what, str):
            if what not in named:
                raise unknown_name(what, named, "the model")
            known = self.structure.deterministic_graphs
            return known[what] if what in known else self.structure.lower([named[what]])[0]
        # The user's variables are matched by name, as the problem holds copies of them.
        matched = {x: named[x.name] for x in ancestors([what]) if x.name in named and x.ndim == named[x.name].ndim}
        if what in matched:
            return self.graph(what.name)
        return self.structure.lower(copy_graph([what], matched))[0]

    def inputs_at(self, theta: np.ndarray, latent: Mapping[str, np.ndarray] | None = None) -> dict[Variable, Any]:
        """The value of every input and every free variable, at a parameter vector.

        Random effects take their values from `latent`. Any that it lacks are NaN, as imputed responses are.
        """
        point = {**self.layout.point(theta), **self.discrete, **(latent or {})}
        values = dict(self.data)
        for parameter, start in self._starts.items():
            values[parameter.value] = point[parameter.name] if parameter.name in point else np.full(start.shape, np.nan)
        return values

    def evaluate_at(
        self,
        graphs: Sequence[Variable],
        theta: np.ndarray | None = None,
        latent: Mapping[str, np.ndarray] | None = None,
        *,
        lowered: bool = False,
    ) -> list[np.ndarray]:
        """The values of graphs of the structure's variables, at `inputs_at`. Graphs of the data alone need no `theta`.

        `lowered` says that they have been through `Structure.lower` already, which saves a copy of each.
        """
        folder = Folder(self.data if theta is None else self.inputs_at(theta, latent))
        if not lowered:
            graphs = self.structure.lower(graphs)
        return [np.asarray(folder.value(graph)) for graph in graphs]

    def free_values(self, point: Any) -> dict[str, Any]:
        """The free variables' part of a point from PyMC, which may be a DataTree or hold transformed values."""
        if isinstance(point, xr.DataTree):
            point = {name: x.values[0, 0] for name, x in point["posterior"].data_vars.items()}
        point = by_name(point, "The point")
        for p in self.structure.parameters:
            unconstrained = None if p.maps is None else point.pop(p.maps.unconstrained.name, None)
            if p.maps is not None and unconstrained is not None:
                known = {q.value: np.asarray(point[q.name]) for q in self.parameters if q.name in point}
                known[p.maps.unconstrained] = np.asarray(unconstrained)
                point.setdefault(p.name, Folder(self.data | known).value(p.maps.backward))
        extra = {*self.structure.deterministics, *self.absent, *self.summed}
        return {name: value for name, value in point.items() if name not in extra}

    def with_weights(self, weights: Any, is_sampling: bool = False) -> "Problem":
        """The problem in which each row counts `weights` times. Sampling weights are scaled to a mean of 1."""
        keyword = "sampling_weights" if is_sampling else "weights"
        rows = self.terms(self.folder())[1]
        weights = rows.per_row(numeric_copy(f"{keyword}=", weights), keyword).astype(float)
        usable = (weights >= 0) & (weights < np.inf)
        if not usable.all():
            row = np.argmin(usable)
            raise ModelError(f"{keyword}= must be finite and not negative, but it is {weights[row]:g} in row {row}.")
        counted = weights[rows.used & (weights > 0)]
        if not len(counted):
            raise ModelError(f"{keyword}= is zero in every row, so there are no data.")
        if is_sampling:
            weights /= counted.mean()
        return replace(self, weights=weights, has_sampling_weights=is_sampling)

    def refuse_sampling_weights(self, subject: str) -> None:
        """Raise a ModelError, which begins with `subject`, if the weighted log density is not a likelihood."""
        if self.has_sampling_weights:
            raise ModelError(
                f"{subject} needs a likelihood, and with sampling_weights= there is only an estimate of the "
                "population's. Use Wald limits, wald_test, score_test or the bootstrap, which follow the design."
            )

    def with_inputs(self, data: dict[Variable, Any], **changes: Any) -> "Problem":
        """The problem with these inputs. It keeps what is known of the parameters, unless their inputs changed."""
        problem = replace(self, data=data, **changes)
        if problem.coords == self.coords and all(data[x] is self.data[x] for x in self.structure.parameter_inputs):
            vars(problem).update({name: getattr(self, name) for name in _ABOUT_PARAMETERS})
        return problem


def _range(maps: TransformGraphs, shape: tuple[int, ...], data: dict[Variable, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The lower and upper ends of an elementwise transform."""
    ends = [Folder(data | {maps.unconstrained: np.full(shape, x)}).value(maps.backward) for x in (-np.inf, np.inf)]
    return np.minimum(*ends), np.maximum(*ends)


@lru_cache(maxsize=256)
def _constant_range(maps: TransformGraphs, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray] | None:
    """`_range`, if it reads no data. All fits of a structure share it."""
    reads_data = any(x is not maps.unconstrained for x in variable_inputs([maps.backward]))
    return None if reads_data else _range(maps, shape, {})


def _joint_range(transform: Transform) -> tuple[float, float]:
    """The range of every element under a transform that moves them together. In a chain, the first decides."""
    outermost = getattr(transform, "transform_list", [transform])[0].name
    if outermost in ("simplex", "logodds"):
        return 0.0, 1.0
    if outermost == "log" or getattr(transform, "positive", False):
        return 0.0, np.inf
    return -np.inf, np.inf


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turns NumPy's complaint about shapes or indices into one that names the variable."""
    try:
        yield
    except ModelError:
        raise
    except (ValueError, IndexError, AssertionError) as error:
        raise ModelError(
            f"The arrays in {name!r} do not fit together: {error}. Check that its data have the same number of "
            "rows, that indices are in range, and that no column of shape (n, 1) meets a vector of shape (n,)."
        ) from error


def _current(x: Variable) -> Any:
    return x.data if isinstance(x, Constant) else x.get_value(borrow=True)


def problem_of(
    model: pm.Model | None,
    penalties: Collection[str] | None = None,
    fixed: Mapping[Any, Any] | None = None,
    *,
    copy: bool = True,
) -> Problem:
    """Read a model, or the enclosing ``with`` block. `fixed` supplies the values of discrete variables.

    The data need a `copy` if the problem may be kept after the user's call has returned.
    """
    if model is None and pm.Model.get_context(error_if_none=False) is None:
        raise ModelError("There is no model: pass one, or call this inside its `with` block.")
    model = pm.modelcontext(model)
    if not isinstance(model, pm.BaseModel):
        raise ModelError(f"Expected a PyMC model, but got {type(model).__name__}.")
    if not model.free_RVs:
        raise ModelError("The model has no free variable to estimate. Declare one, with pm.Flat for example.")
    if not model.observed_RVs and not model.potentials:
        raise ModelError("The model has no data. Give a variable observed=, or add a pm.Potential.")
    structure, holders = structure_of(model)
    inputs = dict(zip(holders, structure.inputs, strict=True))
    given = by_name(fixed, "fixed=")
    specification = getattr(model, "specification", None)
    originals = {} if specification is None else specification.data.arrays
    data = {}
    for x, stand_in in inputs.items():
        name, value = x.name or "a constant", _current(x)
        data[stand_in] = numeric_copy(name, value, originals.get(x.name)) if copy else numeric_view(name, value)
    problem = Problem(
        structure,
        data,
        dims={name: tuple(dims) for name, dims in model.named_vars_to_dims.items()},
        coords=dict(model.coords),
        dim_lengths={dim: inputs[x] for dim, x in model.dim_lengths.items() if x in inputs},
        initvals={
            rv.name: np.array(Folder({}).value(plain_tensor(value)) if isinstance(value, Variable) else value, float)
            for rv, value in model.rvs_to_initial_values.items()
            if value is not None and not isinstance(value, str)
        },
        penalties=_penalties(structure, penalties),
        specification=specification,
        discrete={p.name: np.array(given[p.name], int) for p in structure.parameters if p.discrete and p.name in given},
    )
    if unread := imputed_variables(structure):
        at_start = data | {p.value: start for p, start in problem._starts.items()}
        if read := frozenset(x for x in unread if reads_own_gaps(x, structure, at_start)):
            problem = replace(problem, read_gaps=read)
    if problem.summed and not problem.parameters:
        raise ModelError(
            f"The model has no continuous parameter to estimate once {listing(map(repr, problem.summed))} is summed "
            "out. Declare one of its constants as a variable, and hold it with fixed= to get class_probabilities."
        )
    if not problem.parameters:
        raise ModelError("The model has no free variable to estimate. Declare one, with pm.Flat for example.")
    for p in problem.parameters:
        if p.discrete and not np.array_equal(problem.discrete.get(p.name, np.nan), given.get(p.name, np.nan)):
            raise ModelError(
                f"{p.name!r} is discrete, so fixed= must hold it at whole numbers. Leave it out to have it summed out."
            )
    return problem


def _penalties(structure: Structure, names: Collection[str] | None) -> tuple[str, ...]:
    potentials = [term.name for term in structure.terms if term.kind == "potential"]
    chosen = [] if names is None else names_of(names)
    for name in chosen:
        if name not in potentials:
            raise unknown_name(name, potentials, "penalties=, which names Potentials")
    if len(set(chosen)) == len(potentials) and not structure.responses:
        raise ModelError("The model has no data: every Potential is named in penalties=, and nothing is observed.")
    return tuple(chosen)
