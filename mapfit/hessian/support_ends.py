"""Whether the density of the data vanishes too slowly at an end of its support that moves with the parameters.

If at the distance d from such an end the density is of the order d ** k, the expected information holds the integral of
d ** (k - 2). For k < 1 that is infinite, and the estimate is not asymptotically normal (Smith 1985, Biometrika 72). A
GEV or a generalised Pareto has k = -1 / xi - 1, and a shifted Weibull or gamma has its shape less one.

The ends are the zeros of what the log density takes a logarithm or a power of. k is measured by moving the data there.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise

from mapfit.graph.backends.tensor_ops import PASS_THROUGH
from mapfit.graph.expression import algebra
from mapfit.graph.expression.domain import nonnegative_arguments
from mapfit.graph.expression.node import Node, Sign, walk
from mapfit.graph.rewrite import variable_inputs
from mapfit.graph.tracing.program import Program, RowStage, pruned, with_expression
from mapfit.hessian.density import JointDensity, Term
from mapfit.hessian.function import Function
from mapfit.model.structure import Structure
from mapfit.model.usage import MOVING, SUMS, OpClass, class_of

# k is measured to about this. At 1 the estimate is still normal. At 0 the density jumps, so the maximum is on the end
# itself, where the optimiser reports it.
EXPONENT_ERROR = 1e-3
# k is taken between these distances from the end, as shares of the data's median distance.
DISTANCES = 1e-8 * 8.0 ** np.arange(3)
# The least of them is lengthened to this many units in the last place, so that rounding does not blur it.
LEAST_SPACINGS = 64
# A power law gives the same k twice, to this. A log-normal's grows without end, though slowly.
SAME_EXPONENT = 0.02
# The secant method finds the zero of a line in one step, and that of a simple curve in fewer than these.
SECANT_STEPS = 10
# Its first step is this share of the column's range, and it has converged at a step of the second share.
FIRST_STEP = 1e-3
CONVERGED = 1e-11
# Data reach an end unless their nearest values are so bunched that the power law gives that less than this chance.
NEAREST_VALUES = 30
LEAST_CHANCE = 1e-3
# Longer terms are judged on this many evenly spaced rows, and on the `NEAREST_VALUES`.
MOST_ROWS = 2000
_POLYNOMIAL = MOVING | SUMS | {OpClass.NEGATE, OpClass.MULTIPLY, OpClass.MATMUL, OpClass.LINEAR, OpClass.CAST}


@dataclass(frozen=True)
class SteepEnd:
    """An end of the support of `term`, at which the density vanishes with this `exponent`, below 1."""

    term: Term
    exponent: float


def may_have_steep_ends(density: JointDensity) -> bool:
    """Whether the form of the likelihood allows one. Most do not, and this costs them no evaluation."""
    stages = [stage for term in _continuous_terms(density) for stage in term.function.program]
    return any(isinstance(stage, RowStage) and _slacks(stage.expression) for stage in stages)


def steep_ends(density: JointDensity, theta: np.ndarray, moved: np.ndarray) -> Iterator[SteepEnd]:
    """One for each likelihood term that has any, at `theta` (p,). `moved` (p,) differs in every free parameter."""
    for term in _continuous_terms(density):
        exponents = [k for end in _ends(density, term, theta) for k in end.steep_exponents(theta, moved)]
        if exponents and not _is_polynomial_in_response(density.problem.structure, term.name):
            yield SteepEnd(term, min(exponents))


def _is_polynomial_in_response(structure: Structure, name: str) -> bool:
    """Whether a term is, and so has no end. A zero is then in other data, such as the eigenvalues of a field."""
    term = next((x for x in structure.terms if x.name in (name, f"{name}_observed")), None)
    if term is None or term.response is None:
        return False
    reached = set(variable_inputs([term.response]))
    for step in toposort([term.graph]):
        if class_of(step) is OpClass.SHAPE or reached.isdisjoint(step.inputs):
            continue
        if class_of(step) not in _POLYNOMIAL and not isinstance(step.op, (CheckAndRaise, *PASS_THROUGH)):
            return False
        reached.update(step.outputs)
    return term.graph in reached


def _continuous_terms(density: JointDensity) -> list[Term]:
    """The likelihood's terms, less those of counts. A Potential is not known to be either."""
    structure = density.problem.structure
    discrete = {name for name in structure.responses if not structure.named[name].dtype.startswith("float")}
    return [term for term in density.terms if term.role == "likelihood" and term.name not in discrete]


@lru_cache(maxsize=512)
def _slacks(expression: Node) -> tuple[tuple[Node, int], ...]:
    """Each part that must not be negative but can be zero, with the slot of each column of data that it reads."""
    found = []
    slacks: list[Node] = []
    for x in walk([expression]):
        slacks += x.args[:1] if x.op == "pow" else nonnegative_arguments(x)
    for slack in dict.fromkeys(slacks):
        if slack.sign == Sign.POSITIVE:
            continue
        # With data only as a factor, as in y / scale, the zero stays where it is.
        factors = [base for base, _ in algebra.factors_of(slack) if base.varies]
        found += [(slack, leaf.slot) for leaf in walk(factors) if leaf.op == "data" and not leaf.boolean]
    return tuple(found)


def _ends(density: JointDensity, term: Term, theta: np.ndarray) -> Iterator["_End"]:
    """The candidates. Where the response can be told from the predictors, only it is moved."""
    for position, stage in enumerate(term.function.whole_program):
        if not isinstance(stage, RowStage) or not _slacks(stage.expression):
            continue
        responses = _response_slots(density, term, stage)
        for slack, slot in _slacks(stage.expression):
            if slot in responses or not responses:
                yield _End(term.function.whole_program, position, slack, slot).shortened(theta)


