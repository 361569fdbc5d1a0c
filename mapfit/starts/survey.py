"""A survey of a density that is not concave, which proposes the starts for a search.

The parameters in which the density is concave given the others, such as amplitudes, are solved for. The others enter
nonlinearly. Each few of those that shape one term are scanned over the range of the data, with the other terms left
where they are, and all are also drawn afresh together. The best point from every part of each scan then takes some of
Newton's steps. So a narrow maximum does not have to beat a broad one until both have been climbed.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mapfit.hessian.concavity import ConcavityTest
from mapfit.hessian.objective import TransformedDensity
from mapfit.starts.first import StartFinder
from mapfit.starts.population import Points, Population, is_batched
from mapfit.starts.ranges import Ranges
from mapfit.starts.shape import free_parameters

# A term that is shaped by more parameters than this is scanned in its parts.
LARGEST_BLOCK = 3
# The roots of x ** (d + 1) = x + 1. Multiples of their inverse powers spread evenly in d dimensions, modulo 1.
EVEN_RATIOS = (1.618033988749895, 1.324717957244746, 1.220744084605760)
# The multiples of all the amplitudes, or of the scales, that are tried, the nearest first.
COMMON_FACTORS = 10.0 ** np.array(sorted(np.arange(-15, 16), key=abs))
# Under a scale that is this share of its best value a normal row loses 48, and a Student's t with 4 degrees about 6.
NARROWER = 0.1
HEAVY_TAILS_LOSS = 10.0
# A survey from afar is repeated for each block, up to this many times.
MOST_PURSUITS = 4
# A scan across the data's range has this many times the points of another, since its maxima are the narrowest.
PLACE_SHARES = 4
# In a scan of several parameters, each keeps its present value in this share of the points.
KEPT_SHARE = 0.1
# A place does so more often, since it can be right while the shape around it is wrong.
KEPT_PLACES = 0.25
# This share of a scan is drawn from the curvature at the present point, which knows how the parameters trade off.
CURVATURE_SHARE = 0.2
# This share has its places on the rows that fit worst, where a term of the model is likeliest to be missing.
MISFIT_SHARE = 0.3
# Such a move is between these multiples of one that changes each row's density by a factor of about e.
CURVATURE_MOVES = (0.3, 30.0)
# Beside the best point of each part of a scan over the gaps, so many of the best of all are climbed.
BEST_GAPS = 6
# Their ends differ little, so the solved parameters take this many steps there.
SOLVING_STEPS = 3
# A scan of lengths that has this many local maxima is of a period, and is repeated in steps of frequency.
ROUGH_SCAN = 5
LENGTHS_SCANNED = 48
# A parameter that has left its range, where it has no gradient to return by, is tried at this many values in it.
RETURNS = 10
# The parameters of a simplex or the like are drawn from this many points, since each costs a call of their transform.
COUPLED_DRAWS = 24
# Their coordinates are logarithms or the like, so that a move of this size makes one element dominate.
COUPLED_MOVE = 3.0


@dataclass(frozen=True)
class Effort:
    """How many points are `drawn`, and put on a `grid`; and how many of them are `climbed`, by how many `steps`."""

    drawn: int
    grid: int
    climbed: int
    steps: int


BATCHED = Effort(drawn=512, grid=256, climbed=32, steps=9)
ONE_BY_ONE = Effort(drawn=48, grid=48, climbed=4, steps=4)
# With no more elements than this in a stage, a point costs little, and a few rows seldom leave only one maximum.
SHORT_STAGE = 200
SHORT_ONE_BY_ONE = Effort(drawn=192, grid=64, climbed=8, steps=5)
# Where the Hessian is differenced or large, climbing is left to the optimiser's own trials.
VALUES_ONLY = Effort(drawn=32, grid=32, climbed=2, steps=0)
# A batch is cut to this many points times rows times parameters, which take some tens of milliseconds, but no further
# than to this share.
BUDGET = 3e6
LEAST_SHARE = 0.25


@dataclass
class Survey:
    """Surveys `objective`, which is the `finder`'s or a stand-in for it in the same coordinates.

    `scales` masks the parameters of the noise, which are not scanned. Those in `frequencies` take only its values.
    """

    objective: TransformedDensity
    finder: StartFinder
    ranges: Ranges
    scales: np.ndarray
    frequencies: Mapping[int, np.ndarray]

    def __post_init__(self) -> None:
        self._density = self.objective.density
        self._transform = self.objective.transform
        self._random = self.finder.random
        self._free = free_parameters(self.objective)
        self._signed = np.zeros(len(self._free), bool)

    @cached_property
    def _origin(self) -> np.ndarray:
        """The first start, but with the curves amid the data, unless the user or a periodogram has placed them."""
        placed = self._free & ~self.scales
        placed[[*self._transform.owners[self.finder.given], *self.frequencies]] = False
        theta = np.where(placed, self.ranges.theta, self._transform.backward(self.finder.usable))
        if not (self.finder.guesses.has_curves and is_batched(self._density)):
            return theta
        # Amplitudes that meet no data, as under the logarithm of a rate, have sizes only relative to one another.
        # And under noise that is far too wide, all points would seem alike.
        return self._rescaled(self._rescaled(theta, self._solved & placed), self.scales & self._free)

    def _rescaled(self, theta: np.ndarray, scaled: np.ndarray) -> np.ndarray:
        """`theta` with the parameters of a mask multiplied by the power of ten that suits them best."""
        if not scaled.any():
            return theta
        thetas = self._inside(self._multiplied(theta, scaled, COMMON_FACTORS[:, None]), theta)
        return thetas[self._population(theta, np.zeros((len(theta), 0))).valued(thetas).values.argmax()]

    def _multiplied(self, thetas: np.ndarray, scaled: np.ndarray, factors: np.ndarray | float) -> np.ndarray:
        """The points with the parameters of a mask multiplied, or their exponentials if the model takes those."""
        factors = np.where(scaled, factors, 1.0)
        return np.where(self._logged, thetas + np.log(factors), thetas * factors)

    def _inside(self, thetas: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
        """The points with each value that is outside its bounds replaced."""
        bounds = self._density.bounds
        return np.where((bounds.lower < thetas) & (thetas < bounds.upper), thetas, otherwise)

    def around(self, x: np.ndarray) -> Points:
        """The ends of short climbs from the best points of each scan through `x`, highest first."""
        theta = self._transform.backward(x)
        solver = self._population(theta, _unit_columns(len(theta), self._solved_in_scans))
        scans = [(block, self._solve(solver, thetas)) for block, thetas in self._draws(x, theta)]
        scans += self._grids(solver, theta)
        if not scans:
            return Points(np.zeros((0, len(theta))), np.zeros(0))
        effort = self._effort
        parts = max(effort.climbed // len(scans), 1)
        ends = _joined([points.select(_best_of_each_part(points, block, parts)) for block, points in scans])
        highest = ends.select(np.argsort(-ends.values)[: effort.climbed])
        ends = _joined([highest, self._of_other_signs(_joined([points for _, points in scans]), theta)])
        if effort.steps:
            heavy_tails = self._has_heavy_tails(theta)
            if heavy_tails:  # a wide scale blurs into one the maxima that each follow some of the rows
                ends.thetas[1::2] = self._multiplied(ends.thetas[1::2], self.scales, NARROWER)
            ends = self._population(theta, self._directions(x, heavy_tails)).climbed(ends.thetas, effort.steps)
        return _highest_first(ends)

    @property
    def origin(self) -> np.ndarray:
        """The first start with its curves amid the data, in the objective's coordinates."""
        x = self._transform.forward(self._origin)
        return x if np.isfinite(x).all() and self.objective.value(x) > -np.inf else self.finder.usable

    def is_astray(self, x: np.ndarray) -> bool:
        """Whether a parameter that enters nonlinearly, and that the user did not start, is outside its range."""
        theta = self._transform.backward(x)
        scanned = self._nonlinear & ~self._tangled
        scanned[self._transform.owners[self.finder.given]] = False
        return not all(self.ranges[j].covers(theta) for j in np.flatnonzero(scanned).tolist())

    def from_afar(self, keeping_signs: bool = False) -> Points:
        """As `around`, from the origin and then from each best point: a sum of curves gains a term each time.

        Terms of opposite signs can cancel to mimic any shape, and lead nowhere. `keeping_signs` rules that out.
        """
        origin = self.origin
        for j in np.flatnonzero(self._free & ~self._transform.coupled).tolist():
            self._signed[j] = keeping_signs and not (self.ranges[j].places or self.ranges[j].logged)
        points = self.around(origin)
        pursuits = 1 if self._effort is VALUES_ONLY else min(len(self._blocks), MOST_PURSUITS)
        for _ in range(pursuits - 1):
            if not len(points.values):
                break
            x = self._transform.forward(points.thetas[0])
            if not np.isfinite(x).all():
                break
            points = _highest_first(_joined([points, self.around(x)]))
        self._signed[:] = False
        return points

    def _of_other_signs(self, points: Points, theta: np.ndarray) -> Points:
        """For each solved parameter, the best point that gives it the other sign. A product has maxima with both."""
        flipped = (points.thetas * theta < 0)[:, self._solved]
        values = np.where(flipped, points.values[:, None], -np.inf)[:, flipped.any(axis=0)]
        return points.select(np.unique(values.argmax(axis=0))[: self._effort.climbed // 2])

    # The parameters' parts

    @cached_property
    def _effort(self) -> Effort:
        if not is_batched(self._density):
            cheap = not self._density.differenced_hessian and self._transform.size <= ONE_BY_ONE.drawn // 4
            terms = self._density.as_terms
            if not cheap or terms is None:
                return ONE_BY_ONE if cheap else VALUES_ONLY
            longest = max(term.function.longest_stage for term in terms.terms)
            return ONE_BY_ONE if longest > SHORT_STAGE or self._density.is_opaque else SHORT_ONE_BY_ONE
        affordable = BUDGET / (BATCHED.drawn * self._density.longest_term * self._transform.size)
        share = min(max(affordable, LEAST_SHARE), 1.0)
        return Effort(
            int(share * BATCHED.drawn), int(share * BATCHED.grid), int(share * BATCHED.climbed), BATCHED.steps
        )

    @cached_property
    def _logged(self) -> np.ndarray:
        """A mask of the parameters whose exponentials the model takes."""
        logged = self._free & ~self._transform.coupled
        logged[logged] = [self.ranges[j].logged for j in np.flatnonzero(logged).tolist()]
        return logged

    @cached_property
    def _ordered(self) -> list[np.ndarray]:
        """The positions of each variable whose last axis must increase."""
        problem = self._density.problem
        ordered = [p.name for p in problem.parameters if not p.elementwise and "ordered" in p.transform_name]
        return [problem.layout.columns[name] for name in ordered if self._free[problem.layout.columns[name]].all()]

    @cached_property
    def _tangled(self) -> np.ndarray:
        """A mask of the parameters that only their transform can keep in their support, as in a simplex."""
        tangled = self._transform.coupled.copy()
        for columns in self._ordered:
            tangled[columns] = False
        return tangled

    @cached_property
    def _solved(self) -> np.ndarray:
        """A mask of the amplitudes, and of as many others as leave the likelihood concave in them all."""
        solved = np.zeros(len(self._free), bool)
        terms = self._density.as_terms
        if terms is None or self._effort is VALUES_ONLY:
            return solved
        eligible = self._free & ~self._transform.coupled & ~self.scales
        amplitudes = np.zeros(len(solved), bool)
        amplitudes[eligible] = [self.ranges[j].is_amplitude for j in np.flatnonzero(eligible).tolist()]
        test = ConcavityTest(terms.likelihood.terms, self.ranges.theta, self._density.bounds.lower >= 0)
        variables = [columns.ravel() for columns in self._density.problem.layout.columns.values()]
        # A variable whose elements have different parts is split, if that is cheap.
        units = [unit for columns in variables for unit in (columns[:, None] if len(columns) <= 10 else [columns])]
        for unit in sorted(units, key=lambda unit: not amplitudes[unit].any()):
            trial = solved.copy()
            trial[unit] = eligible[unit]
            if eligible[unit].any() and test.is_concave_as_declared(trial):
                solved = trial
        # An amplitude under heavy tails is not concave, but a step in it is worth its cost in a batch.
        return solved | (eligible & amplitudes) if is_batched(self._density) else solved

    @cached_property
    def _solved_in_scans(self) -> np.ndarray:
        """The positions of the solved parameters, if one is the height or the level of a curve, and else none.

        A shape cannot be judged at the height of another. A precision or the like, which meets the data in several
        sites, changes the order of the points little, and its derivatives would be most of their cost.
        """
        solved = np.flatnonzero(self._solved)
        ranges = [self.ranges[j] for j in solved.tolist()]
        has_curves = self.finder.guesses.has_curves
        return solved if any(x.is_amplitude or (has_curves and len(x.sites) < 2) for x in ranges) else solved[:0]

    @cached_property
    def _nonlinear(self) -> np.ndarray:
        return self._free & ~self._solved & ~self.scales

    @cached_property
    def _blocks(self) -> list[list[int]]:
        """The sets of parameters that are scanned together, each led by a place if it has one."""
        scanned = frozenset(np.flatnonzero(self._nonlinear & ~self._tangled).tolist())
        found = {scanned}
        if self._density.as_terms is not None:
            for term in self._density.as_terms.likelihood.terms:
                found.update(scanned & columns for columns in term.function.columns_of_parts())
        small = [block for block in found if 0 < len(block) <= LARGEST_BLOCK]
        largest = sorted(sorted(block) for block in small if not any(block < other for other in small))
        largest += [[j] for j in sorted(scanned.difference(*small))]
        return [sorted(block, key=lambda j: not self.ranges[j].places) for block in largest]

    def _has_heavy_tails(self, theta: np.ndarray) -> bool:
        """Whether the rows lose far less under a narrower scale than normal ones would."""
        if self.scales.sum() != 1 or not is_batched(self._density):
            return False
        narrower = self._multiplied(theta, self.scales, NARROWER)
        loss = self._density.evaluate(theta, 0).value - self._density.evaluate(narrower, 0).value
        return bool(0 < loss < HEAVY_TAILS_LOSS * self._density.longest_term)

    def _directions(self, x: np.ndarray, heavy_tails: bool) -> np.ndarray:
        """The directions (p, k) in which to climb. Under light tails a lone scale changes no order, and stays."""
        owners = self._transform.owners
        moving = ~self.scales[owners] if self.scales.sum() == 1 and not heavy_tails else np.ones(len(x), bool)
        coupled = self._transform.coupled[owners]
        directions = _unit_columns(len(self._free), owners)
        if coupled.any():
            directions[:, coupled] = self._transform.jvp(x, np.eye(len(x))[:, coupled])
        return directions[:, moving]

    # Scans

    def _population(self, theta: np.ndarray, basis: np.ndarray) -> Population:
        return Population(self._density, theta, basis, self._transform.coupled, self._signed)

    def _solve(self, solver: Population, thetas: np.ndarray) -> Points:
        for columns in self._ordered:
            thetas[:, columns] = np.sort(thetas[:, columns], axis=-1)
        return solver.climbed(thetas, 1)

    def _draws(self, x: np.ndarray, theta: np.ndarray) -> Iterator[tuple[list[int], np.ndarray]]:
        """Each block with its random points (m, p), and then points in which everything nonlinear is new."""
        random = self._random
        everything = list(dict.fromkeys(j for block in self._blocks for j in block))
        tangled = self._tangled & self._free
        blocks = self._blocks if len(self._blocks) > 1 or tangled.any() else []
        most = self._effort.climbed - 1
        if len(blocks) > most:
            blocks = [blocks[k] for k in random.choice(len(blocks), most, replace=False)]
        if not everything and not tangled.any():
            return
        shares = np.array([PLACE_SHARES if self.ranges[block[0]].places else 1 for block in blocks] + [2])
        # A scan of places is as fine however many terms there are, where points come in batches.
        total = min(shares.sum(), 2 * PLACE_SHARES + 2) if is_batched(self._density) else shares.sum()
        *counts, count = np.maximum(self._effort.drawn * shares // total, 1).tolist()
        hessian = self._density.evaluate(theta, 2).hessian if self._effort is not VALUES_ONLY else None
        for block, mine in zip(blocks, counts, strict=True):
            thetas = self._redrawn(theta, block, mine, hessian)
            # The other terms have bent to make up for this one, if it is wrong. So some points have them as at first.
            others = self._free & ~self.scales
            others[block] = False
            thetas[2::3, others] = self._origin[others]
            thetas[1::3, tangled] = self._origin[tangled]  # a term with no weight is not felt, wherever it is put
            yield block, thetas
        # The present point's other values suit its own shape only, so half of these have the first start's.
        fresh = self._redrawn(theta, everything, count, hessian)
        fresh[::2, ~self._nonlinear & ~self.scales] = self._origin[~self._nonlinear & ~self.scales]
        if tangled.any():
            pool = self._tangled_points[:, tangled]
            # Where other parameters are drawn too, the first start's values serve in half of the points.
            picks = np.arange(count) % COUPLED_DRAWS * (random.random(count) < (0.5 if everything else 1.0))
            fresh[:, tangled] = pool[picks]
        yield everything or [int(tangled.argmax())], fresh

    @property
    def _tangled_points(self) -> np.ndarray:
        """The first start, and points (p,) around it: at random, and far along single coordinates, as to a vertex."""
        x = self.finder.usable
        moves = np.linspace(0, COUPLED_MOVE, COUPLED_DRAWS)[:, None] * self._random.normal(size=(COUPLED_DRAWS, len(x)))
        axes = self._random.permutation(np.flatnonzero(self._tangled[self._transform.owners]))[: COUPLED_DRAWS // 4]
        along = COUPLED_MOVE / 2 * _unit_columns(len(x), axes).T
        moves[1 : 2 * len(axes) + 2] = [*along, *-along, -along.sum(axis=0)]
        return np.array([self._transform.backward(x + move) for move in moves])

    def _redrawn(self, theta: np.ndarray, block: list[int], count: int, hessian: np.ndarray | None) -> np.ndarray:
        """`count` copies of `theta` with the parameters of a block drawn again."""
        random = self._random
        thetas = np.tile(theta, (count, 1))
        if not block:
            return thetas
        order = self.ranges.in_order(block)
        shares = [KEPT_PLACES if self.ranges[j].places else KEPT_SHARE for j in order]
        kept = random.random((count, len(block))) < (shares if len(block) > 1 else 0)
        given = self._transform.owners[self.finder.given]
        near_given = random.random(count) < 0.5
        quantiles = _even_points(count, len(block), random)
        for k, j in enumerate(order):
            if j in self.frequencies:
                values = random.choice(self.frequencies[j], count)
            else:
                values = self.ranges[j].drawn(thetas, quantiles[:, k], random)
            if j in given:  # a start from the user tells the size of a parameter better than the data can
                factors = np.exp(random.normal(size=count) * random.random(count))
                nearby = self._multiplied(self._origin, np.arange(len(theta)) == j, factors[:, None])
                values = np.where(near_given, nearby[:, j], values)
            thetas[:, j] = np.where(kept[:, k], theta[j], values)
        if hessian is not None and np.isfinite(hessian).all():
            few = int(CURVATURE_SHARE * count)
            # One term may be doing the work of two, so half of these move from another of the same form.
            twin = self._twin(block)
            for rows, source in ((slice(0, few // 2), block), (slice(few // 2, few), twin)):
                moves = self._curvature_moves(hessian[np.ix_(source, source)], rows.stop - rows.start)
                thetas[rows, block] = theta[source] + moves
        if len(block) <= LARGEST_BLOCK:
            self._move_to_misfits(thetas[count - int(MISFIT_SHARE * count) :], theta, block)
        return self._inside(thetas, theta)

    def _twin(self, block: list[int]) -> list[int]:
        """Another block, at random, whose parameters play the same parts; or the block itself if there is none."""
        parts = [bool(self.ranges[j].places) for j in block]
        twins = [x for x in self._blocks if x != block and [bool(self.ranges[j].places) for j in x] == parts]
        return twins[self._random.integers(len(twins))] if twins else block

    def _move_to_misfits(self, thetas: np.ndarray, theta: np.ndarray, block: list[int]) -> None:
        """Put a block's places on rows that fit badly at `theta`. Coordinates in several columns share a row."""
        sites = {j: self.ranges[j].places[0] for j in self.ranges.in_order(block) if self.ranges[j].places}
        if not sites or not len(thetas):
            return
        lead = next(iter(sites.values()))
        if not lead.stage.is_last:
            return
        values = lead.stage.function.values(self.ranges.with_latents(theta))[lead.stage.chosen[lead.rows]]
        misfits = np.cumsum(np.nan_to_num(np.median(values) - values).clip(0))
        if not 0 < misfits[-1] < np.inf:
            return
        rows = lead.rows[np.searchsorted(misfits, misfits[-1] * self._random.random(len(thetas)))]
        for j, site in sites.items():
            same_rows = site.stage is lead.stage and np.array_equal(site.rows, lead.rows)
            same_column = np.array_equal(site.in_order[0], lead.in_order[0])
            if site is lead or (same_rows and not same_column and not site.meeting.partner.varies):
                thetas[:, j] = site.places(thetas, rows)

    def _curvature_moves(self, hessian: np.ndarray, count: int) -> np.ndarray:
        sizes = np.sqrt(np.abs(hessian.diagonal()))
        sizes = np.where(sizes > 0, sizes, np.inf)
        curvatures, axes = np.linalg.eigh(np.nan_to_num(hessian / sizes / sizes[:, None]))
        normals = self._random.normal(size=(count, len(sizes))) / np.sqrt(np.abs(curvatures) + 1e-12)
        rows = len(self.finder.guesses.response.values)
        lengths = np.geomspace(*CURVATURE_MOVES, count)[:, None] * np.sqrt(rows / len(sizes))
        return lengths * (normals @ axes.T) / sizes

    def _grids(self, solver: Population, theta: np.ndarray) -> Iterator[tuple[list[int], Points]]:
        """Each place in every gap of its data, and each length that proves to be a period at every frequency."""
        scanned = np.flatnonzero(self._nonlinear & ~self._tangled).tolist()
        if len(scanned) > 2 * LARGEST_BLOCK or not (self.finder.guesses.has_curves or self._density.is_nonsmooth):
            return

        def along(j: int, values: np.ndarray) -> Points:
            thetas = np.tile(theta, (len(values) + 1, 1))
            thetas[:-1, j] = values
            return self._solve(solver, thetas)

        for j in sorted(set(scanned) - self.frequencies.keys()):
            extent = self.ranges[j]
            # A smooth density leads from a point near its maximum to the maximum, so the draws are fine enough for it.
            if extent.places and (self._density.is_nonsmooth or not is_batched(self._density)):
                points = along(j, extent.grid(theta, self._effort.grid))
                yield [j], points
                if self._density.is_nonsmooth:  # each gap may have a maximum, and the best gaps are neighbours
                    best = points.select(np.argsort(-points.values)[:BEST_GAPS])
                    yield [j], best
                    # Where the density jumps at a row and slopes between rows, the maxima are at the ends of gaps.
                    thetas = np.repeat(best.thetas, 2, axis=0)
                    thetas[:, j] = extent.ends_of_gaps(theta, best.thetas[:, j]).ravel()
                    yield [j], solver.climbed(thetas, SOLVING_STEPS)
            elif (
                extent.lengths
                and not extent.places
                and len(scanned) <= LARGEST_BLOCK
                and self._effort is not VALUES_ONLY
            ):
                points = along(j, extent.grid(theta, LENGTHS_SCANNED))
                rises = np.diff(points.values[:-1])
                if np.sum((rises[:-1] > 1) & (rises[1:] < -1)) >= ROUGH_SCAN:
                    yield [j], along(j, extent.harmonics(theta, 8 * self._effort.grid))
                elif not extent.covers(theta):
                    yield [j], points
            elif not extent.covers(theta):
                yield [j], along(j, extent.grid(theta, RETURNS))


def _unit_columns(size: int, positions: np.ndarray) -> np.ndarray:
    return (np.arange(size)[:, None] == positions).astype(float)


def _joined(sets: list[Points]) -> Points:
    return Points(np.concatenate([x.thetas for x in sets]), np.concatenate([x.values for x in sets]))


def _highest_first(points: Points) -> Points:
    order = np.argsort(-points.values)
    return points.select(order[points.values[order] > -np.inf])


def _best_of_each_part(points: Points, block: list[int], parts: int) -> np.ndarray:
    """The positions of the highest points in about so many stretches: half of the first parameter, half of the next."""
    others = block[1:LARGEST_BLOCK] if parts >= 2 * LARGEST_BLOCK else []
    counts = [parts // 2, *(parts // 2 // len(others) for _ in others)] if others else [parts]
    chosen: list[int] = []
    for j, count in zip(block, counts, strict=False):
        order = np.argsort(points.thetas[:, j], kind="stable")
        order = order[~np.isin(order, chosen)] if len(order) > len(chosen) else order
        chosen += [part[points.values[part].argmax()] for part in np.array_split(order, min(count, len(order)))]
    return np.array(chosen)


def _even_points(count: int, width: int, random: np.random.Generator) -> np.ndarray:
    """Points (count, width) in the unit cube. With few columns they fill it more evenly than chance would."""
    if width > LARGEST_BLOCK:
        return random.random((count, width))
    steps = EVEN_RATIOS[width - 1] ** -np.arange(1.0, width + 1)
    return (random.random(width) + np.arange(count)[:, None] * steps) % 1
