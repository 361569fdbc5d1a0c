"""Whether a log density is concave, and which of its parameters are scales. Nothing here knows a family.

A sum of rows is concave if each row is concave in its predictors, and a row has few of those however many parameters
the model has. So the test is made on rows: at pairs of points a and b, near the model's values and far from them, the
row f must stay below its tangent,

    f(b) <= f(a) + f'(a) (b - a).

Unlike a test of the Hessian this also sees a jump or a convex kink. One call of a kernel takes all the pairs. It is
needless where the form of the rows is a proof.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np

from mapfit.graph.expression import convexity
from mapfit.graph.expression.algebra import terms_of
from mapfit.graph.expression.node import Node, Sign, walk
from mapfit.graph.tracing.program import is_reached, reaching, reads
from mapfit.hessian.density import Term
from mapfit.hessian.design import Part
from mapfit.hessian.feedback import compounds
from mapfit.hessian.function import Function
from mapfit.hessian.gaussian_form import covariance_order
from mapfit.hessian.kernels import Request
from mapfit.hessian.rows import Rows

# Each pair of points is taken in one row. A row that is not concave fails at a good share of them.
PAIRS = 192
# The ends of this many differ in one predictor only, so that the curvature in the others cannot hide a bend in it.
AXIAL_PAIRS = 96
# With fewer pairs than this inside the row's support, nothing has been shown.
FEWEST_PAIRS = 6
# A predictor moves by between a hundredth of its size and a hundred times it.
DECADES = 2.0
# A point above its tangent by less than this share of the terms compared is there by rounding.
ROUNDING = 1e-6
# A value has more digits than a derivative. It may be far larger than the part of it that a predictor moves.
VALUE_ROUNDING = 1e-9
# Factors that differ by less than this share are the same, even in the tails where derivatives lose digits.
SAME_FACTOR = 1e-3
# Parameters that pass through earlier stages are also tested themselves, along this many chords.
CHORDS = 10
_CHORD_LENGTHS = np.logspace(1, -1, CHORDS)
# A residual may be divided by a scale, or by the root of a variance, or multiplied by a shape or a precision's root.
POWERS_OF_A_SCALE = (-1.0, 1.0, -0.5, 0.5)


@dataclass(frozen=True)
class Parameterisation:
    """Coordinates in which to test. If `logged`, positive parameters are replaced by their logarithms.

    If `scale` is the position of a parameter s, the coordinates are t = s ** `power`, and t times each other parameter.
    A regression with normal errors is concave in beta / sigma and 1 / sigma (Olsen 1978, Econometrica 46, 1211-1215).
    An s that is not positive is taken for a logarithm, so that t = exp(`power` s).
    """

    logged: bool = False
    scale: int | None = None
    power: float = 0.0


AS_DECLARED = Parameterisation()
LOGGED = Parameterisation(logged=True)


def is_proved_concave(terms: Sequence[Term], moving: np.ndarray) -> bool:
    """Whether the terms' expressions show, for any data, that all are concave in the mask `moving`, in one way."""
    if not all(term.function.is_single_stage for term in terms):
        return False
    positions = set(moving.nonzero()[0].tolist())
    ways = [_proved_ways(term.function.last, positions) for term in terms]
    proved = [way for way in ways if way is not None]
    return bool(proved and set.intersection(*proved))


def _proved_ways(rows: Rows, moving: set[int]) -> set[Parameterisation] | None:
    """The parameterisations in which some rows are proved concave, or None if they read no position in `moving`."""
    reads = [moving.intersection(j for part in parts for j in part.columns.tolist()) for parts in rows.parts]
    moved = frozenset(node for node, mine in zip(rows.form.nodes, reads, strict=True) if mine)
    if not moved:
        return None
    ways = set()
    for scale, power in _proofs(rows.form.expression, moved):
        if scale is None:
            ways.add(AS_DECLARED)
            continue
        [part] = rows.parts[rows.form.nodes.index(scale)]
        if part.is_a_parameter and sum(part.first in mine for mine in reads) == 1:
            ways.add(Parameterisation(False, part.first, power))
    return ways


