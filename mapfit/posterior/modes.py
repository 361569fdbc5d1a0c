"""The posterior's other modes: finding those that hold real mass, and telling them from relabellings.

The starts are the maxima that the search met, and the images of each mode under the symmetries that likelihoods often
have: a change of sign, the other end of a range, and an exchange of two components. A prior that is a mixture has modes
of its own, near the centres of its components.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, combinations_with_replacement
from typing import Literal

import numpy as np
from pymc import Mixture
from pymc.distributions.distribution import support_point
from scipy import special

from mapfit.compat.pymc import mixture_parts
from mapfit.errors import Finding, listing
from mapfit.graph.rewrite import operations_under
from mapfit.hessian.objective import TransformedDensity
from mapfit.hessian.transforms import Kind
from mapfit.numerics.tolerances import REPLICATE_TOLERANCE, SAME_ROUGH_SUPREMUM
from mapfit.optimize.distinct import SAME_ROW, Peak, is_apart
from mapfit.optimize.newton import trust_region
from mapfit.posterior.whitening import (
    STEPS_TO_THE_MODE,
    Preconditioner,
    diagonal_cov_factor,
    hessian_agrees,
    log_posterior,
)
from mapfit.target import Target

# A mode with less than this share of the mass would get about four of the default 4,000 draws.
LEAST_SHARE = 1e-3
# Each mode costs the sampler one more gradient at every step.
MOST_MODES = 8
# An integral is taken over as many as the labellings of four components.
MOST_LABELLED_MODES = 24
# It may be over more if they form a product. To show that, every image of the first is tried, up to so many modes.
MOST_IMAGES = 64
# Modes that are left out get a finding if together they have this share, which would move a 95% limit.
NOTABLE_SHARE = 0.01
# An image of a mode is climbed from if it is within this of the mode's own log density.
PROMISING = 25.0
# Log odds at which to try the far end of a range: from an eighth of its width away to a three-thousandth.
FAR_ENDS = (2.0, 4.0, 6.0, 8.0)
# Chains hardly ever cross a valley of the log density that is this deep. It is sought at so many points on a line.
DEEP_VALLEY = 6.0
POINTS_ON_A_PATH = 12
# Shares of the way from one point to another. There are several, as some along a constraint are rounded out of it.
SHORT_WAYS = np.linspace(0.002, 0.02, 10)
# Exchanges are tried along axes no longer than this. A longer one holds levels, and not components.
MOST_COMPONENTS = 6
# Log densities this close are equal but for rounding.
SAME_HEIGHT = 1e-8
# Coordinates that differ by less than this share of a standard deviation are equal.
SAME_COORDINATE = 0.05


@dataclass(frozen=True, eq=False)
class Mode:
    """A local maximum of `log_posterior`: its `shape`, and its `height`, the log density at the centre."""

    shape: Preconditioner
    height: float

    @property
    def peak(self) -> Peak:
        """The mode as the optimiser knows one."""
        return Peak(self.shape.centre, self.height, self.shape.cov_factor)

    def is_centred_at(self, x: np.ndarray) -> bool:
        """Whether a point is this mode's centre, in every coordinate."""
        return bool((np.abs(x - self.shape.centre) < SAME_COORDINATE * self.spreads).all())

    @cached_property
    def spreads(self) -> np.ndarray:
        """The standard deviation of each coordinate."""
        return np.linalg.norm(self.shape.cov_factor, axis=1)

    @cached_property
    def log_volume(self) -> float:
        """log |det cov_factor|."""
        return float(np.linalg.slogdet(self.shape.cov_factor).logabsdet)

    @property
    def log_mass(self) -> float:
        """Laplace's approximation, up to a constant. It only chooses modes: their weights in the draws are exact."""
        return self.height + self.log_volume


def modes_of(target: Target, main: Preconditioner, maxima: Sequence[np.ndarray]) -> list[Mode]:
    """The mode of `main`, and then the others that have real mass, heaviest first. `maxima` are parameter vectors (P,).

    The search ends once it has more than `MOST_MODES`.
    """
    return _search(_Finder(target, main), maxima, MOST_MODES, MOST_MODES)


