"""Refits, predictions, simulations and residuals, for many kinds of likelihood."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from scipy import special, stats

import mapfit
from mapfit import ModelError

N, NEW = 150, np.array([-1.0, 0.3, 1.2])
X = np.random.default_rng(5).normal(size=N)
Z = stats.norm.ppf(0.975)


def logistic_logp(y, mu, s):
    return -(y - mu) / s - pt.log(s) - 2 * pt.softplus(-(y - mu) / s)


def positive_poisson(mu):
    return mu / -np.expm1(-mu)


def tobit(eta, s):
    return eta * stats.norm.cdf(eta / s) + s * stats.norm.pdf(eta / s)


def weights(s):
    return pt.stack([s / (1 + s), 1 / (1 + s)])


# Each has a predictor eta and a positive s. With each is its mean, from the textbook.
LIKELIHOODS = {
    "lognormal": (lambda eta, s: pm.LogNormal.dist(eta, s), lambda eta, s: np.exp(eta + s**2 / 2)),
    "tobit": (lambda eta, s: pm.Censored.dist(pm.Normal.dist(eta, s), 0, None), tobit),
    "censored weibull": (
        lambda eta, s: pm.Censored.dist(pm.Weibull.dist(s, pt.exp(eta)), None, 3.0),
        lambda eta, s: np.exp(eta) * special.gamma(1 + 1 / s) * special.gammainc(1 / s, (3 / np.exp(eta)) ** s),
    ),
    "truncated normal": (
        lambda eta, s: pm.Truncated.dist(pm.Normal.dist(eta, s), -0.5, 3),
        lambda eta, s: stats.truncnorm.mean((-0.5 - eta) / s, (3 - eta) / s, eta, s),
    ),
    "normal with one limit": (
        lambda eta, s: pm.TruncatedNormal.dist(eta, s, lower=-0.5),
        lambda eta, s: stats.truncnorm.mean((-0.5 - eta) / s, np.inf, eta, s),
    ),
    "truncated poisson": (
        lambda eta, s: pm.Truncated.dist(pm.Poisson.dist(pt.exp(eta)), lower=1),
        lambda eta, s: positive_poisson(np.exp(eta)),
    ),
    "mixture": (
        lambda eta, s: pm.Mixture.dist(weights(s), [pm.Normal.dist(eta, 0.5), pm.Normal.dist(6, 1)]),
        lambda eta, s: (s * eta + 6) / (1 + s),
    ),
    "normal mixture": (
        lambda eta, s: pm.NormalMixture.dist(weights(s), pt.stack([eta, eta + 6], axis=-1), 0.7),
        lambda eta, s: eta + 6 / (1 + s),
    ),
    "beta binomial": (
        lambda eta, s: pm.BetaBinomial.dist(n=9, alpha=pt.exp(eta), beta=s),
        lambda eta, s: 9 / (1 + s * np.exp(-eta)),
    ),
    "capped count": (
        lambda eta, s: pm.Censored.dist(pm.NegativeBinomial.dist(mu=pt.exp(eta), alpha=s), None, 2.0),
        lambda eta, s: sum(stats.nbinom.sf(k, s, s / (s + np.exp(eta))) for k in (0, 1)),
    ),
    "zero inflated": (
        lambda eta, s: pm.ZeroInflatedPoisson.dist(s / (1 + s), pt.exp(eta + 1)),
        lambda eta, s: s / (1 + s) * np.exp(eta + 1),
    ),
    "hurdle poisson": (
        lambda eta, s: pm.HurdlePoisson.dist(s / (1 + s), pt.exp(eta)),
        lambda eta, s: s / (1 + s) * positive_poisson(np.exp(eta)),
    ),
    "hurdle gamma": (
        lambda eta, s: pm.HurdleGamma.dist(s / (1 + s), alpha=0.7, beta=pt.exp(-eta)),
        lambda eta, s: s / (1 + s) * 0.7 * np.exp(eta),
    ),
    "negative binomial": (
        lambda eta, s: pm.NegativeBinomial.dist(mu=pt.exp(eta + 3), alpha=s),
        lambda eta, s: np.exp(eta + 3),
    ),
    "custom dist": (
        lambda eta, s: pm.CustomDist.dist(eta, s, dist=lambda m, s, size: pt.exp(pm.Normal.dist(m, s, size=size))),
        lambda eta, s: np.exp(eta + s**2 / 2),
    ),
    "custom random": (
        lambda eta, s: pm.CustomDist.dist(
            eta, s, logp=logistic_logp, random=lambda m, s, rng, size: rng.logistic(m, s, size)
        ),
        lambda eta, s: eta,
    ),
}


@cache
def fitted(name):
    """Fitted to data that mapfit itself simulates at a = 0.5, b = 0.6, s = 0.8, declared as a plain array."""

    def declare(y):
        with pm.Model() as model:
            eta, s = pm.Flat("a") + pm.Flat("b") * pm.Data("x", X), pm.HalfFlat("s")
            rv = pm.distributions.shape_utils.change_dist_size(LIKELIHOODS[name][0](eta, s), N)
            model.register_rv(rv, "y", observed=y)
        return model

    truth = mapfit.fit(declare(np.ones(N)), fixed={"a": 0.5, "b": 0.6, "s": 0.8})
    y = truth.simulate(random_seed=1)["y"].to_numpy()[0]
    return mapfit.fit(declare(y), fixed={"s": 0.8} if name == "truncated poisson" else None), y


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_the_mean_and_its_error_on_new_rows(name):
    fit, _ = fitted(name)

    def mean(theta):
        return LIKELIHOODS[name][1](theta[0] + theta[1] * NEW, theta[2])

    theta, table = fit.params.to_numpy(), fit.predict({"x": NEW})
    jacobian = np.transpose([(mean(theta + step) - mean(theta - step)) / 2e-5 for step in 1e-5 * np.eye(3)])
    np.testing.assert_allclose(table["estimate"], mean(theta), rtol=1e-7)
    errors = np.sqrt(np.diag(jacobian @ fit.cov_params().fillna(0).to_numpy() @ jacobian.T))
    np.testing.assert_allclose(table["std_error"], errors, rtol=1e-6)
    effect = (LIKELIHOODS[name][1](theta[0] + theta[1] * np.add(X, [[1e-5], [-1e-5]]), theta[2])).mean(axis=1) @ [
        5e4,
        -5e4,
    ]
    assert mapfit.marginal_effects(fit).loc["x", "estimate"] == pytest.approx(effect, rel=1e-5)
    assert (np.abs(fit.params - [0.5, 0.6, 0.8]) < 4 * fit.bse.fillna(1)).all()


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_simulations_intervals_and_residuals_agree(name):
    fit, y = fitted(name)
    draws = fit.simulate(1, {"x": np.tile(NEW, 8000)}, random_seed=2)["y"].to_numpy().reshape(-1, 3)
    table = fit.predict({"x": NEW}, kind="observation")
    assert (np.abs(draws.mean(axis=0) - table["estimate"]) < 4 * draws.std(axis=0) / np.sqrt(8000)).all()
    np.testing.assert_allclose(table["std_error"], draws.std(axis=0), rtol=0.12)
    lower, upper = table["lower"].to_numpy(), table["upper"].to_numpy()
    for beyond, reaching in ((draws < lower, draws <= lower), (draws > upper, draws >= upper)):
        assert beyond.mean(axis=0).max() < 0.035
        assert reaching.mean(axis=0).min() > 0.01
    assert stats.kstest(fit.residuals(), "norm").pvalue > 0.01
    np.testing.assert_allclose(fit.residuals("response"), y - fit.predict()["estimate"], atol=1e-9)
    assert 0.7 < fit.residuals("pearson").std() < 1.3


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_a_refit_to_fewer_rows_is_the_fit_with_the_rest_weighted_out(name):
    fit, y = fitted(name)
    fewer, weighted = fit.refit({"x": X[:100], "y": y[:100]}), fit.refit({}, weights=np.arange(N) < 100)
    assert fewer.nobs == 100
    np.testing.assert_allclose(fewer.to_frame(), weighted.to_frame(), rtol=1e-5, atol=1e-9)
    assert fit.bootstrap(3, "parametric", random_seed=1).notna().all(axis=None)


def line(y, x=X, **keywords):
    with pm.Model():
        pm.Normal("y", pm.Flat("a") + pm.Flat("b") * pm.Data("x", x), pm.HalfFlat("s"), observed=y)
        return mapfit.fit(**keywords)


Y = 1 + X + np.random.default_rng(6).normal(size=N)


def test_a_normal_prediction_interval_is_the_textbook_one():
    fit = line(Y, fixed={"s": 1})
    new = np.array([0.0, 10.0, 500.0])
    for x, tolerance in ((new[:2], 1e-7), (new, 0.1)):  # the last is so far out that it is simulated
        mean, table = fit.predict({"x": x}), fit.predict({"x": x}, "observation")
        spread = np.hypot(1, mean["std_error"])
        np.testing.assert_allclose(table["std_error"], spread, rtol=1e-7)
        np.testing.assert_allclose((table["upper"] - mean["estimate"]) / spread, Z, rtol=tolerance)
    peer = sm.OLS(Y, sm.add_constant(X)).fit().get_prediction([[1, 0], [1, 10]]).conf_int(obs=True)
    np.testing.assert_allclose(line(Y).predict({"x": new[:2]}, "observation")[["lower", "upper"]], peer, atol=0.025)


@pytest.mark.parametrize("trials", [1, 7])
def test_limits_for_a_probability_are_statsmodels(trials):
    y = np.random.default_rng(7).binomial(trials, special.expit(X))
    with pm.Model():
        pm.Binomial("y", np.full(N, trials), logit_p=pm.Flat("a") + pm.Flat("b") * pm.Data("x", X), observed=y)
        fit = mapfit.fit()
    peer = sm.GLM(np.column_stack([y, trials - y]), sm.add_constant(X), sm.families.Binomial()).fit(tol=1e-13)
    expected = peer.get_prediction(sm.add_constant(5 * NEW)).summary_frame() * trials
    np.testing.assert_allclose(fit.predict({"x": 5 * NEW})[["estimate", "std_error", "lower", "upper"]], expected, 1e-6)
    np.testing.assert_allclose(fit.residuals("pearson"), peer.resid_pearson, rtol=1e-6)


def test_a_rare_number_of_trials_among_many_rows_keeps_its_own_range():
    with pm.Model():
        pm.Binomial("y", pm.Data("n", [9, 9]), logit_p=pm.Flat("a"), observed=[1, 2])
        fit = mapfit.fit()
    trials = np.where(np.arange(5000) == 77, 3, 1)
    np.testing.assert_allclose(fit.predict({"n": trials})["upper"], trials * fit.predict({"n": [1]})["upper"].item())


def test_an_ordered_response_has_a_probability_for_each_level():
    y = np.digitize(X + np.random.default_rng(8).logistic(size=N), [-1, 1])
    with pm.Model():
        cuts = pm.Flat("c", shape=2, transform=pm.distributions.transforms.ordered)
        pm.OrderedLogistic("y", eta=pm.Flat("b") * pm.Data("x", X), cutpoints=cuts, observed=y)
        fit = mapfit.fit()
    table = fit.predict({"x": NEW[:2]})
    below = special.expit(fit.point["c"] - fit.point["b"] * NEW[:2, None])
    np.testing.assert_allclose(table["estimate"].unstack(), np.diff(below, prepend=0, append=1))
    assert ((table["lower"] > 0) & (table["upper"] < 1)).all()
    assert set(np.unique(fit.simulate(5, random_seed=1)["y"])) == {0, 1, 2}
    assert fit.predict({"x": [-9, 0]}, "observation")[["lower", "upper"]].to_numpy().tolist() == [[0, 0], [0, 2]]
    assert stats.kstest(fit.residuals(), "norm").pvalue > 0.01


def test_a_multivariate_response():
    cov = [[1, 1], [1, 4]]
    y = np.random.default_rng(9).multivariate_normal([0, 0], cov, N) + X[:, None] * [1, 2]
    with pm.Model(coords={"side": ["left", "right"], "row": range(N)}):
        mu = pm.Data("x", X, dims="row")[:, None] * pm.Flat("b", dims="side")
        pm.MvNormal("y", mu, cov=np.array(cov), observed=y, dims=("row", "side"))
        fit = mapfit.fit()
    mean, table = fit.predict({"x": NEW}), fit.predict({"x": NEW}, "observation")
    assert mean.loc[(2, "right"), "estimate"] == pytest.approx(1.2 * fit.params["b[right]"])
    np.testing.assert_allclose(table["upper"] - table["lower"], 2 * Z * np.tile([1, 2], 3), rtol=0.06)
    assert fit.simulate(4, {"x": NEW})["y"].sizes == {"draw": 4, "row": 3, "side": 2}
    for kind in ("quantile", "pearson"):
        assert np.median(np.abs(fit.residuals(kind) - ((y - X[:, None] * fit.point["b"]) / [1, 2]).ravel())) < 0.03


def test_censoring_that_records_follow_up_is_no_part_of_a_prediction():
    event, time = X < 0.5, np.exp(Y / 2)
    with pm.Model():
        latent = pm.Exponential.dist(scale=pt.exp(pm.Flat("a") + pm.Flat("b") * pm.Data("x", X)))
        pm.Censored("t", latent, None, np.where(event, np.inf, time), observed=time)
        fit = mapfit.fit()
    scale = np.exp(fit.params["a"] + fit.params["b"] * X)
    np.testing.assert_allclose(fit.predict()["estimate"], scale)
    np.testing.assert_allclose(fit.predict({"x": X[:3]})["estimate"], scale[:3])
    exact = stats.norm.isf(np.exp(-time / scale))
    np.testing.assert_allclose(fit.residuals()[event], exact[event])
    assert (fit.residuals()[~event] > exact[~event]).all()
    assert fit.bootstrap(2, random_seed=1).equals(fit.bootstrap(2, "rows", random_seed=1))


def test_new_rows_have_no_entry_times_and_are_told_so():
    with pm.Model():
        latent = pm.Exponential.dist(scale=pt.exp(pm.Flat("b") * pm.Data("x", X)))
        pm.Truncated("t", latent, lower=np.exp(Y) / 3, observed=np.exp(Y))
        fit = mapfit.fit()
    np.testing.assert_allclose(fit.predict()["estimate"], np.exp(Y) / 3 + np.exp(fit.params["b"] * X))
    with pytest.warns(mapfit.FitWarning, match="taken to have none"):
        np.testing.assert_allclose(fit.predict({"x": NEW})["estimate"], np.exp(fit.params["b"] * NEW))


def test_a_density_alone_gives_a_mean_and_residuals_but_no_draws():
    with pm.Model():
        pm.CustomDist("y", pm.Flat("b") * pm.Data("x", X), pm.HalfFlat("s"), logp=logistic_logp, observed=Y)
        fit = mapfit.fit()
    b, s = fit.params
    np.testing.assert_allclose(fit.predict({"x": NEW})["estimate"], b * NEW, atol=1e-8)
    np.testing.assert_allclose(fit.residuals(), stats.norm.ppf(stats.logistic.cdf(Y, b * X, s)), atol=1e-6)
    with pytest.raises(ModelError, match="random= or a dist="):
        fit.simulate()


@pytest.mark.parametrize("random", [None, lambda mu, rng, size: rng.poisson(mu, size)])
def test_a_custom_count_with_the_default_dtype_is_a_count(random):
    y, fits = np.random.default_rng(2).poisson(np.exp(X / 2)), []
    custom = {"logp": lambda y, mu: y * pt.log(mu) - mu - pt.gammaln(y + 1), "random": random}
    for declare, keywords in ((pm.CustomDist, custom), (pm.Poisson, {})):
        with pm.Model():
            declare("y", pt.exp(pm.Flat("b") * X), observed=y, **keywords)
            fits.append(mapfit.fit())
    np.testing.assert_allclose(*(fit.predict()[["estimate", "std_error"]] for fit in fits), rtol=1e-6)
    np.testing.assert_allclose(*(fit.residuals() for fit in fits), atol=1e-6)


def test_the_mean_of_a_density_that_jumps():
    with pm.Model():
        early, late = pm.HalfFlat("early"), pm.HalfFlat("late")
        mapfit.Survival("t", lambda t: early * pt.minimum(t, 2) + late * pt.maximum(t - 2, 0), observed=np.exp(Y))
        fit = mapfit.fit()
    exact = fit.derived(-pt.expm1(-2 * early) / early + pt.exp(-2 * early) / late).iloc[0, :2]
    np.testing.assert_allclose(fit.predict().iloc[0, :2], exact, rtol=1e-5)


def test_a_cauchy_has_limits_and_no_mean():
    with pm.Model():
        pm.Cauchy("y", pm.Flat("m"), 1, observed=Y)
        fit = mapfit.fit()
    with pytest.raises(ModelError, match="too heavy"):
        fit.predict()
    row = fit.predict(kind="observation").iloc[0]
    assert np.isnan(row["estimate"])
    assert row["upper"] == pytest.approx(stats.cauchy.ppf(0.975, fit.params["m"]), rel=1e-3)


def test_outliers_keep_their_residuals():
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), 1, observed=[-50.0, 50.0])
        pm.Poisson("k", pm.HalfFlat("rate"), observed=[0] * 99 + [100])
        found = mapfit.fit().residuals()
    np.testing.assert_allclose(found["y"], [-50, 50])
    assert (
        stats.norm.isf(stats.poisson.sf(99, 1)) - 0.01 < found["k"].iloc[-1] < stats.norm.isf(stats.poisson.sf(100, 1))
    )


def test_missing_responses_are_predicted_and_stay_missing():
    y = np.where(np.arange(N) % 10 == 0, np.nan, Y)
    with pytest.warns(pm.exceptions.ImputationWarning):
        fit = line(y)
    complete = line(Y[~np.isnan(y)], X[~np.isnan(y)])
    np.testing.assert_allclose(fit.predict(), complete.predict({"x": X}), rtol=1e-6)
    np.testing.assert_allclose(fit.predict({"x": NEW}), complete.predict({"x": NEW}), rtol=1e-6)
    np.testing.assert_allclose(fit.residuals(), complete.residuals(), atol=1e-7)
    np.testing.assert_allclose(fit.bootstrap(100, random_seed=1).std(), fit.bse, rtol=0.25)
    np.testing.assert_allclose(fit.refit({"y": Y}).to_frame(), line(Y).to_frame(), rtol=1e-6)


def test_a_response_follows_the_new_value_of_its_parent():
    with pm.Model():
        first = pm.Normal("first", pm.Flat("mu"), 1, observed=X)
        pm.Normal("second", pm.Flat("b") * first, 0.01, observed=2 * X)
        draws = mapfit.fit().simulate(3, random_seed=1)
    np.testing.assert_allclose(draws["second"], 2 * draws["first"].to_numpy(), atol=0.05)


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_named_dims():
    import pymc.dims as pmd

    with pm.Model(coords={"row": range(N)}):
        mu = pmd.Flat("a") + pmd.Flat("b") * pmd.Data("x", X, dims="row")
        pmd.Normal("y", mu, pmd.HalfFlat("s"), observed=pmd.as_xtensor(Y, dims=("row",)))
        fit = mapfit.fit()
    for kind in ("mean", "observation"):
        np.testing.assert_allclose(fit.predict({"x": NEW}, kind), line(Y).predict({"x": NEW}, kind), rtol=1e-6)
    np.testing.assert_allclose(fit.bootstrap(2, random_seed=1), line(Y).bootstrap(2, random_seed=1), rtol=1e-6)


def test_a_refit_keeps_the_settings_and_copes_with_other_units():
    groups = np.arange(N) % 9
    fit = line(Y, cluster=groups, fixed={"a": 0})
    np.testing.assert_allclose(
        fit.refit({"y": 1e6 * Y}).to_frame(), line(1e6 * Y, cluster=groups, fixed={"a": 0}).to_frame(), rtol=1e-6
    )
    with pytest.raises(ModelError, match="Pass cluster="):
        fit.refit({"x": X[:50], "y": Y[:50]})


def test_bad_requests_are_refused():
    fit = line(Y)
    with pm.Model():
        pm.Potential("y", -((pm.Flat("mu") - Y) ** 2))
        potential = mapfit.fit()
    for call, words in [
        (lambda: fit.predict({"z": NEW}), "Unknown name 'z'"),
        (lambda: fit.predict(NEW), "dict of new values"),
        (lambda: fit.predict({"x": []}), "no rows"),
        (lambda: fit.predict(kind="median"), "choices are"),
        (lambda: fit.refit({"x": NEW}), "do not fit together"),
        (lambda: fit.simulate(0), "from 1 up"),
        (lambda: fit.residuals("deviance"), "choices are"),
        (potential.predict, "Potential"),
    ]:
        with pytest.raises(ModelError, match=words):
            call()
    assert fit.predict({"x": [0, np.nan]}, "observation")["lower"].isna().tolist() == [False, True]


@pytest.mark.parametrize("x", [[0, 1], [1, 0]])
def test_under_separation_only_the_determined_rows_have_errors(x):
    with pm.Model() as model:
        pm.Bernoulli(
            "y", logit_p=pm.Flat("a") + pm.Flat("b") * pm.Data("x", np.repeat(x, 8)), observed=np.arange(16) > 4
        )
    with pytest.warns(mapfit.FitWarning):
        fit = mapfit.fit(model)
    np.testing.assert_allclose(fit.predict({"x": x})["std_error"], [np.sqrt(15 / 512), np.nan], rtol=1e-6)
    with pytest.warns(mapfit.FitWarning):
        complete = fit.refit({"x": [-2, -1, 1, 2], "y": [0, 0, 1, 1]})
    assert complete.predict({"x": [0, 0.5, 3]})[["std_error", "lower"]].isna().all(axis=None)
    assert np.isnan(mapfit.marginal_effects(complete)["std_error"]).all()


@pytest.mark.parametrize(
    "shifted",
    [
        lambda x: x - x.mean(),
        lambda x: (x - x.mean()) / x.std(),
        lambda x: (x - x.min()) / (x.max() - x.min()),
        lambda x: (x[:, None] - x[:, None].mean(axis=0)) @ np.ones(1),
    ],
)
def test_a_predictor_keeps_the_centre_and_scale_that_were_fitted(shifted):
    y = X + np.random.default_rng(1).normal(size=N)
    fits = []
    for transform in (shifted, lambda x: x):
        with pm.Model():
            pm.Normal("y", pm.Flat("a") + pm.Flat("b") * transform(pm.Data("x", X)), pm.HalfFlat("s"), observed=y)
            fits.append(mapfit.fit())
    for result in (
        lambda fit: fit.predict({"x": NEW}),
        lambda fit: fit.predict({"x": [2.0]}, kind="observation"),
        lambda fit: fit.simulate(2, {"x": NEW}, random_seed=1)["y"],
        lambda fit: fit.refit({"x": X[:50] + 3, "y": y[:50]}).predict({"x": NEW}),
        mapfit.marginal_effects,
    ):
        np.testing.assert_allclose(*map(result, fits), rtol=1e-5)


def test_a_return_level_keeps_the_centre_that_was_fitted():
    y, levels = X + np.random.default_rng(1).gumbel(size=N), []
    for transform in (lambda x: (x - x.mean()) / x.std(), lambda x: x):
        with pm.Model():
            mu = pm.Flat("a") + pm.Flat("b") * transform(pm.Data("x", X))
            mapfit.GEV("y", mu=mu, sigma=pm.HalfFlat("s"), xi=pm.Flat("xi"), observed=y)
            levels.append(mapfit.return_level(mapfit.fit(), 50, data={"x": NEW}, method="wald"))
    np.testing.assert_allclose(*levels, rtol=1e-5)


def test_simulated_categories_have_each_rows_probabilities():
    with pm.Model():
        p = pt.special.softmax(X[:, None] * pt.concatenate([[0.0], pm.Flat("b", shape=3)]), axis=-1)
        pm.Categorical("y", p, observed=np.arange(N) % 4)
        fit = mapfit.fit(fixed={"b": [1.0, -1.0, 2.0]})
    draws = fit.simulate(4000, random_seed=0)["y"].to_numpy()
    expected = special.softmax(np.outer(X, [0, 1, -1, 2]), axis=-1)
    shares = (draws[..., None] == np.arange(4)).mean(axis=0)
    assert np.abs(shares - expected).max() < 4.5 * np.sqrt(0.25 / 4000)
