"""What a paper reports of a logit: errors that follow the design, tests of terms, marginal means and figures."""

import re
from functools import partial

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from matplotlib.figure import Figure
from scipy import special

import mapfit
from mapfit.predict.survival import SURVIVAL_CURVE_POINTS
from tests.benchmarks.harness import Job

SIZES = (200, 1_000_000)
FORMULA = "y ~ g + h + x"
LAGS = 4


def frame(n):
    random = np.random.default_rng(0)
    data = pd.DataFrame({"x": random.normal(size=n), "w": random.uniform(1, 9, n)})
    data["g"] = pd.Categorical.from_codes(random.integers(4, size=n), list("abcd"))
    data["h"] = pd.Categorical.from_codes(random.integers(2, size=n), list("uv"))
    data["firm"], data["year"] = random.integers(n // 5, size=n), np.arange(n) % 50
    return data.assign(y=random.binomial(1, special.expit(0.5 * data.x + 0.2 * data.g.cat.codes)))


def errors(data):
    """Each side starts from its model, with the design matrix made."""
    model, X, y = mapfit.regression("y ~ x", data, "bernoulli"), sm.add_constant(data.x.to_numpy()), data.y.to_numpy()
    size = f"logit {len(data):,} x 2"

    def ours(**keywords):
        return mapfit.fit(model, progressbar=False, **keywords).bse.to_numpy()

    def logit(cov_type, **keywords):
        return sm.Logit(y, X, check_rank=False).fit(disp=False, cov_type=cov_type, cov_kwds=keywords).bse

    def two_way():
        # statsmodels' own correction has this further factor in each term.
        return logit("cluster", groups=data[["firm", "year"]].to_numpy()) * np.sqrt((len(y) - 2) / (len(y) - 1))

    def survey():
        fit = sm.GLM(y, X, sm.families.Binomial(), var_weights=data.w.to_numpy()).fit()
        scores = pd.DataFrame(fit.model.score_obs(fit.params))
        meat = sum(len(part) * np.cov(part.T) for _, part in scores.groupby(data.year))
        return np.sqrt(np.diag(fit.cov_params() @ meat @ fit.cov_params()))

    mine = partial(ours, sampling_weights="w", strata="year")
    yield Job(f"fit with sampling weights and strata, {size}", mine, {"statsmodels GLM and pandas": survey})
    yield Job(f"fit with two-way clusters, {size}", partial(ours, cluster=["firm", "year"]), {"statsmodels": two_way})
    peers = {"statsmodels": partial(logit, "HAC", maxlags=LAGS)}
    yield Job(f"fit with Newey-West errors, {size}", partial(ours, lags=LAGS), peers)


def tables(data):
    """Each side starts from its fit."""
    fit = mapfit.fit(mapfit.regression(FORMULA, data, "bernoulli"), progressbar=False)
    peer, size = smf.logit(FORMULA, data).fit(disp=False), f"logit {len(data):,} x 6"

    def wald():
        return peer.wald_test_terms(scalar=True).table["statistic"].iloc[1:].to_numpy(float)

    def lr():
        smaller = [np.delete(peer.model.exog, columns, axis=1) for columns in ([1, 2, 3], [4], [5])]
        return [2 * (peer.llf - sm.Logit(peer.model.endog, X, check_rank=False).fit(disp=False).llf) for X in smaller]

    def statistics(method):
        return fit.term_tests(method)["statistic"].to_numpy()

    def means(contrast):
        return mapfit.marginal_means(fit, "g", scale="link", contrast=contrast)["std_error"].to_numpy()

    def ratio():
        return fit.derived("exp(beta[x])")["std_error"].to_numpy()

    yield Job(f"Wald tests of terms, {size}", partial(statistics, "wald"), {"statsmodels": wald})
    yield Job(f"likelihood-ratio tests of terms, {size}", partial(statistics, "lr"), {"statsmodels": lr}, atol=1e-6)
    grid = np.column_stack([np.ones(4), np.eye(4)[:, 1:], np.full(4, 0.5), np.full(4, data.x.mean())])
    earlier, later = np.triu_indices(4, 1)
    yield Job(f"marginal means, {size}", partial(means, None), expected=peer.t_test(grid).sd)
    expected = peer.t_test(grid[later] - grid[earlier]).sd
    yield Job(f"pairwise contrasts with joint p-values, {size}", partial(means, "pairwise"), expected=expected)
    yield Job(f"derived from text, {size}", ratio, expected=[np.exp(peer.params["x"]) * peer.bse["x"]])
    yield from displays(fit, peer, data, size)


def displays(fit, peer, data, size):
    def link():
        return fit.predict(parameter="link")["std_error"].to_numpy()

    def curve():
        return fit.plot_fit(by="g", ax=Figure().subplots()).axes[0].lines[0].get_ydata()[-1]

    def forest():
        return fit.plot_estimates(ax=Figure().subplots()).axes[0].lines[0].get_xdata()

    def printed():
        latex = mapfit.table([fit], limits=True, exponentiate=True).to_latex()
        return float(re.search(r"^x & \D*([\d.]+)", latex, re.MULTILINE)[1])

    first = data[data.g == "a"]
    last = pd.DataFrame({"g": ["a"], "h": first.h.mode()[:1].tolist(), "x": [first.x.max()]})
    yield Job(f"predict the link, {size}", link, {"statsmodels": lambda: peer.get_prediction(which="linear").se})
    yield Job(f"plot_fit by groups, {size}", curve, expected=peer.predict(last).item())
    yield Job(f"plot_estimates, {size}", forest, expected=peer.params.to_numpy())
    yield Job(f"table in LaTeX, {size}", printed, expected=np.exp(peer.params["x"]), atol=5e-4)


def survival(data):
    random = np.random.default_rng(1)
    time = random.weibull(1.5, len(data)) * np.exp(0.2 * data.x)
    data = data.assign(time=time, start=time * random.uniform(0, 0.5, len(data)), died=random.random(len(data)) < 0.7)
    fit = mapfit.fit(mapfit.regression("time ~ x", data, "weibull", event="died", entry="start"), progressbar=False)

    def curve():
        figure = mapfit.plot_survival(fit, by="h", ax=Figure().subplots())
        return figure.axes[0].lines[0].get_ydata()[::10]

    rows = data[data.h == "u"]
    scales = np.exp(fit.params["beta[Intercept]"] + fit.params["beta[x]"] * rows.x.to_numpy())
    times = np.linspace(rows.start.min(), time.max(), SURVIVAL_CURVE_POINTS)[::10, None]
    hazards = (times / scales) ** fit.params["alpha"]
    expected = np.exp(hazards[0] - hazards).mean(axis=1)
    # The curve of a large group is the mean over a sample of its rows.
    yield Job(f"plot_survival with late entry, Weibull {len(data):,} x 3", curve, expected=expected, atol=5e-3)


def jobs():
    for n in SIZES:
        data = frame(n)
        yield from errors(data)
        yield from tables(data)
        yield from survival(data)