def labelled_modes_of(target: Target, main: Preconditioner, maxima: Sequence[np.ndarray]) -> list[Mode]:
    """As `modes_of`, up to `MOST_LABELLED_MODES`, with each relabelling as a mode of its own, as an integral needs."""
    return _search(_LabelledFinder(target, main), maxima, MOST_LABELLED_MODES, MOST_IMAGES)


def _search(finder: "_Finder", maxima: Sequence[np.ndarray], most: int, most_images: int) -> list[Mode]:
    for theta in maxima:
        finder.climb(finder.transform.forward(theta))
    visited: list[Mode] = []
    while len(finder.heavy()) <= most:
        mode = next((mode for mode in finder.heavy() if mode not in visited), None)
        if mode is None:
            break
        visited.append(mode)
        for x, may_be_low in finder.starts(mode):
            if len(finder.heavy()) <= (most_images if mode is visited[0] else most):
                finder.follow(x, mode, may_be_low)
    return finder.heavy()


def lost_modes(target: Target, modes: Sequence[Mode], kept: int) -> Finding | None:
    """The finding for draws from only the first `kept` of the `modes`, or None if the others hardly matter."""
    share = special.softmax([mode.log_mass for mode in modes])[kept:].sum()
    if share < NOTABLE_SHARE:
        return None
    main, lost = modes[0].shape, modes[kept].shape
    here = main.transform.backward(main.centre)
    there = lost.transform.backward(lost.centre)
    spread = np.linalg.norm(main.transform.jvp(main.centre, main.cov_factor), axis=1)
    distances = np.where(target.free, np.abs(there - here) / spread, 0.0)
    differs = distances >= min(1.0, np.nanmax(distances))
    labels = target.problem.layout.names(differs)
    place = target.problem.layout.describe(there, differs)
    message = (
        f"The draws may miss a mode of the posterior, at {place}. Such modes hold roughly {share:.0%} of the mass that "
        "was found. Choose between them with bounds or priors, or fit and sample within the range of each in turn."
    )
    return Finding("multimodal", labels, message)


def lost_effect_mode(target: Target, theta: np.ndarray) -> Finding | None:
    """The finding if a random effect has a mode at another component of its prior, where no chain would go.

    `theta` is the centre of the posterior of `target.joint`, whose other elements are held.
    """
    joint = target.joint
    for moved in _at_components(joint, theta, target.random):
        heights = np.array([joint.density.evaluate(x, 0).value for x in np.linspace(theta, moved, POINTS_ON_A_PATH)])
        heights -= heights[0]
        is_lost = (heights > math.log(NOTABLE_SHARE)) & (heights > np.minimum.accumulate(heights) + DEEP_VALLEY)
        if is_lost.any():
            labels = joint.problem.layout.names(moved != theta)
            message = (
                f"The draws may miss a mode of the posterior, with {listing(labels)} in another component of its "
                "prior. Declare the component as a Categorical, and the effect as its centre plus a deviation."
            )
            return Finding("multimodal", labels, message)
    return None


def _at_components(target: Target, theta: np.ndarray, names: Sequence[str] | None = None) -> Iterator[np.ndarray]:
    """`theta` with one parameter whose prior is a mixture, among any `names`, moved to the centre of one component."""
    problem = target.problem
    for name in problem.layout.columns if names is None else names:
        parts = mixture_parts(problem.structure.named[name])
        if parts is None:
            continue
        components = parts[1]
        try:
            centres = problem.evaluate_at(list(map(support_point, components)), theta)
        except NotImplementedError:  # a distribution need not have a support point
            continue
        ndim = components[0].owner.op.ndim_supp
        if len(components) == 1:
            centres = list(np.moveaxis(centres[0], -1 - ndim, 0))
        columns = problem.layout.columns[name]
        size = math.prod(columns.shape[columns.ndim - ndim :])  # of one draw from the mixture
        for centre in centres:
            values = np.broadcast_to(centre, columns.shape).reshape(-1, size)
            for own, value in zip(columns.reshape(-1, size), values, strict=True):
                if target.free[own].all():
                    moved = theta.copy()
                    moved[own] = value
                    yield moved


