"""The variables that are really integrated over. A change of variables leaves the integral as it is."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.timeseries import RandomWalkRV
from pytensor.graph.basic import Variable, equal_computations
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle

from mapfit.compat.pymc import default_transform, family_name, is_parameter_check
from mapfit.errors import ModelError
from mapfit.graph.rewrite import copy_graph, open_wrapped, with_stacks_inside
from mapfit.graph.tracing.folding import is_matmul
from mapfit.graph.tracing.small_matrices import LARGEST_INVERSE, LARGEST_MATRIX
from mapfit.marginal.concentrated import about_the_mean
from mapfit.marginal.walks import first_walk
from mapfit.marginal.whitened import MOVE_FROM_START
from mapfit.model.problem import Problem
from mapfit.model.structure import DeclaredTerm, Parameter


class _Change(NamedTuple):
    """A change of variables for one effect, as graphs."""

    value: Variable  # the new variable
    backward: Variable  # the effect in terms of it
    start: Variable  # its start value
    log_density: Variable  # the effect's log density, with the Jacobian of the change


@dataclass(frozen=True)
class Substitutions:
    """Takes a graph of the variables as declared to one of those that are integrated over, one step after another.

    A step maps variables, and the outputs of operations, to their graphs in the next step's variables.
    """

    steps: tuple[Mapping[Variable, Variable], ...] = ()

    def __call__(self, graph: Variable) -> Variable:
        for step in self.steps:
            graph = _substituted(graph, step)
        return graph


def _substituted(graph: Variable, replacements: Mapping[Variable, Variable]) -> Variable:
    """A copy of the graph with these replaced. It may hold its own copy of an operation's output."""
    copies = dict(replacements)
    for old, new in replacements.items():
        if old.owner is None:
            continue
        for x in ancestors([graph]):
            if x.owner and x.owner.op == old.owner.op and x.index == old.index and equal_computations([x], [old]):
                copies[x] = new
    return with_stacks_inside(copy_graph([graph], copies)[0])


def for_integration(
    problem: Problem, names: Collection[str], coefficients: Collection[str] = ()
) -> tuple[Problem, Substitutions]:
    """The problem with some of the named effects replaced, and the way to write any graph in the replacements.

    `coefficients` names the variables that REML integrates over as well.
    """
    graphs = {term.name: term.graph for term in problem.structure.terms}
    changes = {}
    for p in problem.structure.parameters:
        if p.name in names:
            density = graphs.get(p.name)
            change = _zero_sum(problem, p, density) or _unconstrained(problem, p, density) or _standardised(problem, p)
            change = change or _anchored(problem, p, density)
            change = change or _as_deviations(problem, p, density, names, coefficients)
            if change is not None:
                changes[p] = change
    steps = []
    if changes:
        problem, step = _changed(problem, changes, {})
        steps.append(step)
    exchanged: set[str] = set()
    while True:
        effects = sorted((p for p in problem.parameters if p.name in names), key=lambda p: p.name in exchanged)
        walk = first_walk(problem, effects)
        if walk is None:
            return problem, Substitutions(tuple(steps))
        graphs = {term.name: term.graph for term in problem.structure.terms}
        changes = {
            x.effect: _Change(
                x.value, x.backward, pt.constant(x.start), _plus(graphs.get(x.effect.name), x.log_jacobian)
            )
            for x in walk.exchanges
        }
        exchanged.update(p.name for p in changes)
        problem, step = _changed(problem, changes, walk.outputs)
        steps.append(step)


def _changed(
    problem: Problem, changes: Mapping[Parameter, _Change], outputs: Mapping[Variable, Variable]
) -> tuple[Problem, dict[Variable, Variable]]:
    """The problem after these changes, with these `outputs` of operations replaced too; and that step."""
    structure = problem.structure
    graphs = {term.name: term.graph for term in structure.terms}
    backward = dict(outputs)
    parameters = []
    for p in structure.parameters:
        if p in changes:
            change = changes[p]
            graphs[p.name] = change.log_density
            backward[p.value], start = copy_graph([change.backward, change.start], backward)
            parameters.append(replace(p, value=change.value, start=start, transform=None, elementwise=True, maps=None))
        else:
            starts = {q.value: q.start for q in changes} if outputs else backward
            parameters.append(replace(p, start=copy_graph([p.start], starts)[0]))
    declared = {term.name: term for term in structure.terms}
    terms = [
        replace(declared.get(name, DeclaredTerm(name, "prior", graph)), graph=_substituted(graph, backward))
        for name, graph in graphs.items()
    ]
    changed = replace(structure, parameters=tuple(parameters), terms=tuple(terms))
    renewed = {p.name for p in changes}
    initvals = {name: value for name, value in problem.initvals.items() if name not in renewed}
    return replace(problem, structure=changed, initvals=initvals), backward


def _plus(density: Variable | None, log_jacobian: Variable) -> Variable:
    if density is None:
        return log_jacobian
    return density + log_jacobian if density.ndim == log_jacobian.ndim else density.sum() + log_jacobian.sum()


