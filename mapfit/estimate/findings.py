"""The solver's directions, in a statistician's words and under the parameters' own labels."""

from dataclasses import dataclass, field

import numpy as np
from pytensor.graph.traversal import ancestors

from mapfit.errors import Finding, Kind, listing
from mapfit.estimate.target import Target
from mapfit.hessian.chart import Chart
from mapfit.solve.directions import Direction
from mapfit.solve.maximize import Solution

# A quantity that moves less than this share of its standard error along a direction is constant along it.
CONSTANT = 1e-4

# By distribution: the argument that can run off, and the simpler model that it then approaches.
_LIMITS = {
    "negative_binomial": (0, "The counts are no more dispersed than a Poisson's: use a Poisson."),
    "t": (0, "The tails are no heavier than a Normal's: use a Normal."),
    "betabinom": (1, "The counts are no more dispersed than a Binomial's: use a Binomial."),
}
_SEPARATION = (
    "With a binary or count response this is separation: the predictors tell some rows' responses exactly. "
    "Drop or merge those predictors, add a prior or a penalty such as Firth's, or report a one-sided profile limit."
)


def moved(here: np.ndarray, there: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Which quantities differ between the estimate and a witness, by more than the solver's precision."""
    return ~(np.abs(there - here) <= CONSTANT * errors + 1e-12 * np.abs(here))


@dataclass
class Verdict:
    """`theta` has any boundary estimate on its edge. `witnesses` are pairs of points along doubtful directions."""

    theta: np.ndarray
    valid: np.ndarray  # which parameters have a standard error
    findings: list[Finding] = field(default_factory=list)
    witnesses: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)


def judge(target: Target, chart: Chart, solution: Solution, errors: np.ndarray) -> Verdict:
    """`errors` are the standard errors given the doubtful coordinates."""
    theta, layout = chart.natural(solution.x), target.problem.layout
    free = np.isnan(target.held)
    verdict = Verdict(np.where(free, theta, target.held), free.copy())
    subject = "posterior density" if target.prior_names else "likelihood"

    def report(kind: Kind, named: np.ndarray, message: str) -> None:
        verdict.findings.append(Finding(kind, layout.names(named), message))

    if solution.status != "maximum":
        verdict.valid[:] = False
        named = np.isin(np.arange(layout.size), chart.owners[list(solution.culprits)])
        if solution.status == "unbounded":
            report("no_finite_optimum", named, _unbounded(target, theta, named))
        else:
            report("not_converged", free, _not_converged(subject, layout.names(free), len(solution.path) - 1))
        return verdict

    groups: dict[str, np.ndarray] = {}
    heading = np.zeros(layout.size)
    for direction in solution.directions:
        witness = chart.natural(direction.witness)
        named = free & moved(theta, witness, errors)
        owners = chart.owners[list(direction.positions)]
        named[owners if not named.any() else np.intersect1d(owners, target.declared.columns)] = True
        verdict.valid &= ~named
        verdict.witnesses.append((theta, witness))
        kind: str = direction.kind
        if kind == "rising":
            heading[named] = (witness - theta)[named]
            kind = _limit(target, chart, solution, direction, named, verdict)
        groups[kind] = groups.get(kind, False) | named
    if "runaway" not in groups and "loose" in groups:
        groups["flat"] = groups.get("flat", False) | groups.pop("loose")

    for kind, named in groups.items():
        names = listing(layout.names(named))
        edges = listing(f"{layout.labels[j]} = {verdict.theta[j]:.6g}" for j in np.flatnonzero(named))
        if kind == "runaway":
            loose = groups.get("loose", np.zeros_like(named)) & ~named
            report("no_finite_optimum", named, _runaway(target, subject, named, heading, loose, theta))
        elif kind == "edge":
            message = (
                f"The {subject} is highest on the edge of the parameter space, at {edges}. A standard error means "
                "nothing there, and the others are conditional on it. Use a profile interval, or fix it at the edge."
            )
            report("boundary", named, message)
        elif kind == "flat":
            message = (
                f"The data cannot determine {names}: the {subject} is flat along a direction in "
                f"{'it' if named.sum() == 1 else 'them'}, so the values shown are only one of many that fit equally "
                "well. Remove a redundant predictor or parameter, fix one with fixed=, or ask derived() for a "
                "combination that is determined."
            )
            report("not_identified", named, message)
        elif kind in ("data_edge", "walled", "kinked"):
            place = (
                "at a kink or where it has no curvature" if kind == "kinked" else "where the support of the data ends"
            )
            message = (
                f"The {subject} is highest {place}, at {edges}, so its curvature says nothing about the uncertainty "
                f"of {names}. Use the bootstrap or the posterior, or a smooth likelihood."
            )
            report("non_regular", named, message)

    for x, value in solution.rivals[:1]:
        rival = chart.natural(x)
        named = free & (np.abs(rival - theta) >= 0.1 * errors)
        where = listing(f"{layout.labels[j]} = {rival[j]:.6g}" for j in np.flatnonzero(named))
        message = (
            f"The {subject} has another maximum, only {max(solution.value - value, 0):.3g} lower on the log scale, at "
            f"{where}. The standard errors describe the best one alone. Look at the profile or the posterior."
        )
        report("multimodal", named, message)
    return verdict


