"""Restricted maximum likelihood, against lmerTest's stored answers and the closed forms of least squares."""

import json
import pickle
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import mapfit
from mapfit import FitWarning, ModelError

DATA = Path(__file__).parents[1] / "data"
ANALYSES = {x["name"]: x for x in json.loads((DATA / "analyses.json").read_text()) if x.get("fit", {}).get("reml")}
OATS = pd.read_csv(DATA / "frames/oats.csv")
WARPBREAKS = pd.read_csv(DATA / "frames/warpbreaks.csv")


@cache
def analysis(name):
    case = ANALYSES[name]
    return mapfit.fit(mapfit.regression(case["formula"], pd.read_csv(DATA / case["data"])), reml=True)


def oats(columns=slice(None), scale=1.0):
    """The split plot, written by hand: one effect centred on the intercept, and one a multiple of a log scale."""
    block, plot = pd.factorize(OATS["Block"])[0], pd.factorize(OATS["Block"] + OATS["Variety"])[0]
    X = np.column_stack([OATS["Variety"] == "Marvellous", OATS["Variety"] == "Victory", OATS["nitro"] * scale])
    with pm.Model() as model:
        mean = pm.Normal("block", pm.Flat("intercept"), pm.HalfFlat("sd_block"), shape=6)[block]
        mean += X[:, columns] @ pm.Flat("beta", shape=X[:, columns].shape[1])
        mean += pm.math.exp(pm.Flat("log_sd_plot")) * pm.Normal("plot", shape=18)[plot]
        pm.Normal("y", mean, pm.math.exp(pm.Flat("log_sigma")), observed=OATS["grain"])
    return model


@cache
def oats_fit():
    return mapfit.fit(oats(), reml=True)


def one_way(y, **options):
    frame = pd.DataFrame({"y": y.ravel(), "g": np.repeat(np.arange(len(y)), y.shape[1])})
    return mapfit.fit(mapfit.regression("y ~ 1 + (1 | g)", frame), reml=True, **options)


@pytest.mark.parametrize("name", ANALYSES)
def test_formulas_match_lmertest(name):
    case, fit = ANALYSES[name], analysis(name)
    table = fit.to_frame()
    assert fit.summary().verdict == "Restricted maximum likelihood (REML): converged."
    assert fit.llf == pytest.approx(case["loglik"], abs=1e-6)
    assert fit.n_params == len(table)
    for key, column in (("params", "estimate"), ("se", "std_error"), ("df", "df")):
        assert_allclose(table.loc[list(case[key]), column], list(case[key].values()), rtol=2e-4, atol=2e-5)
    for term, expected in case["wald_terms"].items():
        found = fit.wald_test({label: 0 for label in table.index if label.startswith(f"beta[{term}")})
        assert_allclose(found[list(expected)], list(expected.values()), rtol=2e-3)


def test_a_model_by_hand_and_a_list_in_random_are_the_same_fit():
    expected = analysis("oats_split_plot")
    listed = mapfit.fit(oats(), random=["intercept", "beta", "block", "plot"])
    for fit in (oats_fit(), listed):
        assert "REML" in fit.summary().verdict
        assert fit.llf == pytest.approx(expected.llf, abs=1e-7)
        table = fit.to_frame().loc[["intercept", "beta[0]", "beta[1]", "beta[2]"]]
        assert_allclose(table, expected.to_frame().filter(like="beta", axis=0), rtol=1e-4, atol=1e-12)