def _zero_sum(problem: Problem, p: Parameter, density: Variable | None) -> _Change | None:
    """Effects that add up to zero, as the differences of their running totals. PyMC's basis is orthonormal, but dense.

    Along an axis of length n the differences are D t, with det D'D = n.
    """
    axes = getattr(p.transform, "zerosum_axes", None)
    if axes is None or p.maps is None or density is None:
        return None
    shape = problem.layout.shapes[p.name]
    free = [shape[axis] - 1 for axis in axes]
    if min(free) < 1:
        return None
    value = effect = p.maps.unconstrained
    for axis in axes:
        totals = pt.moveaxis(effect, axis, 0)
        zeros = pt.zeros_like(totals[:1])
        effect = pt.moveaxis(pt.concatenate([totals, zeros]) - pt.concatenate([zeros, totals]), 0, axis)
    log_jacobian = sum(math.log(count + 1) / 2 * math.prod(free) / count for count in free)
    if density.owner and is_parameter_check(density.owner.op):
        density = density.owner.inputs[0]  # the sums are zero, but their rounding would fail the check in large units
    per_element = log_jacobian if density.ndim < len(shape) else log_jacobian / math.prod(shape[axis] for axis in axes)
    start = pt.zeros_like(copy_graph([p.maps.forward], {p.value: p.start})[0])
    return _Change(value, open_wrapped([effect], {})[0], start, density + per_element)


def _unconstrained(problem: Problem, p: Parameter, density: Variable | None) -> _Change | None:
    """An effect with a transform is integrated over all real numbers, with the Jacobian in its density."""
    if p.maps is None:
        rv = problem.structure.declared_distribution(p)
        if default_transform(rv) is not None:
            raise ModelError(
                f"The random effect {p.name!r} has a bounded support but no transform, so it cannot be integrated "
                "out. Declare it with its default transform."
            )
        return None
    value, effect, forward = p.maps
    start = copy_graph([forward], {p.value: p.start})[0]
    start = pt.switch(pt.isfinite(start), start, 0.0)  # a transform of the user's may exclude the distribution's centre
    stable = about_the_mean(problem, p, value)
    if stable is not None:
        return _Change(value, stable[0], pt.zeros_like(start), stable[1])
    return _Change(value, effect, start, _plus(density, problem.structure.log_jacobian(p)))


def _anchored(problem: Problem, p: Parameter, density: Variable | None) -> _Change | None:
    """A random walk as its first state, and the others' distances from that.

    As the steps' scale vanishes their precision hides the data's, in which alone the level of the states appears.
    """
    op = problem.structure.declared_distribution(p).owner.op
    if not isinstance(op, RandomWalkRV) or density is None or problem.structure.named[p.name].owner.op is not op:
        return None
    value = p.value.type(name=p.name)
    steps, *others = problem.layout.shapes[p.name][-op.ndim_supp :]
    first = (..., slice(1), *(slice(None) for _ in others))
    # A factor of the data stays inside a linear predictor, which a concatenation would split.
    is_later = pt.constant(np.sign(np.arange(float(steps))).reshape(steps, *(1 for _ in others)))
    return _Change(value, value[first] + is_later * value, p.start - is_later * p.start[first], density)


@np.errstate(all="ignore")
def _is_about_zero(problem: Problem, p: Parameter) -> bool:
    """Whether the effects' centre is zero at a random point beside the start, and so everywhere."""
    if problem.discrete_in(p.start):
        return False
    point = problem.start + MOVE_FROM_START * np.random.default_rng(0).random(len(problem.start))
    return not problem.evaluate_at([p.start], point, lowered=True)[0].any()


def _as_deviations(
    problem: Problem, p: Parameter, density: Variable | None, names: Collection[str], coefficients: Collection[str]
) -> _Change | None:
    """Effects around REML's coefficients or fewer effects, or of a family that is not normal, as distances from there.

    As their scale vanishes their precision hides the data's, which is all that the higher level has. And the curvature
    of another family depends on that distance, whose digits would be lost.
    """
    shapes = problem.layout.shapes
    sizes = [math.prod(shapes[name]) for name in p.parents if name in names]
    rv = problem.structure.declared_distribution(p)
    is_normal = family_name(rv) == "normal"
    is_nested = bool(sizes) and max(sizes) < math.prod(shapes[p.name])
    is_moved = is_nested if is_normal or sizes else bool(p.parents)
    is_moved &= getattr(rv.owner.op, "ndim_supp", None) == 0
    if density is None or (not is_moved and set(p.parents).isdisjoint(coefficients)) or _is_about_zero(problem, p):
        return None
    value = p.value.type(name=p.name)
    return _Change(value, p.start + value, pt.zeros_like(p.start), density)


def _standardised(problem: Problem, p: Parameter) -> _Change | None:
    """Correlated effects as a factor times standard normals, which stay well posed at a singular covariance."""
    step = problem.structure.declared_distribution(p).owner
    shape = problem.layout.shapes[p.name]
    if getattr(step.op, "name", None) != "multivariate_normal" or problem.structure.named[p.name].owner is not step:
        return None
    mean, covariance = problem.structure.lower(step.op.dist_params(step))
    while covariance.owner and isinstance(covariance.owner.op, DimShuffle) and covariance.owner.op.is_left_expand_dims:
        covariance = covariance.owner.inputs[0]
    if covariance.ndim != 2 or (len(shape) < 2 and shape[-1] <= LARGEST_MATRIX):
        return None
    value = p.value.type(name=p.name)
    factor = _factor(problem, covariance) if shape[-1] <= LARGEST_INVERSE else pt.linalg.cholesky(covariance)
    (effect,) = open_wrapped([mean + value @ factor.T], {})
    return _Change(value, effect, pt.zeros_like(p.start), -(value**2 + math.log(2 * math.pi)) / 2)


def _factor(problem: Problem, covariance: Variable) -> Variable:
    """The factor that the user gave as chol=, since factorising its square again would lose half its digits."""
    if covariance.owner and is_matmul(covariance.owner.op):
        left, right = covariance.owner.inputs
        transposes = right.owner and isinstance(right.owner.op, DimShuffle) and right.owner.op.new_order == (1, 0)
        if transposes and right.owner.inputs[0] is left:
            folder = problem.folder()
            folder.learn([left])
            rows, columns = folder.shapes[left]
            if rows == columns:
                return left
    return pt.linalg.cholesky(covariance)