@lru_cache(maxsize=256)
def _proofs(expression: Node, moved: frozenset[Node]) -> list[tuple[Node | None, float]]:
    """Each scale and power for which `convexity.is_concave` holds. Several scales are left to the test."""
    scales = [x for x in moved if x.sign == Sign.POSITIVE and not x.rows]
    ways: list[tuple[Node | None, float]] = [(None, 0.0)]
    if len(scales) == 1:
        ways += [(scales[0], power) for power in POWERS_OF_A_SCALE]
    return [way for way in ways if convexity.is_concave(expression, moved, *way)]


class ConcavityTest:
    """Tests the sum of `terms` around `theta` (p,). `positive` masks the parameters that cannot be negative."""

    def __init__(self, terms: Sequence[Term], theta: np.ndarray, positive: np.ndarray) -> None:
        self._theta = theta
        self._positive = positive
        # The likelihood comes first, since it is the likeliest to fail.
        ordered = sorted(terms, key=lambda term: term.role != "likelihood")
        self._rows = [_RowSample(term.function, theta, positive) for term in ordered]

    def is_concave(self, moving: np.ndarray) -> bool:
        """Whether every term is concave in the parameters of the mask `moving`, in one parameterisation."""
        rows = [sample for sample in self._rows if sample.reads(moving)]
        if any(may_hide_an_alternative(sample.function) for sample in rows):
            return False
        if any(sample.reads_through_stages(moving) for sample in rows):
            return self.is_concave_as_declared(moving)
        return any(all(sample.is_concave(moving, way) for sample in rows) for way in _parameterisations(rows, moving))

    def is_concave_as_declared(self, moving: np.ndarray) -> bool:
        """Whether every term is concave in those parameters themselves."""
        rows = [sample for sample in self._rows if sample.reads(moving)]
        staged = [sample.function for sample in rows if sample.reads_through_stages(moving)]
        if any(_moves_a_covariance(function, moving) for function in staged):
            return False
        if any(compounds(stage, moving) for function in staged for stage in function.earlier):
            return False
        return all(sample.is_concave(moving, AS_DECLARED) for sample in rows) and all(
            _is_concave_along_chords(function, self._theta, moving, self._positive) for function in staged
        )

    def scales(self, moving: np.ndarray) -> np.ndarray:
        """A mask (p,) of those `moving` parameters that stretch some row's residual and do not shift it.

        A mixture has none: a component's width also moves its share of the row, though the pairs may all miss that.
        """
        found = np.zeros(len(moving), bool)
        for sample in self._rows:
            if may_hide_an_alternative(sample.function):
                continue
            for predictor in sample.scales(moving):
                found[sample.columns[predictor]] = True
        return found & moving


def may_hide_an_alternative(function: Function) -> bool:
    """Whether the function adds the logarithm of a sum of densities, which pairs of points cannot show to be concave.

    A summand is not felt at all where another is far larger, and the place where it is the largest can be very narrow.
    """
    if function.has_a_log_sum:
        return True
    return any(x.op == "logsumexp" and x.varies and weight > 0 for x, weight in terms_of(function.expression)[1])


def _moves_a_covariance(function: Function, moving: np.ndarray) -> bool:
    """Whether the mask reaches the matrix of a `GaussianForm`. Minus its log determinant is convex in that matrix.

    A few chords can miss that, and a length would then be solved for instead of being searched.
    """
    reached = reaching(function.program[:-1], moving)
    entries = [reads(stage)[0] for stage in function.program if covariance_order(stage)]
    return any(is_reached(x, reached, moving) for x in entries)


def _parameterisations(rows: Sequence["_RowSample"], moving: np.ndarray) -> Iterator[Parameterisation]:
    yield AS_DECLARED
    scales = rows[0].shared_parameters(moving) if len(rows[0].columns) > 1 else []
    # The logarithms are worth trying for the sake of a positive parameter other than the scale.
    for logged in (False, True) if rows[0].positives > 1 else (False,):
        for scale in scales:
            for power in POWERS_OF_A_SCALE:
                yield Parameterisation(logged, scale, power)
    yield LOGGED