def test_with_no_effects_it_is_least_squares():
    fit = analysis("warpbreaks_least_squares")
    X = np.column_stack([np.ones(54), WARPBREAKS["wool"] == "B", *(WARPBREAKS["tension"] == x for x in "LM")])
    beta, [squares] = np.linalg.lstsq(X, WARPBREAKS["breaks"])[:2]
    covariance = squares / 50 * np.linalg.inv(X.T @ X)
    errors, table = np.sqrt(covariance.diagonal()), fit.to_frame().iloc[:4]
    assert_allclose(fit.cov_params().iloc[:4, :4], covariance, rtol=1e-6, atol=1e-9)
    assert_allclose(fit.information @ fit.cov_params(), np.eye(5), atol=1e-5)
    assert_allclose(table["p_value"], 2 * stats.t.sf(np.abs(beta / errors), 50), rtol=1e-4)
    assert_allclose(fit.conf_int().iloc[:4].T, stats.t.interval(0.95, 50, beta, errors), rtol=1e-6)
    assert fit.statistics["rsquared"] == pytest.approx(1 - squares / 54 / WARPBREAKS["breaks"].var(ddof=0))
    assert "llnull" not in fit.statistics
    for kind, noise in (("mean", 0), ("observation", squares / 50)):
        spread = np.sqrt((X @ covariance * X).sum(axis=1) + noise)
        predicted = fit.predict(kind=kind)
        assert_allclose(predicted[["lower", "upper"]].T, stats.t.interval(0.95, 50, X @ beta, spread), rtol=1e-5)
        assert_allclose(predicted["df"], 50, rtol=1e-5)
    assert_allclose(mapfit.marginal_effects(fit, "wool").iloc[0], table.iloc[1], rtol=1e-6)


def test_weights_repeat_rows_and_a_fixed_coefficient_is_an_offset():
    counts = np.random.default_rng(0).integers(0, 3, 54)
    weighted = mapfit.regression("breaks ~ wool + tension", WARPBREAKS)
    weighted = mapfit.fit(weighted, reml=True, weights=counts, fixed={"beta[wool[T.B]]": 0})
    repeated = mapfit.fit(
        mapfit.regression("breaks ~ tension", WARPBREAKS.iloc[np.repeat(range(54), counts)]), reml=True
    )
    assert weighted.llf == pytest.approx(repeated.llf)
    assert_allclose(weighted.to_frame().drop("beta[wool[T.B]]"), repeated.to_frame(), rtol=1e-5)
    mapfit.table([weighted, repeated])


def test_a_balanced_one_way_layout_has_the_analysis_of_variance():
    random = np.random.default_rng(1)
    y = 2 * random.normal(size=(7, 1)) + random.normal(size=(7, 4))
    fit, between, within = one_way(y), 4 * y.mean(axis=1).var(ddof=1), y.var(axis=1, ddof=1).mean()
    assert_allclose(fit.params, [y.mean(), np.sqrt((between - within) / 4), np.sqrt(within)], rtol=1e-6)
    assert fit.pvalues.iloc[0] == pytest.approx(stats.ttest_1samp(y.mean(axis=1), 0).pvalue, rel=1e-5)
    # A new response in a new group has the variance (1 / 28 + 1 / 4) between + (3 / 4) within.
    parts = np.array([(1 / 28 + 1 / 4) * between, 3 / 4 * within])
    new = fit.predict(pd.DataFrame({"g": [99]}), kind="observation").iloc[0]
    assert new["std_error"] == pytest.approx(np.sqrt(parts.sum()), rel=1e-5)
    assert new["df"] == pytest.approx(parts.sum() ** 2 / (parts**2 / [6, 21]).sum(), rel=1e-4)

    def restricted(sd, sigma):
        variances = np.array([sigma**2 + 4 * sd**2, sigma**2])
        return -np.dot([6, 21], np.log(variances) + [between, within] / variances) / 2

    top = restricted(*fit.params.iloc[1:])
    for limit in fit.conf_int(method="profile").loc["sd_g[Intercept]"]:
        best = optimize.minimize_scalar(lambda sigma, sd=limit: -restricted(sd, sigma), bounds=(0.1, 9))
        assert 2 * (top + best.fun) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-3)
    statistic = 2 * (top - restricted(0, y.std(ddof=1)))
    plain = mapfit.fit(mapfit.regression("y ~ 1", pd.DataFrame({"y": y.ravel()})), reml=True)
    for null in ({"sd_g": 0}, plain):
        assert_allclose(fit.lr_test(null), [statistic, 1, stats.chi2.sf(statistic, 1) / 2], rtol=1e-5)
    assert fit.loglike({"sd_g": 1, "sigma": 2}) == pytest.approx(fit.llf - top + restricted(1, 2))