class _Finder:
    """Climbs from one start after another, and keeps the distinct `modes`. The first is the one that was given."""

    def __init__(self, target: Target, main: Preconditioner) -> None:
        self.target = target
        self.transform = main.transform
        self.density = TransformedDensity(target.density, main.transform)
        self.posterior = log_posterior(self.density)
        self.modes = [Mode(main, self.posterior.value(main.centre))]
        self.copies: list[Mode] = []  # the modes that a symmetry led to
        self.first_has_copies = False
        structure = target.problem.structure
        responses = [structure.named[name] for name in structure.responses]
        self.may_be_mixture = (
            bool(target.problem.summed)
            or any(isinstance(op, Mixture) for op in operations_under(responses))
            or any(term.kind == "potential" for term in structure.terms)
        )

    def heavy(self) -> list[Mode]:
        """The first mode, and those of the others that have `LEAST_SHARE` of the mass, heaviest first."""
        first, *others = self.modes
        if not others:
            return [first]
        least = np.logaddexp.reduce([mode.log_mass for mode in self.modes]) + math.log(LEAST_SHARE)
        return [first, *sorted((mode for mode in others if mode.log_mass > least), key=lambda mode: -mode.log_mass)]

    def starts(self, mode: Mode) -> Iterator[tuple[np.ndarray, bool]]:
        """Points that may lead from one mode to another, each with whether it may do so however low it is.

        That is true of an image in which only some of a component's parameters were exchanged.
        """
        yield from ((x, False) for x in self._reflections(mode.shape.centre))
        yield from ((x, self.may_be_mixture) for x in self._exchanges(mode.shape.centre))
        theta = self.transform.backward(mode.shape.centre)
        yield from ((self.transform.forward(moved), True) for moved in _at_components(self.target, theta))

    def _reflections(self, x: np.ndarray) -> Iterator[np.ndarray]:
        """With the sign of an element or of one or two whole variables changed, or at the far end of a range."""
        for j, kind in enumerate(self.transform.kinds):
            values = [-x[j]] if kind in (Kind.IDENTITY, Kind.LOGIT) else []
            if kind == Kind.LOGIT:
                values += [-math.copysign(end, x[j]) for end in FAR_ENDS]
            for value in values:
                yield np.where(np.arange(len(x)) == j, value, x)
        signed = self.transform.kinds != Kind.LOG
        variables = [np.isin(self.transform.owners, own) for own in self.target.problem.layout.columns.values()]
        for one, other in combinations_with_replacement([own & signed for own in variables if signed[own].any()], 2):
            yield np.where(one | other, -x, x)

    def _exchanges(self, x: np.ndarray) -> Iterator[np.ndarray]:
        """With two positions exchanged in all the vectors of one length, or, in a mixture, two scalars of one kind."""
        theta = self.transform.backward(x)
        variables = [columns for columns in self.target.problem.layout.columns.values() if columns.ndim]
        for length in sorted({len(columns) for columns in variables if len(columns) <= MOST_COMPONENTS}):
            for i, k in combinations(range(length), 2):
                exchanged = theta.copy()
                for columns in variables:
                    if len(columns) == length:
                        exchanged[columns[[i, k]]] = theta[columns[[k, i]]]
                yield self.transform.forward(exchanged)
        if not self.may_be_mixture:
            return
        scalars = [columns for columns in self.target.problem.layout.columns.values() if not columns.ndim]
        for i, k in combinations(np.flatnonzero(np.isin(self.transform.owners, scalars)).tolist(), 2):
            if self.transform.kinds[i] == self.transform.kinds[k]:
                exchanged = x.copy()
                exchanged[[i, k]] = x[[k, i]]
                yield exchanged

    def follow(self, x: np.ndarray, mode: Mode, may_be_low: bool) -> None:
        """Climb from an image of a mode, if that is promising.

        An image of the same height shows a symmetry. What lies about the new mode is then the image of what lies about
        the old, and is reached by that symmetry. So only such images of it are followed.
        """
        if any(known.is_centred_at(x) for known in self.modes):
            return
        height = self.posterior.value(x)
        is_symmetric = abs(height - mode.height) < SAME_HEIGHT
        if (is_symmetric or mode not in self.copies) and (may_be_low or self.is_promising(x, height, mode)):
            count = len(self.modes)
            self.climb(x)
            if is_symmetric:
                self.copies += self.modes[count:]

    def is_promising(self, x: np.ndarray, height: float, mode: Mode) -> bool:
        """Whether an image of a mode is nearly as high, and beyond a valley."""
        return height > mode.height - PROMISING and is_apart(self.posterior, x, height, mode.peak)

    def climb(self, x: np.ndarray) -> None:
        """Go uphill from `x`, and keep the mode that is reached if it is new."""
        if not np.isfinite(x).all():
            return
        end = trust_region(self.posterior, x, STEPS_TO_THE_MODE, REPLICATE_TOLERANCE)
        is_smooth_peak = end.status == "stationary" and end.model.concave
        is_corner = end.status in ("stationary", "stalled") and self.density.is_nonsmooth()
        if not (is_smooth_peak or is_corner):
            return
        if not is_smooth_peak and self.target.density.constraints and self._rises_towards_the_first(end.x, end.value):
            return
        nearest_first = sorted(self.modes, key=lambda mode: np.abs(mode.shape.centre - end.x).sum())
        if not all(is_apart(self.posterior, end.x, end.value, mode.peak) for mode in nearest_first):
            return
        if self._is_relabelling(end.x, end.value):
            return
        dense = is_smooth_peak and hessian_agrees(self.posterior, end.x, end.model.cov_factor)
        cov_factor = end.model.cov_factor if dense else diagonal_cov_factor(self.posterior, end.x)
        self.modes.append(Mode(Preconditioner(self.transform, end.x, cov_factor, dense), end.value))

    def _rises_towards_the_first(self, x: np.ndarray, height: float) -> bool:
        """Whether a point is no maximum after all. A climb that starts on a constraint stalls there."""
        here, there = self.transform.backward(x), self.transform.backward(self.modes[0].shape.centre)
        nearby = (self.transform.forward(here + share * (there - here)) for share in SHORT_WAYS)
        return any(self.posterior.value(point) > height + SAME_ROUGH_SUPREMUM for point in nearby)

    def _is_relabelling(self, x: np.ndarray, height: float) -> bool:
        """Whether `x` is a known mode under other names, so that a mixture of the two would only hide what each says.

        Leaving it out keeps the weights right only if every mode has as many copies, so the first must have one too.
        """
        likenesses = [self._likeness(x, height, mode) for mode in self.modes]
        if "mirror" in likenesses:
            return False
        self.first_has_copies |= likenesses[0] == "copy"
        return self.first_has_copies and "copy" in likenesses

    def _likeness(self, x: np.ndarray, height: float, mode: Mode) -> Literal["mirror", "copy", "none"]:
        """A point with a mode's fit and prior is its copy, or its mirror if one coordinate that is no phase differs."""
        if abs(height - mode.height) > SAME_ROUGH_SUPREMUM:
            return "none"
        centre = trust_region(self.posterior, mode.shape.centre, STEPS_TO_THE_MODE, REPLICATE_TOLERANCE).x
        here, there = (self.target.density.likelihood.by_element(self.transform.backward(at)) for at in (x, centre))
        if np.abs(here - there).max() > SAME_ROW:
            return "none"
        near = SAME_COORDINATE * mode.spreads
        if np.count_nonzero(np.abs(x - centre) > near) > 1:
            return "copy"
        comes_round_again = abs(self.posterior.value(2 * x - centre) - height) < SAME_ROUGH_SUPREMUM
        return "copy" if comes_round_again else "mirror"


class _LabelledFinder(_Finder):
    """Keeps relabellings. A mixture may be declared in any way, so for one it climbs from every image."""

    def is_promising(self, x: np.ndarray, height: float, mode: Mode) -> bool:
        """As `_Finder.is_promising`, but a mixture's image may be as low as it likes."""
        return self.may_be_mixture or super().is_promising(x, height, mode)

    def _is_relabelling(self, x: np.ndarray, height: float) -> bool:
        return False
