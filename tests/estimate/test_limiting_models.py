"""A dispersion that runs off names the simpler model, whatever is wrapped around its distribution."""

import numpy as np
import pymc as pm
import pytest

import mapfit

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