@pytest.mark.parametrize("centred", [False, True])
def test_a_meta_analysis_whose_heterogeneity_is_zero(centred):
    y, v = np.array([0.1, 0.3, 0.2, 0.25, 0.15]), np.array([0.1, 0.2, 0.1, 0.3, 0.15])
    with pm.Model() as model:
        mu, tau = pm.Flat("mu"), pm.HalfFlat("tau")
        if centred:
            pm.Normal("y", pm.Normal("study", mu, tau, shape=5), np.sqrt(v), observed=y)
        else:
            pm.Normal("y", mu, pm.math.sqrt(v + tau**2), observed=y)
    with pytest.warns(FitWarning, match="tau"):
        fit = mapfit.fit(model, reml=True)
    assert [finding.kind for finding in fit.diagnostics] == ["boundary"]
    assert_allclose(fit.params, [np.average(y, weights=1 / v), 0])
    assert_allclose(fit.to_frame().loc["mu", ["std_error", "df"]], [(1 / v).sum() ** -0.5, np.inf])


def test_other_designs_are_compared_by_maximum_likelihood():
    fit, smaller = oats_fit(), mapfit.fit(oats([2]), reml=True)
    by_ml = mapfit.fit(oats())
    null = {"beta[0]": 0, "beta[1]": 0}
    for given in (null, smaller):
        with pytest.warns(FitWarning, match="refitted by maximum likelihood"):
            assert_allclose(fit.lr_test(given), by_ml.lr_test(null), rtol=1e-6)
    assert_allclose(*(x.conf_int(method="profile", params="beta[2]") for x in (fit, by_ml)), rtol=1e-5)
    for other in (mapfit.load(smaller.idata), mapfit.fit(oats(scale=10), reml=True), by_ml):
        with pytest.warns(FitWarning, match="REML"):
            mapfit.table([fit, other])
    mapfit.table([fit, mapfit.load(analysis("oats_split_plot").idata)])


def test_what_follows_the_fit_keeps_to_reml():
    fit = analysis("sleep_reml")
    frame = pd.read_csv(DATA / ANALYSES["sleep_reml"]["data"])
    assert repr(mapfit.load(fit.idata)) == repr(fit)
    assert_allclose(fit.derived("beta"), fit.to_frame().iloc[:2])
    again = pickle.loads(pickle.dumps(fit)).refit(frame.assign(Reaction=2 * frame["Reaction"]))
    assert_allclose(again.bse.iloc[:2], 2 * fit.bse.iloc[:2], rtol=1e-5)
    assert_allclose(again.to_frame()["df"], fit.to_frame()["df"], rtol=1e-4)


def test_the_bootstrap_refits_by_reml():
    y = np.array([1.0, 2.0, 6.0, 9.0, 14.0, 30.0])
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=y)
    replicates = mapfit.fit(model, reml=True).bootstrap(8, kind="rows", random_seed=0, progressbar=False)
    # Whichever rows were drawn, their sum of squares is a whole number.
    squares = 5 * replicates["sigma"] ** 2 + 6 * replicates["mu"] ** 2
    assert_allclose(squares, squares.round(), atol=1e-3)
    assert squares.nunique() > 4


def test_what_has_no_answer_is_refused():
    fit = analysis("warpbreaks_least_squares")
    model = mapfit.regression("breaks ~ wool + tension", WARPBREAKS)
    for call in (
        lambda: fit.llf_obs,
        lambda: fit.score_obs,
        lambda: fit.loglike({"beta": 0}),
        lambda: mapfit.fit(model, reml=True, cov_type="robust"),
        lambda: one_way(np.arange(12.0).reshape(4, 3), quadrature=5),
    ):
        with pytest.raises(ModelError, match="REML"):
            call()
    with_priors = mapfit.regression("breaks ~ wool", WARPBREAKS, priors={"beta": pm.Normal.dist(0, 9)})
    with pytest.raises(ModelError, match="priors=False"):
        mapfit.fit(with_priors, reml=True)
    with pytest.raises(ModelError, match=r"collinear.*fixed=\{'beta\[\d\]': 0\}") as refusal:
        mapfit.fit(oats([0, 1, 2, 2]), reml=True)
    label = str(refusal.value).split("'")[-2]
    assert mapfit.fit(oats([0, 1, 2, 2]), reml=True, fixed={label: 0}).llf == pytest.approx(oats_fit().llf)


