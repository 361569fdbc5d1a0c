"""A dispersion that runs off names the simpler model, whatever is wrapped around its distribution."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import mapfit
from tests.estimate.support import fitted

COUNTS = np.repeat([0, 2, 3, 4], [5, 6, 10, 6])


def truncated():
    with pm.Model() as model:
        counts = pm.NegativeBinomial.dist(mu=pm.HalfFlat("mu"), alpha=pm.HalfFlat("alpha"))
        pm.Truncated("y", counts, lower=1, observed=COUNTS[COUNTS > 0])
    return model


def hurdle():
    return mapfit.regression("y ~ 1", {"y": COUNTS}, "hurdlenegativebinomial")


@pytest.mark.parametrize("build", [truncated, hurdle])
def test_counts_that_are_not_overdispersed(build):
    with pytest.warns(mapfit.FitWarning, match="alpha goes to .infinity.*use a Poisson"):
        mapfit.fit(build())


def test_a_limit_that_lies_beyond_floating_point():
    # As its shape goes to 0 a truncated Weibull becomes a Pareto, with a scale that underflows long before.
    y = np.random.default_rng(0).pareto(2, 60) + 1
    with pm.Model():
        pm.Truncated("y", pm.Weibull.dist(pm.HalfFlat("shape"), pm.HalfFlat("scale")), lower=1, observed=y)
        fit = fitted({"no_finite_optimum": ["shape", "scale"]})
    assert fit.llf == pytest.approx(stats.pareto.logpdf(y, 1 / np.log(y).mean()).sum(), abs=0.01)
