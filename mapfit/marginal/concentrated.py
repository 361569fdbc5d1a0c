"""Gamma, beta and Dirichlet effects as deviations w from their means, which keep their digits at any concentration.

Effects with no spread have an infinite concentration, so a search goes there. PyMC's terms are then of the size
a log a, and cancel. With d the logarithm of an element's ratio to its mean, and g(a) = a log a - a - log Gamma(a),

    Gamma:    log f(w) = g(a) + a (d - expm1 d),    d = w,
    beta:     log f(w) = the sum of that over x and 1 - x, less g(a + b),    w = logit x - log(a / b).

See Loader (2000), Fast and accurate computation of binomial probabilities. A Dirichlet vector is a stick that is broken
at independent beta shares. Its logarithm is a sum with a part for each, so counts leave those shares independent.
"""

import math

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from mapfit.compat.pymc import family_name
from mapfit.graph.rewrite import open_wrapped
from mapfit.model.problem import Problem
from mapfit.model.structure import Parameter

# Each family with its usual transform, whose variable has the shape of w.
FAMILIES = {("gamma", "log"), ("invgamma", "log"), ("beta", "logodds"), ("dirichlet", "simplex")}
# The coefficients of 1 / a, 1 / a^3, ... in Stirling's series, and the a from which they give it to rounding.
STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680)
LARGE_SHAPE = 20.0
# Below this in size, four terms of the series of expm1(d) - d have more digits than that difference.
SMALL_DEVIATION = 1e-3
# Below this in size, a sum's excess over 1 has more digits than the sum.
NEAR_ONE = 0.5


def about_the_mean(problem: Problem, p: Parameter, w: Variable) -> list[Variable] | None:
    """The effect in terms of w, and the log density of w. None unless it is of these families, with free parameters."""
    structure = problem.structure
    rv = structure.declared_distribution(p)
    family = family_name(rv)
    if (family, p.transform_name) not in FAMILIES or not p.parents or structure.named[p.name] is not rv:
        return None
    a, *others = structure.lower(rv.owner.op.dist_params(rv.owner))
    if any(map(problem.discrete_in, [a, *others])):  # there is then no one mean
        return None
    if family == "dirichlet":
        size = problem.layout.shapes[p.name][-1]
        # A long sum is traced without its sign, which `abs` restores, so that its logarithm needs no guard.
        own, rest = a[..., :-1], pt.abs(a @ np.tri(size, size - 1, -1))
        graphs = [_broken_stick(pt.log(own / rest) + w, size), _beta(own, rest, w)]
    elif family == "beta":
        graphs = [pt.sigmoid(pt.log(a / others[0]) + w), _beta(a, others[0], w)]
    elif family == "gamma":  # PyTensor's second parameter is a scale in both of these
        graphs = [a * others[0] * pt.exp(w), _gamma(a, w)]
    else:
        graphs = [others[0] / a * pt.exp(w), _gamma(a, -w)]
    return open_wrapped(graphs, {})


def _broken_stick(logits: Variable, size: int) -> Variable:
    """The pieces (..., size) of a stick of length 1, if each takes a share of what is left, with these logits."""
    taken, left = -pt.softplus(-logits), -pt.softplus(logits)
    own, later = np.eye(size - 1, size), np.tri(size, size - 1, -1).T
    return pt.exp(taken @ own + left @ later)


def _beta(a: Variable, b: Variable, w: Variable) -> Variable:
    excess = a / (a + b) * pt.expm1(w)
    log_total = pt.switch(pt.abs(excess) < NEAR_ONE, pt.log1p(excess), pt.softplus(pt.log(a / b) + w) - pt.log1p(a / b))
    return _gamma(a, w - log_total) + _gamma(b, -log_total) - _constant(a + b)


def _gamma(a: Variable, d: Variable) -> Variable:
    series = d**2 * (1 / 2 + d * (1 / 6 + d * (1 / 24 + d / 120)))
    return _constant(a) - a * pt.switch(pt.abs(d) < SMALL_DEVIATION, series, pt.expm1(d) - d)


def _constant(a: Variable) -> Variable:
    """g(a)."""
    series = sum(coefficient / a ** (2 * k + 1) for k, coefficient in enumerate(STIRLING))
    return pt.switch(a > LARGE_SHAPE, pt.log(a / (2 * math.pi)) / 2 - series, a * pt.log(a) - a - pt.gammaln(a))