def test_variances_that_the_residuals_do_not_determine():
    with pm.Model() as model:
        sigma = pm.math.sqrt(pm.HalfFlat("a") + pm.HalfFlat("b"))
        pm.Normal("y", pm.Flat("mu"), sigma, observed=OATS["grain"])
    with pytest.warns(FitWarning, match="a and b"):
        row = mapfit.fit(model, reml=True).to_frame().loc["mu"]
    assert_allclose(row[["std_error", "df"]], [stats.sem(OATS["grain"]), 71], rtol=1e-4)
    for formula in ("grain ~ Block + nitro + (1 | Block)", "grain ~ Variety + (1 | Variety) + (1 | Block)"):
        with pytest.raises(ModelError, match="both a fixed and a random term"):
            mapfit.fit(mapfit.regression(formula, OATS), reml=True)
    with pytest.raises(ModelError, match="no residual"):
        mapfit.fit(mapfit.regression("grain ~ nitro", OATS.iloc[:2]), reml=True)


def test_degrees_of_freedom_do_not_depend_on_the_origin():
    frame = OATS.assign(nitro=OATS["nitro"] + 1e4)
    fit = mapfit.fit(mapfit.regression(ANALYSES["oats_split_plot"]["formula"], frame), reml=True)
    assert_allclose(fit.to_frame().iloc[1:], analysis("oats_split_plot").to_frame().iloc[1:], rtol=5e-3, atol=1e-9)


def test_counts_match_glmmtmb():
    frame = WARPBREAKS
    by_formula = mapfit.regression("breaks ~ wool + (1 | tension)", frame, family="negative_binomial")
    with pm.Model() as by_hand:
        eta = pm.Flat("intercept") + pm.Flat("wool") * (frame["wool"] == "B").to_numpy()
        eta += pm.Normal("u", 0, pm.HalfFlat("sd"), shape=3)[pd.factorize(frame["tension"])[0]]
        pm.NegativeBinomial("y", mu=np.exp(eta), alpha=np.exp(pm.Flat("log_alpha")), observed=frame["breaks"])
    for model, dispersion in ((by_formula, 8.998912), (by_hand, np.log(8.998912))):
        fit = mapfit.fit(model, reml=True)
        # glmmTMB(breaks ~ wool + (1 | tension), family = nbinom2, REML = TRUE)
        assert fit.llf == pytest.approx(-205.9030973, abs=1e-6)
        assert_allclose(fit.params, [3.4054902, -0.1878668, 0.2409609, dispersion], rtol=1e-4)
        assert_allclose(fit.bse[:2], [0.15732418, 0.10518501], rtol=1e-4)
        assert "df" not in fit.to_frame()


@pytest.mark.parametrize("origin", [0, 50])
@pytest.mark.parametrize("cluster", [None, "g"])
def test_an_ordered_response_has_errors_that_do_not_take_the_cutpoints_as_known(origin, cluster):
    random = np.random.default_rng(0)
    g, x = np.repeat(np.arange(30), 10), random.normal(size=300)
    y = np.digitize(x + random.normal(size=30)[g] + random.logistic(size=300), [-1, 0, 1])
    model = mapfit.regression("y ~ x + (1 | g)", pd.DataFrame({"y": y, "x": x + origin, "g": g}), "ordered")
    fit, mle = (mapfit.fit(model, reml=reml, cluster=cluster) for reml in (True, False))
    assert_allclose(fit.params["beta[x]"], mle.params["beta[x]"], rtol=0.05)
    assert_allclose(fit.bse, mle.bse, rtol=0.05)


