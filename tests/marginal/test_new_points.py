"""A latent Gaussian process at new points, against kriging by hand."""

import numpy as np
import pymc as pm
import pytest

import mapfit

X = np.linspace(0, 10, 40)[:, None]
Y = np.sin(X[:, 0]) + np.random.default_rng(0).normal(0, 0.3, 40)


def fitted(reparameterize=True, centred=False):
    with pm.Model():
        points = pm.Data("X", X)
        process = pm.gp.Latent(cov_func=pm.HalfFlat("eta") ** 2 * pm.gp.cov.ExpQuad(1, 1.5))
        f = process.prior("f", X=points, reparameterize=reparameterize)
        pm.Normal("y", f + (points.mean() if centred else 0), 0.3, observed=Y)
        return mapfit.fit()


@pytest.mark.parametrize("reparameterize", [True, False])
@pytest.mark.parametrize("new", [np.array([[1.1], [5.0], [14.0]]), X + 1], ids=["three", "as many"])
def test_new_points_are_kriged(reparameterize, new):
    fit = fitted(reparameterize)

    def kriged(eta):
        across, among = (eta**2 * np.exp(-(((x - X.T) / 1.5) ** 2) / 2) for x in (new, X))
        weights = across @ np.linalg.inv(among + (0.09 + 1e-6) * np.eye(40))
        return weights @ Y, eta**2 + 1e-6 - (weights * across).sum(axis=1)

    eta, step = fit.params["eta"], 1e-4 * fit.bse["eta"]
    mean, variance = kriged(eta)
    through_eta = (kriged(eta + step)[0] - kriged(eta - step)[0]) / 2e-4
    table = fit.predict({"X": new})
    assert list(table.index) == list(range(len(new)))
    np.testing.assert_allclose(table["estimate"], mean, atol=1e-6)
    np.testing.assert_allclose(table["std_error"], np.sqrt(variance + through_eta**2), rtol=1e-4)


def test_what_cannot_move_the_points_is_refused():
    with pytest.raises(mapfit.ModelError, match="sets the covariance"):
        mapfit.marginal_effects(fitted())
    with pytest.raises(mapfit.ModelError, match="sets the covariance"):
        fitted(centred=True).predict({"X": X + 1})