@dataclass(frozen=True)
class _Pairs:
    """The predictors at both ends of each pair, and the rows' derivatives in those that move, each (m, 2, PAIRS).

    `gains` (2, PAIRS) is the value at the other end less that at this one, and `sizes` (PAIRS,) is of the values.
    `failed` (2, PAIRS) marks those that are known to pass above a tangent with no scale: as declared, and logged.
    """

    points: np.ndarray
    gradients: np.ndarray
    gains: np.ndarray
    sizes: np.ndarray
    failed: np.ndarray = field(default_factory=lambda: np.zeros((2, PAIRS), bool))


@lru_cache(maxsize=32)
def _moves(predictors: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fixed random numbers, each (m, 2, PAIRS): multiples of a size, factors, and whole numbers that choose the size.

    That is the predictor's own, one from the data, or 1.
    Some moves are zero, so that a narrow feature at the model's own values is met too.
    """
    random = np.random.default_rng(0)
    shape = (predictors, 2, PAIRS)
    moved = random.random(shape) < 0.75
    multiples = moved * random.choice([-1, 1], shape) * 10 ** random.uniform(-DECADES, DECADES, shape)
    factors = 10 ** (moved * DECADES * random.uniform(-1, 1, shape) * random.random(shape))
    return multiples, factors, random.integers(1000, size=shape)


# The golden ratio's multiples spread evenly over the rows, and fall in step with no period in the data.
_PLACES = np.arange(PAIRS) * (5**0.5 - 1) / 2 % 1


class _RowSample:
    """Some rows of a function's last stage, as functions of their m predictors."""

    def __init__(self, function: Function, theta: np.ndarray, positive: np.ndarray) -> None:
        self.function = function
        self._theta = theta
        self._positive = positive
        self._parts = function.last.parts
        self._chosen = (_PLACES * function.size).astype(int)
        self._pairs: dict[bytes, _Pairs] = {}
        self._masks: dict[bytes, np.ndarray] = {}
        # The parameters that each predictor reads directly.
        self.columns = [
            np.concatenate([part.columns[:0] if part.source else part.columns for part in parts])
            for parts in self._parts
        ]

    @property
    def positives(self) -> int:
        """The number of predictors that are known to be positive."""
        return int(self._is_positive.sum())

    def reads(self, moving: np.ndarray) -> bool:
        """Whether the function depends on a parameter in the mask."""
        return bool(self._moved(moving).any())

    def reads_through_stages(self, moving: np.ndarray) -> bool:
        """Whether a parameter in the mask reaches the rows through an earlier stage, which may bend it."""
        return any(reaching(self.function.program[:-1], moving))

    def shared_parameters(self, moving: np.ndarray) -> list[int]:
        """The positions of the `moving` parameters that are predictors by themselves, the positive ones first."""
        alone = [parts[0].first for parts in self._parts if parts[0].matrix is None and not parts[0].source]
        return sorted((position for position in alone if moving[position]), key=lambda j: not self._positive[j])

    def is_concave(self, moving: np.ndarray, way: Parameterisation) -> bool:
        """Whether the rows stay below their tangents, drawn in the coordinates of `way`."""
        moved = self._moved(moving)
        pairs = self._pairs_of(moved)
        here = pairs.points
        there = here[:, ::-1]
        if way.scale is not None:
            mine = [i for i, columns in enumerate(self.columns) if way.scale in columns.tolist()]
            if len(mine) != 1 or self._parts[mine[0]][0].matrix is not None:
                return False
            i = mine[0]
            # A pair that leaves the scale alone is the same test whatever its power, and may have failed before.
            if (pairs.failed[int(way.logged)] & (here[i, 0] == there[i, 0])).any():
                return False
        steps = there - here
        if way.logged:
            logs = self._is_positive & self._is_one_parameter
            steps[logs] = here[logs] * np.log(there[logs] / here[logs])
        if way.scale is not None:
            # With r the ratio of the two t, a step in t eta is one of r (eta_b - eta_a) in eta.
            positive = self._positive[way.scale]
            ratio = (there[i] / here[i]) ** way.power if positive else np.exp(way.power * (there[i] - here[i]))
            steps *= ratio
            steps[i] = (ratio - 1) / way.power * (here[i] if positive else 1.0)
        rises = pairs.gradients * steps  # a predictor that is not moved has no gradient here
        excess = pairs.gains - rises.sum(axis=0)
        sizes = np.abs(rises)
        failed = (excess > VALUE_ROUNDING * pairs.sizes + ROUNDING * sizes.sum(axis=0)).any(axis=0)
        if failed.any():
            pairs.failed[int(way.logged)] |= failed if way.scale is None else failed & (here[i, 0] == there[i, 0])
            return False
        # A predictor that has changed next to nothing may be a step, or a narrow peak that the pairs have missed.
        felt = (sizes > ROUNDING * pairs.sizes).any(axis=1).sum(axis=1) >= FEWEST_PAIRS
        if not felt[moved].all() and not felt[moved & self._is_in_expression].all():
            return False
        return bool(np.isfinite(excess).any(axis=0).sum() >= FEWEST_PAIRS)

    def scales(self, moving: np.ndarray) -> list[int]:
        """The predictors that multiply the row's derivatives in all others by one positive factor.

        One of those others must have a residual: a derivative whose sign its own predictor changes.
        """
        moved = np.flatnonzero(self._moved(moving))
        if len(moved) < 2:
            return []
        ends = self._pairs_of(self._moved(moving)).points
        points = np.repeat(ends[:, :1], 1 + len(moved), axis=1)
        points[moved, 1 + np.arange(len(moved))] = ends[moved, 1]
        values, gradients = self._evaluate(points)
        gradients = np.where(np.isfinite(values), gradients[moved], np.nan)
        ratios = gradients[:, 1:] / gradients[:, :1]  # by derivative, by predictor moved, and by row
        has_residual = (ratios.diagonal().T < 0).any(axis=1, keepdims=True)  # far from the data, few pairs show it
        found = []
        for k, predictor in enumerate(moved.tolist()):
            factors = np.delete(ratios[:, k], k, axis=0)
            factors[(factors == 0) | np.isinf(factors)] = np.nan  # underflow
            spread = np.fmax.reduce(factors) / np.fmin.reduce(factors)
            stretched = (np.abs(factors - 1) > SAME_FACTOR) & np.delete(has_residual, k, axis=0)
            unequal = np.sum(spread > 1 + SAME_FACTOR) >= FEWEST_PAIRS
            is_smooth = (np.abs(gradients[k, 0]) > 0).any()  # and not a threshold between two scales
            if is_smooth and not (factors < 0).any() and not unequal and stretched.any(axis=0).sum() >= FEWEST_PAIRS:
                found.append(predictor)
        return found

    def _moved(self, moving: np.ndarray) -> np.ndarray:
        """A mask of the predictors that read a `moving` parameter, directly or through earlier stages."""
        key = moving.tobytes()
        if key not in self._masks:
            reached = reaching(self.function.program[:-1], moving)
            staged = [any(reached[part.source] for part in parts) for parts in self._parts]
            self._masks[key] = np.logical_or(staged, [moving[mine].any() for mine in self.columns])
        return self._masks[key]

    @cached_property
    def _is_one_parameter(self) -> np.ndarray:
        """A mask of the predictors that are, in each row, a multiple of a single parameter."""
        return np.array([len(parts) == 1 and _picks_one(parts[0]) for parts in self._parts])

    @cached_property
    def _is_in_expression(self) -> np.ndarray:
        """A mask of the predictors that are not just in the checks of the arguments."""
        form = self.function.last.form
        used = set(walk([form.expression]))
        return np.array([node in used for node in form.nodes])

    @cached_property
    def _is_positive(self) -> np.ndarray:
        return np.array([node.sign > 0 for node in self.function.last.form.nodes])

    @cached_property
    def _ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The predictors at the model's values, (m, 1, PAIRS), and moved from there, (m, 2, PAIRS)."""
        tape = self.function.tape(self._theta)
        rows = self.function.last
        self._kernel = rows.kernel(tape, Request(rows.form, 1, "factored"))
        self._data = [rows.column(x)[self._chosen] for x in self._kernel.columns]
        centres = np.zeros((len(self._parts), 1, PAIRS))
        for centre, parts in zip(centres, self._parts, strict=True):
            for part in parts:
                values = part.times(tape.values[part.source])
                centre += values if part.shared else values[self._chosen]
        multiples, factors, choices = _moves(len(centres))
        of_data: np.ndarray | float = 1.0
        if self._data:
            data = np.array(self._data, float)
            data = np.abs(np.concatenate([data, data - data[:, ::-1]]))  # a distance between rows has no origin
            of_data = data[choices // 10 % len(data), np.arange(PAIRS)]
        sizes = np.where(choices % 5 < 2, np.abs(centres), np.where(choices % 5 < 4, of_data, 1.0))
        positive = np.where((multiples != 0) & (sizes > 0), sizes * factors, centres)
        # A predictor at zero has no size, and must still move: an amplitude that stays there hides its curve.
        signed = centres + multiples * np.where(sizes > 0, sizes, 1.0)
        # A positive one may be a place with a far origin, which no factor keeps among the data.
        by_factor = self._is_positive[:, None, None] & ((signed <= 0) | (choices // 5 % 2 == 0))
        ends = np.where(by_factor, positive, signed)
        held = np.arange(len(ends))[:, None] != np.arange(AXIAL_PAIRS) % max(len(ends), 1)
        np.copyto(ends[:, 1, -AXIAL_PAIRS:], ends[:, 0, -AXIAL_PAIRS:], where=held)
        return centres, ends

    def _pairs_of(self, moved: np.ndarray) -> _Pairs:
        key = moved.tobytes()
        if key not in self._pairs:
            centres, ends = self._ends
            points = np.where(moved[:, None, None], ends, centres)
            values, gradients = self._evaluate(points)
            gradients[~moved] = 0.0
            self._pairs[key] = _Pairs(points, gradients, values[::-1] - values, 1 + np.abs(values).sum(axis=0))
        return self._pairs[key]

    def _evaluate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows' values (k, PAIRS) and their derivatives (m, k, PAIRS), at predictors of the latter shape."""
        outputs = self._kernel.expanded(self._kernel.function(*points, *self._data))
        gradients = np.zeros(points.shape)
        for position, predictor in self._kernel.first:
            gradients[predictor] = outputs[position]
        return np.broadcast_to(outputs[0], points.shape[1:]), gradients


def _picks_one(part: Part) -> bool:
    return not part.source and (len(part.columns) == 1 or bool(((part.matrix != 0).sum(axis=1) <= 1).all()))


def _is_concave_along_chords(function: Function, theta: np.ndarray, moving: np.ndarray, positive: np.ndarray) -> bool:
    """Whether each element is above its chord at the midpoint, for chords among points near `theta` and far."""
    random = np.random.default_rng(0)
    sizes = np.where(theta, np.abs(theta), 1.0)
    values = function.values_around(theta, moving)
    start = theta
    at_start = values(start)
    tested = 0
    # A loop bends its parameters even over a short chord, and overflows at the ends of a long one.
    for length in _CHORD_LENGTHS[:: -1 if function.has_a_loop else 1]:
        moves = length * random.normal(size=len(theta)) * moving
        end = np.where(positive, theta * 10 ** (DECADES * np.tanh(moves / 2)), theta + moves * sizes)
        at_end = values(end)
        excess = (at_start + at_end) / 2 - values((start + end) / 2)
        sizes_of_values = 1 + np.abs(at_start) + np.abs(at_end)
        if (excess > VALUE_ROUNDING * sizes_of_values + ROUNDING * np.abs(at_end - at_start)).any():
            return False
        if np.isfinite(excess).all():
            tested += bool((np.abs(at_end - at_start) > ROUNDING * sizes_of_values).any())
            start = end
            at_start = at_end
    return tested >= CHORDS / 2
