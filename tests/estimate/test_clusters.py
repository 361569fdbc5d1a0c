"""A mixture of normal vectors with too many parameters for a batch reaches the maximum that EM finds."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import mapfit

ROWS, WIDTH, COUNT = 450, 5, 3


def by_expectation(y, classes):
    """The log-likelihood at the end of EM, from the true classes."""
    shares = np.eye(COUNT)[classes].T
    for _ in range(60):
        normals = [stats.multivariate_normal(w @ y / w.sum(), np.cov(y.T, aweights=w, ddof=0)) for w in shares]
        densities = np.array([w.mean() * normal.pdf(y) for w, normal in zip(shares, normals, strict=True)])
        shares = densities / densities.sum(axis=0)
    return np.log(densities.sum(axis=0)).sum()


@pytest.mark.parametrize("seed", [2, 5])
def test_the_best_maximum_is_found(seed):
    random = np.random.default_rng(seed)
    centres, roots = random.normal(0, 2, (COUNT, WIDTH)), np.eye(WIDTH) + random.normal(0, 0.2, (COUNT, WIDTH, WIDTH))
    classes = random.integers(COUNT, size=ROWS)
    y = centres[classes] + np.einsum("nij,nj->ni", roots[classes], random.normal(size=(ROWS, WIDTH)))
    below = np.tril_indices(WIDTH, -1)
    with pm.Model() as model:
        means, diagonals = pm.Flat("means", shape=(COUNT, WIDTH)), pm.HalfFlat("diagonals", shape=(COUNT, WIDTH))
        others = pm.Flat("others", shape=(COUNT, len(below[0])))
        normals = [pm.MvNormal.dist(means[k], chol=pt.diag(diagonals[k])[below].set(others[k])) for k in range(COUNT)]
        pm.Mixture("y", pm.Dirichlet("weights", np.ones(COUNT)), normals, observed=y)
    assert mapfit.fit(model, progressbar=False).llf == pytest.approx(by_expectation(y, classes), abs=1e-4)