@pytest.mark.parametrize("listed", [False, True])
def test_a_parameter_of_the_mean_that_stays_out_of_the_integral_adds_its_error(listed):
    x = np.arange(100.0, 140)
    y = 2 + x + np.random.default_rng(0).normal(size=40)
    with pm.Model():
        slope = pm.Flat("slope") if listed else pm.HalfFlat("slope")
        pm.Normal("y", pm.Flat("intercept") + slope * x, pm.HalfFlat("sigma"), observed=y)
        fit = mapfit.fit(random=["intercept"]) if listed else mapfit.fit(reml=True)
    line = stats.linregress(x, y)
    expected = np.array([line.intercept_stderr, line.stderr]) * np.sqrt(38 / 39)  # one coefficient is integrated out
    for same in (fit, pickle.loads(pickle.dumps(fit)).refit({"y": y})):
        assert_allclose(same.bse[["intercept", "slope"]], expected, rtol=1e-5)


def test_a_lognormal_with_a_flat_log_scale_is_asked_for_its_coefficients():
    y = WARPBREAKS["breaks"].to_numpy(float)
    with pm.Model() as model:
        pm.LogNormal("y", pm.Flat("mu"), np.exp(pm.Flat("log_sigma")), observed=y)
    with pytest.raises(ModelError, match=r"random=\['mu'\]"):
        mapfit.fit(model, reml=True)
    row = mapfit.fit(model, random=["mu"]).to_frame().loc["mu"]
    assert_allclose(row[["z", "df"]], [stats.ttest_1samp(np.log(y), 0).statistic, 53], rtol=1e-5)


@pytest.mark.slow
def test_bambi_and_the_posterior():
    import bambi

    frame = OATS.astype({"Variety": "category", "Block": "category"})
    model = bambi.Model("grain ~ Variety + nitro + (1 | Block) + (1 | Block:Variety)", frame)
    fit = mapfit.fit(model, reml=True, priors=False, mcmc={"draws": 300}, random_seed=0, progressbar=False)
    expected = analysis("oats_split_plot")
    assert fit.llf == pytest.approx(expected.llf, abs=1e-6)
    assert_allclose(fit.to_frame().loc["nitro"], expected.to_frame().loc["beta[nitro]"], rtol=1e-3)
    compared = fit.compare(params="nitro").loc["nitro"]
    assert compared.loc["wald", "std_error"] == fit.bse["nitro"]
    assert_allclose(compared["estimate"], fit.params["nitro"], atol=2)


def test_degrees_of_freedom_where_the_effects_dwarf_the_residuals():
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(20), 50)
    data = pd.DataFrame({"g": group, "z": rng.normal(size=20)[group]})
    data["y"] = rng.normal(size=20)[group] + 1e-5 * rng.normal(size=len(group))
    table = mapfit.fit(mapfit.regression("y ~ z + (1 | g)", data), reml=True).to_frame()
    assert_allclose(table["df"].iloc[:2], 18, rtol=0.05)  # rounding leaves the variances' errors 2%


@pytest.mark.slow
def test_a_response_that_is_constant_in_each_group_has_no_maximum():
    rng = np.random.default_rng(0)
    group = rng.integers(20, size=150)
    data = pd.DataFrame({"g": group, "x": rng.normal(size=150), "y": rng.normal(size=20)[group]})
    with pytest.raises(ModelError, match=r"no residual variation.*grows without limit as sigma"):
        mapfit.fit(mapfit.regression("y ~ x + (1 | g)", data), reml=True)


@pytest.mark.parametrize("origin", [1e4, 1e8])
def test_an_absorbed_variance_is_refused_far_from_the_origin(origin):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": rng.integers(12, size=600), "y": origin + rng.normal(size=600)})
    with pytest.raises(ModelError, match="absorb"):
        mapfit.fit(mapfit.regression("y ~ C(g) + (1 | g)", data), reml=True)