def _response_slots(density: JointDensity, term: Term, stage: RowStage) -> set[int]:
    """The stage's columns of data that rise or fall with the observed values, as they and their logarithms do."""
    graph = density.problem.structure.responses.get(term.name)
    if graph is None:
        return set()
    values = np.ravel(density.problem.evaluate_at([graph])[0])
    values = values[~np.isnan(values)]
    if term.kept is not None and len(values) > term.kept.max():
        values = values[term.kept]
    if len(values) != stage.size:
        return set()
    rows = np.arange(0, stage.size, 1 + stage.size // MOST_ROWS)
    rows = rows[np.argsort(values[rows])]
    rises = np.sign(np.diff(values[rows]))
    slots = set()
    for slot, column in enumerate(stage.data):
        signs = np.sign(np.diff(column[rows].astype(float)))
        if np.array_equal(signs, rises) or np.array_equal(signs, -rises):
            slots.add(slot)
    return slots


@dataclass(frozen=True)
class _End:
    """Where `slack` is zero as the column of data at `slot` moves, in the stage at `position` of a term's program."""

    program: Program
    position: int
    slack: Node
    slot: int

    @property
    def _stage(self) -> RowStage:
        stage = self.program[self.position]
        assert isinstance(stage, RowStage)
        return stage

    @property
    def _has_own_rows(self) -> bool:
        """Whether the stage's rows are the term's elements. If not, they are summed on the way to them."""
        return self.position == len(self.program) - 1

    def shortened(self, theta: np.ndarray) -> "_End":
        """The same end in about `MOST_ROWS` rows at most, if rows can be left out."""
        size = self._stage.size
        if size <= MOST_ROWS or not self._has_own_rows:
            return self
        slack = self._slack_at(theta, self._stage.data[self.slot])
        nearest = np.argpartition(slack, NEAREST_VALUES)[:NEAREST_VALUES]
        rows = np.union1d(nearest, np.arange(0, size, 1 + size // MOST_ROWS))
        return replace(self, program=Function(self.program).select(rows).program)

    def steep_exponents(self, theta: np.ndarray, moved: np.ndarray) -> np.ndarray:
        """k in each row where it is below 1 and not 0, if the end moves with the parameters and the data reach it."""
        column = self._stage.data[self.slot].astype(float)
        ends = self._zeros(theta, column)
        found = np.isfinite(ends)
        if not found.any():
            return np.zeros(0)
        gaps = np.abs(column - ends)
        if not self._has_own_rows:
            found &= np.arange(len(column)) == np.nanargmin(gaps)
        least = np.maximum(DISTANCES[0] * np.nanmedian(gaps), LEAST_SPACINGS * np.spacing(np.abs(ends)))
        inwards = np.where(self._slack_at(theta, ends + least) > 0, least, -least)
        heights = []
        for distance in DISTANCES / DISTANCES[0]:
            values = Function(self._with_column(np.where(found, ends + distance * inwards, column))).values(theta)
            heights.append(values if self._has_own_rows else np.full(len(column), values.sum()))
        near, far = np.diff(heights, axis=0) / np.diff(np.log(DISTANCES))[:, None]
        steep = found & (np.abs(near - far) < SAME_EXPONENT)
        # No density goes as a power of -1 or less, so such a zero lies outside the support, as a heavy tail's does.
        steep &= (near > -1) & (near < 1 - EXPONENT_ERROR)
        steep &= np.abs(near) > np.abs(near - far) + EXPONENT_ERROR
        if steep.any():
            shift = np.abs(self._slack_at(moved, ends) - self._slack_at(theta, ends))
            steep &= shift > self._slack_at(theta, ends + inwards)
        if steep.any() and _data_reach_the_end(gaps, near[steep].max()):
            return near[steep]
        return np.zeros(0)

    def _with_column(self, column: np.ndarray) -> Program:
        data = list(self._stage.data)
        data[self.slot] = column
        stages = list(self.program)
        stages[self.position] = replace(self._stage, data=tuple(data))
        return tuple(stages)

    def _slack_at(self, theta: np.ndarray, column: np.ndarray) -> np.ndarray:
        program = self._with_column(column)
        stage = program[self.position]
        assert isinstance(stage, RowStage)
        return Function(pruned(with_expression(program, stage, self.slack))).values(theta)

    def _zeros(self, theta: np.ndarray, column: np.ndarray) -> np.ndarray:
        """The value of the column at which each row's slack is zero, by the secant method. NaN where none is found."""
        spread = np.ptp(column)
        before = column + FIRST_STEP * spread
        slack_before = self._slack_at(theta, before)
        here = column
        done = np.zeros(len(column), bool)
        for _ in range(SECANT_STEPS):
            slack = self._slack_at(theta, here)
            step = np.where(done, 0.0, slack * (before - here) / (slack - slack_before))
            done |= np.abs(step) <= CONVERGED * spread + 2 * np.spacing(np.abs(here))
            before, slack_before = here, slack
            here = here + step
            if (done | ~np.isfinite(here)).all():
                break
        return np.where(done, here, np.nan)


def _data_reach_the_end(gaps: np.ndarray, exponent: float) -> bool:
    """Whether data at these distances from a zero could have come from a density that ends there.

    The zero may lie beyond a truncation. In a Potential, which does not say what its response is, it may also be that
    of a rate in a predictor. If it is a true end, then of the m least distances (d_1 / d_m) ** (k + 1) is the least of
    m - 1 uniform numbers.
    """
    nearest = np.unique(gaps[np.isfinite(gaps)])[:NEAREST_VALUES]
    least_uniform = (nearest[0] / nearest[-1]) ** (max(exponent, 0.0) + 1)
    return bool((1 - least_uniform) ** (len(nearest) - 1) > LEAST_CHANCE)