def _limit(
    target: Target, chart: Chart, solution: Solution, way: Direction, named: np.ndarray, verdict: Verdict
) -> str:
    """Whether rising for ever in the coordinates means an infinite parameter or an edge, which is then taken."""
    bounds, step = target.full.bounds, way.witness - solution.x
    here, there, beyond, far = (chart.natural(solution.x + t * step) for t in (0, 1, 3, 50))
    if not (np.abs(far - there) <= 10 * np.abs(there - here) + 1e-12 * np.abs(here))[named].all():
        return "runaway"
    edges = np.array([bounds.lower, bounds.upper])
    side, positions = np.abs(edges - beyond).argmin(axis=0), np.arange(len(here))
    boxed = np.isin(positions, target.declared.columns)
    on_edge = named & (boxed | (np.abs(edges[side, positions] - beyond) < 1e-9))
    verdict.theta = np.where(on_edge, edges[side, positions], np.where(named, beyond, verdict.theta))
    return "data_edge" if bounds.set_by_data[side, positions][on_edge].any() else "edge"


def _runaway(
    target: Target, subject: str, named: np.ndarray, heading: np.ndarray, loose: np.ndarray, theta: np.ndarray
) -> str:
    layout, bounds = target.problem.layout, target.full.bounds
    ends = np.where(heading > 0, bounds.upper, bounds.lower)
    ways = listing(
        f"{layout.labels[j]} goes to {ends[j]:+g}".replace("inf", "infinity").replace("+0", "0")
        for j in np.flatnonzero(named)
    )
    also = f" Out there it no longer depends on {listing(layout.names(loose))}." if loose.any() else ""
    return (
        f"The {subject} keeps rising as {ways}, so no finite estimate exists and the value shown is only the last "
        f"one tried.{also} {_remedy(target, named)}"
    )


def _remedy(target: Target, named: np.ndarray) -> str:
    problem = target.problem
    graphs = problem.structure.named
    running = {graphs[name] for name, columns in problem.layout.columns.items() if named[columns].any()}
    observed = [graphs[name] for name in problem.structure.responses]
    for rv in ancestors(observed, [graphs[name] for name in problem.layout.columns]):
        if rv.owner and (limit := _LIMITS.get(getattr(rv.owner.op, "name", ""))):
            if running <= set(ancestors([rv.owner.op.dist_params(rv.owner)[limit[0]]])):
                return limit[1]
    if any(not rv.dtype.startswith("float") for rv in observed):
        return _SEPARATION
    return "The data favour a limiting case of the model, as under separation: fit that simpler model, or add a prior."


def _unbounded(target: Target, theta: np.ndarray, named: np.ndarray) -> str:
    layout = target.problem.layout
    where = listing(f"{layout.labels[j]} nears {theta[j]:.6g}" for j in np.flatnonzero(named))
    return (
        f"The likelihood grows without limit as {where}, so it has no maximum and nothing has a standard error. "
        "This happens when a scale collapses onto data that are fitted exactly, or a threshold meets an observation. "
        "Bound or fix that parameter, give it a prior, or treat the data as rounded (interval censored)."
    )


def _not_converged(subject: str, labels: tuple[str, ...], iterations: int) -> str:
    return (
        f"No maximum of the {subject} in {listing(labels)} was reached after {iterations} iterations, so the values "
        "shown are not estimates. Give initvals= nearer the answer, raise options={'maxiter': ...}, or simplify the model."
    )
