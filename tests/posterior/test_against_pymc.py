"""The same posteriors as `pm.sample`, on models that have no closed form."""

import arviz as az
import numpy as np
import pymc as pm
import pytest

from tests.posterior.support import sampled


def skewed():
    pm.Weibull("y", pm.HalfNormal("shape", 3), pm.LogNormal("scale", 1, 1), observed=[0.8, 2.1, 2.5, 6.0, 9.5])


def hierarchical():
    effects = pm.Normal("mu", 0, 2) + pm.HalfNormal("tau") * pm.Normal("z", shape=6)
    pm.Binomial("y", n=20, logit_p=effects, observed=[2, 4, 5, 9, 12, 16])


@pytest.mark.slow
@pytest.mark.parametrize("declare", [skewed, hierarchical])
def test_quantiles_agree_within_monte_carlo_error(declare):
    with pm.Model() as model:
        declare()
    ours = sampled(model).idata
    theirs = pm.sample(model=model, chains=4, target_accept=0.95, random_seed=1, progressbar=False)
    for share in (0.05, 0.5, 0.95):
        errors = [az.mcse(idata, method="quantile", prob=share) for idata in (ours, theirs)]
        for name in (rv.name for rv in model.free_RVs):
            gap = np.subtract(*(np.quantile(idata.posterior[name], share, axis=(0, 1)) for idata in (ours, theirs)))
            assert (np.abs(gap) < 4 * np.hypot(*(error[name].values for error in errors))).all()
