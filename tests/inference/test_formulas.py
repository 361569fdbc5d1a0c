"""Models that read a DataFrame, and marginal effects."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import special

import mapfit
from mapfit import ModelError, marginal_effects, regression


def frame(n=200, seed=1):
    random = np.random.default_rng(seed)
    data = pd.DataFrame(
        {"x": random.normal(size=n), "d": random.integers(2, size=n), "g": random.choice(list("abc"), n)},
        index=[f"r{k}" for k in range(n)],
    )
    eta = 0.6 * data.x + 0.5 * data.d - 0.5 * (data.g == "b")
    return data.assign(
        w=random.lognormal(size=n),
        y=random.binomial(1, special.expit(eta)),
        k=random.poisson(np.exp(eta)),
        z=eta + random.normal(size=n),
        level=pd.cut(eta + random.logistic(size=n), [-99, -0.5, 1, 99], labels=["low", "mid", "high"]),
    )


DATA = frame()
COLUMNS = ["estimate", "std_error"]


def fit(formula, family="normal", data=DATA, **keywords):
    return mapfit.fit(regression(formula, data, family, **keywords), progressbar=False)


def test_average_effects_are_statsmodels():
    peer = smf.logit("y ~ x + d", DATA).fit(disp=False, tol=1e-12).get_margeff(dummy=True)
    with pm.Model(coords={"term": ["one", "x", "d"]}):
        X = pm.Data("X", sm.add_constant(DATA[["x", "d"]]).to_numpy(), dims=("row", "term"))
        pm.Bernoulli("y", logit_p=X @ pm.Flat("b", dims="term"), observed=DATA.y.to_numpy())
        plain = marginal_effects(mapfit.fit())
    formula = marginal_effects(fit("y ~ x + d", "bernoulli"))
    assert (list(formula.index), list(plain.index)) == (["x", "d"], ["X[x]", "X[d]"])
    for table in (formula, plain):
        np.testing.assert_allclose(table[COLUMNS], np.transpose([peer.margeff, peer.margeff_se]), rtol=1e-6)


def test_effects_pass_through_interactions_powers_and_logarithms():
    result = fit("z ~ x * d + I(x**2) + np.log(w) + g")
    b, terms = result.params, [f"beta[{term}]" for term in ("x", "x:d", "I(x ** 2)")]
    table = marginal_effects(result)
    gradient = np.array([1, DATA.d.mean(), 2 * DATA.x.mean()])
    expected = [gradient @ b[terms], np.sqrt(gradient @ result.cov_params().loc[terms, terms] @ gradient)]
    np.testing.assert_allclose(table.loc["x", COLUMNS], expected, rtol=1e-6)
    assert table.loc["w", "estimate"] == pytest.approx(b["beta[np.log(w)]"] * (1 / DATA.w).mean(), rel=1e-6)
    np.testing.assert_allclose(table.loc["g[c - a]"], result.to_frame().loc["beta[g[T.c]]"], rtol=1e-6)
    grid = marginal_effects(result, "x", at={"x": [-1, 9], "d": 1})["estimate"]
    np.testing.assert_allclose([grid["x", -1, 1], grid["x", 9, 1]], np.array([[1, 1, -2], [1, 1, 18]]) @ b[terms], 1e-6)
    assert marginal_effects(result, "w", "mean").iloc[0, 0] == pytest.approx(b["beta[np.log(w)]"] / DATA.w.mean())


def test_a_cubic_spline_without_knots_has_the_effect_of_a_cubic():
    spline, cubic = (marginal_effects(fit(f"k ~ {x}", "poisson")) for x in ("bs(x, df=3)", "x + I(x**2) + I(x**3)"))
    np.testing.assert_allclose(spline, cubic, rtol=1e-6)


def test_effects_on_an_ordered_response_move_probability_between_levels():
    result = fit("level ~ x", "ordered")
    table = marginal_effects(result)["estimate"]["x"]
    b, top = result.params["beta[x]"], result.params["cutpoints[mid|high]"]
    p = special.expit(b * DATA.x - top)
    assert (table["high"], table.sum()) == pytest.approx((b * (p * (1 - p)).mean(), 0), abs=1e-8)
    np.testing.assert_allclose(result.predict(DATA[:3])["estimate"].xs("high", level="level"), p[:3])


def test_the_effect_in_a_tobit_is_the_coefficient_times_the_share_uncensored():
    result = fit("z ~ x", data=DATA.assign(z=DATA.z.clip(0)), censored=(0, None))
    a, b, sigma = result.params
    assert marginal_effects(result).iloc[0, 0] == pytest.approx(b * special.ndtr((a + b * DATA.x) / sigma).mean())
    assert result.predict(pd.DataFrame({"x": [-9.0]}))["lower"].item() >= 0


def test_an_index_has_differences_and_weights_count():
    codes, weights = DATA.g.map({"a": 0, "b": 1, "c": 2}).to_numpy(), np.arange(200) % 3

    def effects(rows, **keywords):
        with pm.Model():
            eta = pm.Flat("a", shape=3)[pm.Data("g", codes[rows])] + pm.Flat("b") * pm.Data(
                "x", DATA.x.to_numpy()[rows]
            )
            pm.Poisson("k", pt.exp(eta), observed=DATA.k.to_numpy()[rows])
            return marginal_effects(mapfit.fit(**keywords))

    table = effects(slice(None), weights=weights)
    assert list(table.index) == ["g[1 - 0]", "g[2 - 0]", "x"]
    np.testing.assert_allclose(table, effects(np.repeat(np.arange(200), weights)), rtol=1e-6)


def test_predictions_line_up_with_the_frame():
    result, new = fit("k ~ scale(x) + g", "poisson", exposure="w"), frame(5, 2).drop(columns="k")
    new.loc["r1", "x"] = np.nan
    peer = smf.poisson("k ~ x + g", DATA, exposure=DATA.w).fit(disp=False)
    expected = peer.predict(new.fillna(0), exposure=new.w).where(new.x.notna())
    pd.testing.assert_series_equal(result.predict(new)["estimate"], expected, check_names=False)
    assert result.predict(new.to_dict("list"), "observation")["lower"].isna().sum() == 1
    for table in (result.predict(), result.residuals(), result.llf_obs):
        assert table.index.equals(DATA.index)
    with pytest.raises(ModelError, match=r"'g'.*'q'"):
        result.predict(new.assign(g="q"))


def test_a_refit_reads_a_new_frame():
    other = frame(90, 3)
    other.loc["r4", "x"] = np.nan
    result = mapfit.fit(regression("y ~ x + g", DATA, "bernoulli"), cluster="k").refit(other, cluster="k")
    fresh = mapfit.fit(regression("y ~ x + g", other, "bernoulli"), cluster="k")
    np.testing.assert_allclose(result.to_frame(), fresh.to_frame(), rtol=1e-6)
    pd.testing.assert_frame_equal(marginal_effects(result), marginal_effects(fresh))


def test_a_survival_time_is_predicted_uncensored_and_simulated_censored():
    data = DATA.assign(t=np.minimum(np.exp(DATA.z), DATA.w * 2), event=np.exp(DATA.z) < DATA.w * 2)
    result = fit("t ~ x", "lognormal", data, event="event")
    a, b, sigma = result.params
    np.testing.assert_allclose(result.predict()["estimate"], np.exp(a + b * data.x + sigma**2 / 2))
    np.testing.assert_allclose(result.predict(data[["x"]][:4], "observation"), result.predict(kind="observation")[:4])
    np.testing.assert_allclose(result.bootstrap(150, random_seed=1).std(), result.bse, rtol=0.2)
    assert result.residuals().std() == pytest.approx(1, abs=0.12)


def test_bad_requests_are_refused():
    result = fit("z ~ x + g")
    with pm.Model():
        pm.Normal("z", pm.Flat("b") * DATA.x.to_numpy(), 1, observed=DATA.z)
        nameless = mapfit.fit()
    for call, words in [
        (lambda: marginal_effects(result, "age"), "Unknown name 'age'"),
        (lambda: marginal_effects(result, at={"g": "q"}), "one of 'a', 'b' and 'c'"),
        (lambda: marginal_effects(result, at={"x": np.nan}), "finite number"),
        (lambda: marginal_effects(result, at="median"), "at= is"),
        (lambda: marginal_effects(nameless), r"pm\.Data"),
        (lambda: marginal_effects(DATA), "result of mapfit.fit"),
    ]:
        with pytest.raises(ModelError, match=words):
            call()


def test_a_refit_reads_weights_and_clusters_from_the_columns_named():
    def fitted(data):
        return mapfit.fit(regression("y ~ x", data, "bernoulli"), weights="often", cluster="k")

    first, other = (data.assign(often=1 + np.arange(len(data)) % 3) for data in (DATA, frame(90, 3)))
    result = fitted(first).refit(other)
    np.testing.assert_allclose(result.to_frame(), fitted(other).to_frame(), rtol=1e-6)
    np.testing.assert_allclose(result.refit(first).to_frame(), fitted(first).to_frame(), rtol=1e-6)


@pytest.mark.parametrize("term", ["I(dose >= 2)", "C(dose // 2)", "np.sqrt(dose)"])
def test_a_jump_is_not_reported_as_a_slope(term):
    data = DATA.assign(dose=np.arange(len(DATA)) % 4)
    result = mapfit.fit(regression(f"y ~ x + {term}", data, "bernoulli"))
    with pytest.warns(mapfit.FitWarning, match="no finite slope in 'dose'"):
        table = marginal_effects(result)
    assert table.loc["dose"].isna().all()
    pd.testing.assert_series_equal(table.loc["x"], marginal_effects(result, "x").loc["x"])


def test_a_slope_of_zero_is_no_jump():
    result = mapfit.fit(regression("y ~ I(center(x) ** 2)", DATA, "bernoulli"))
    assert abs(marginal_effects(result, at="mean").loc["x", "estimate"]) < 1e-8
