"""The search for normal vectors with one covariance: Fisher's scoring from scattered points, all in one batch.

Their parameters seldom meet a column of data that would give a survey their ranges. But a single vector's standard
errors are as wide as the data, in every direction, and a step costs the same for any number of vectors.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.linalg import lapack

from mapfit.hessian.concavity import is_proved_concave, may_hide_an_alternative
from mapfit.hessian.density import Term
from mapfit.hessian.normal_vectors import NormalVectors, Scores, Slopes, has_curves
from mapfit.hessian.objective import TransformedDensity
from mapfit.hessian.transforms import Kind, ModelTransform
from mapfit.numerics.tolerances import NEWTON_TOLERANCE
from mapfit.optimize.globalize import globalized_newton
from mapfit.optimize.multistart import COMPETITOR_GAP
from mapfit.optimize.newton import PATIENCE, NewtonRun, trust_region
from mapfit.optimize.objective import Restricted
from mapfit.optimize.subproblem import is_concave
from mapfit.starts.policy import FAR_BELOW, SAME_VALUE, TRIALS
from mapfit.starts.population import ARRIVED, LEAST_DAMPING, next_damping
from mapfit.starts.strategy import Start, StartContext

# So many scattered points climb. One at which the covariance is impossible is moved half as far, a few times.
RESTARTS = 8
HALVINGS = 6
# A model that fits poorly has a maximum for each choice of responses to follow, and their variances are far apart.
# So as many points are then scattered at each of these multiples of the usual distance.
WIDTHS = (1.0, 2.0, 3.0, 4.0)
# A point takes no more steps than these.
MOST_STEPS = 25
# It is given up when so many more steps like its last three would leave it far below the maximum.
HOPE = 5.0
# Added to the information, as a share of its diagonal, after a step that has failed.
DAMPING_AFTER_FAILURE = 0.1
# A positive parameter takes its step on its own scale, in which a variance is linear, but keeps this share of itself.
LEAST_SHARE = 0.1
# No logarithm moves by more than this at once.
LONGEST_LOG = 5.0
# Two ends whose rows differ by less than this squared length, in standard errors, are one fit.
SAME_FIT = 0.01
# A logarithm or a logit with a larger standard error than this is near its bound, where other parameters may be hidden.
NEAR_A_BOUND = 1.0
# The likelihood is concave in the means and the covariance K where 2 S - K is positive definite, for the covariance S
# of the saturated model (Zwiernik, Uhler and Richards 2017, JRSS B 79, 1269-1292). Elsewhere each vector adds at least
# log 2 - 1/2 to the deviance. Means that add less than half of that, with what a competitor may, have no rival
# there.
MOST_LACK_OF_FIT = (math.log(2) - 0.5) / 2
# A covariance fits poorly if in some direction the residuals' variance is off by this factor, which is the edge of
# that region, beyond the (1 ± sqrt(k / n))² that chance gives n vectors of length k.
VARIANCE_RATIO = 2.0
# A climb of the priors, or from their peak, ends when about this much is left to gain.
PRIOR_TOLERANCE = 0.01
# From amid their mass a peak takes no more steps than these. Further ones only go down into a pole, as LKJ's has.
PRIOR_STEPS = 5


def from_scoring(context: StartContext, start: Start) -> Start:
    """The strategy of climbing from the start, and then from points that are scattered around that maximum.

    It ends the search if they find no other, the model has no curves and fits well, and the maximum is plain.
    Otherwise their ends join the survey's starts.
    """
    objective, search = context.objective, start.further
    density = objective.density.as_terms
    if search is None or density is None or not objective.has_normal_vectors or not len(start.x):
        return start
    is_rough = any(term.function.has_nonsmooth_rows for term in density.priors.terms)
    if is_rough or not isinstance(objective.transform, ModelTransform):
        return start
    scoring = _Scoring(objective, start.x, search.finder.guesses.scales, context.random)
    if not all(vectors.is_affordable for vectors in scoring.vectors):
        return start
    path = [*start.path, *scoring.climbed(start.x[None])[0]]
    if not is_concave(objective.evaluate(path[-1], 2).hessian):  # scoring cannot leave a saddle, as at zero loadings
        path = trust_region(objective, path[-1], 1, log=context.log).after(path).path
        path += [*scoring.climbed(path[-1][None])[0]]
    end = globalized_newton(objective, path[-1], PATIENCE, NEWTON_TOLERANCE, context.log).after(path)
    if end.status != "stationary" or not end.model.concave:
        return start
    fits_well = _fits_well(scoring, end)
    starts = [scoring.scattered(end, width, context.random) for width in ((1.0,) if fits_well else WIDTHS)]
    others = scoring.other_maxima(end.x, np.vstack([*starts, *_at_the_priors(scoring, end)]))
    if others is None:
        return Start(end.path, search)
    has_no_curves = not any(has_curves(term.function) for term in density.likelihood.terms)
    if not others and has_no_curves and _is_plainly_regular(scoring, end) and fits_well:
        return Start(end.path, None)
    return Start(end.path, replace(search, peaks=[*search.peaks, *others]))


class _Scoring:
    """Damped steps of Fisher's scoring from many points of an objective. The priors keep their curvature at `x`.

    `scales` masks the coordinates that are logarithms, whether the transform or the model takes their exponentials.
    """

    def __init__(
        self, objective: TransformedDensity, x: np.ndarray, scales: np.ndarray, random: np.random.Generator
    ) -> None:
        density = objective.density.as_terms
        assert density is not None
        self.objective = objective
        self.scales = scales = scales | objective.transform.scales
        self._limits = np.where(scales, LONGEST_LOG, objective.longest_steps(np.zeros(len(x))))
        assert isinstance(objective.transform, ModelTransform)
        self._transform = transform = objective.transform
        generic = transform.backward(x + random.uniform(0.01, 0.02, len(x)))
        self.vectors = [NormalVectors(term.function, generic) for term in density.likelihood.terms]
        self.count = sum(vectors.count for vectors in self.vectors)
        self.locations = np.zeros(len(generic), bool)
        self.locations[np.concatenate([vectors.locations for vectors in self.vectors])] = True
        self.priors: list[Term] = [term for term in density.priors.terms if not term.constant]
        self._slopes = [Slopes(term.function, generic) for term in self.priors if term.function.is_single_stage]
        self._of_priors = np.zeros(len(x))
        if self.priors:
            curvatures = np.sum([term.function.total(generic, 2).hessian.diagonal() for term in self.priors], axis=0)
            self._of_priors = np.diag(np.nan_to_num(-curvatures).clip(0))

    def _at(self, xs: np.ndarray) -> Scores:
        """The scores in the objective's coordinates. A value is minus infinity unless all are finite."""
        thetas, jacobians = self._transform.at_points(xs)
        by_term = [vectors.at(thetas) for vectors in self.vectors]
        values, gradients, information = (sum(rest, first) for first, *rest in list(zip(*by_term, strict=True))[:3])
        for slopes in self._slopes:
            elements, derivatives = slopes.at(thetas)
            values += elements.sum(axis=1)
            gradients += slopes.summed(derivatives)
        for term in self.priors:
            if not term.function.is_single_stage:
                totals = [term.function.total(theta, 1) for theta in thetas]
                values += [total.value for total in totals]
                gradients += [total.gradient for total in totals]
        if self.priors:
            information += self._of_priors
        if jacobians.ndim == 2:
            gradients *= jacobians
            information *= jacobians[:, None]
            information *= jacobians[:, :, None]
        else:
            gradients, information = (gradients[:, None] @ jacobians)[:, 0], jacobians.mT @ information @ jacobians
        is_finite = np.isfinite(values + gradients.sum(axis=1) + information.trace(axis1=1, axis2=2))
        return Scores(
            np.where(is_finite, values, -np.inf), gradients, information, np.hstack([x.rows for x in by_term])
        )

    def scattered(self, end: NewtonRun, width: float, random: np.random.Generator) -> np.ndarray:
        """Points (m, n) that are `width` of a single vector's standard errors from a maximum, in opposite pairs.

        In half of them the free signs in the covariance are forgotten, since a product has maxima with both.
        """
        x, transform = end.x, self._transform
        moves = math.sqrt(self.count) * random.normal(size=(RESTARTS // 2, len(x))) @ end.model.cov_factor.T
        moves = (width * np.vstack([moves, -moves])).clip(-self._limits, self._limits)
        is_signed = (transform.kinds == Kind.IDENTITY) & ~self.scales & ~self.locations[transform.owners]
        moves[1::2] -= np.where(is_signed, x, 0.0)
        return x + moves

    def other_maxima(self, x: np.ndarray, starts: np.ndarray) -> list[np.ndarray] | None:
        """The highest few ends of climbs from `starts` (m, n) that are another fit than `x`, and not far below it.

        None if most of the starts were impossible, so that nothing is known.
        """
        ends, values, rows = self.climbed(np.vstack([x, starts]), at_a_maximum=True)
        if values[0] == -np.inf or 2 * np.isfinite(values).sum() <= len(values):
            return None
        met = [0]
        for i in np.argsort(-values):
            if values[i] < values[0] - FAR_BELOW or len(met) > TRIALS:
                break
            if all(abs(values[i] - values[j]) > SAME_VALUE or ((rows[i] - rows[j]) ** 2).sum() > SAME_FIT for j in met):
                met.append(i)
        return list(ends[met[1:]])

    def climbed(self, xs: np.ndarray, at_a_maximum: bool = False) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ends of climbs from `xs` (m, n), their values and their rows.

        If the first is `at_a_maximum`, impossible points are moved towards it, and hopeless ones are given up.
        """
        xs = xs.copy()
        at = self._at(xs)
        for _ in range(HALVINGS):
            lost = at.values == -np.inf
            if not (at_a_maximum and lost.any()):
                break
            xs[lost] = (xs[lost] + xs[0]) / 2
            for kept, new in zip(at, self._at(xs[lost]), strict=True):
                kept[lost] = new
        damping = np.full(len(xs), LEAST_DAMPING)
        history = [at.values.copy()]
        active = np.flatnonzero(at.values > -np.inf)
        for _ in range(MOST_STEPS):
            moves = np.array([_step(at.gradients[i], at.information[i], damping[i]) for i in active])
            going = np.vecdot(moves.reshape(-1, xs.shape[1]), at.gradients[active]) > ARRIVED
            if len(history) > 4 and at_a_maximum:
                going &= (at.values + HOPE * (at.values - history[-4]))[active] > at.values[0] - FAR_BELOW
            if not going.any():
                break
            active = active[going]
            trials = self._moved(xs[active], moves[going])
            reached = self._at(trials)
            better = reached.values > at.values[active]
            for kept, new in zip((xs, *at), (trials, *reached), strict=True):
                kept[active[better]] = new[better]
            damping[active] = next_damping(damping[active], better, DAMPING_AFTER_FAILURE)
            history.append(at.values.copy())
        return xs, at.values, at.rows

    def _moved(self, xs: np.ndarray, moves: np.ndarray) -> np.ndarray:
        moves = np.where(self.scales, np.log1p(np.maximum(moves, LEAST_SHARE - 1)), moves)
        return xs + moves.clip(-self._limits, self._limits)


def _step(gradient: np.ndarray, information: np.ndarray, damping: float) -> np.ndarray:
    """Marquardt's step, or NaN. A coordinate with no information stays."""
    damped = information.copy()
    diagonal = damped.ravel()[:: len(damped) + 1]
    diagonal += np.where(diagonal > 0, damping * diagonal, np.inf)
    _, step, failed = lapack.dposv(damped.T, gradient, lower=True, overwrite_a=True)
    return step * np.nan if failed else step


def _is_plainly_regular(scoring: _Scoring, end: NewtonRun) -> bool:
    is_bounded = scoring.scales | (scoring.objective.transform.kinds != Kind.IDENTITY)
    errors = np.linalg.norm(end.model.cov_factor, axis=1)[is_bounded]
    return end.model.well_posed and bool((errors < NEAR_A_BOUND).all())


def _fits_well(scoring: _Scoring, end: NewtonRun) -> bool:
    """Whether the moments fit, no prior is a mixture, and the means' priors are concave.

    If not, there can be maxima beyond any scattered point.
    """
    if any(may_hide_an_alternative(term.function) for term in scoring.priors):
        return False
    theta = scoring.objective.transform.backward(end.x)
    for vectors in scoring.vectors:
        of_means, ratios = vectors.lack_of_fit(theta)
        if of_means + COMPETITOR_GAP / vectors.count > MOST_LACK_OF_FIT:
            return False
        chance = math.sqrt(len(ratios) / vectors.count)
        if ratios.min() < (1 - chance) ** 2 / VARIANCE_RATIO or ratios.max() > (1 + chance) ** 2 * VARIANCE_RATIO:
            return False
    priors = [term for term in scoring.priors if term.function.involves(scoring.locations)]
    return not priors or is_proved_concave(priors, scoring.locations)


def _peak_of_the_priors(scoring: _Scoring, x: np.ndarray, parameters: np.ndarray) -> tuple[np.ndarray, float]:
    """`x` with the `parameters`, a mask, at their priors' peak, and what those priors gain there."""
    density, transform = scoring.objective.density.as_terms, scoring.objective.transform
    moving = np.flatnonzero(parameters[transform.owners])
    priors = [replace(term, role="likelihood") for term in scoring.priors if term.function.involves(parameters)]
    if density is None or not priors or not len(moving):
        return x, 0.0
    alone = Restricted(TransformedDensity(replace(density, terms=tuple(priors)), transform), x, moving)
    # PyMC's initial point is amid the priors' mass, unless the user has declared another.
    start = max(x[moving], transform.forward(density.problem.start)[moving], key=alone.value)
    top = trust_region(alone, start, PRIOR_STEPS, PRIOR_TOLERANCE)
    return alone.lift(top.x), top.value - alone.value(x[moving])


def _at_the_priors(scoring: _Scoring, end: NewtonRun) -> Iterator[np.ndarray]:
    """The covariance, and then the means, at their priors' peak, if those priors are at odds with the data.

    They can have their way at another maximum. For the means its residuals are wide, so the covariance is fitted anew.
    """
    x, gain = _peak_of_the_priors(scoring, end.x, ~scoring.locations)
    if gain > COMPETITOR_GAP:
        yield x
    objective = scoring.objective
    moving = scoring.locations[objective.transform.owners]
    x, gain = _peak_of_the_priors(scoring, end.x, scoring.locations)
    if not gain > COMPETITOR_GAP or moving.all():
        return
    distance = math.sqrt(1 + 2 * abs(end.value - objective.value(x)) / scoring.count)  # in the residuals' deviations
    rest = Restricted(objective, x, np.flatnonzero(~moving))
    wide = x + math.log(distance) * objective.scales(x)
    yield rest.lift(trust_region(rest, wide[rest.free], tolerance=PRIOR_TOLERANCE).x)
