"""What a model computes across its fitted rows stays fixed in new ones, and what runs along them does not."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import signal

import mapfit

RANDOM = np.random.default_rng(0)
X, G = RANDOM.uniform(1, 9, 60), np.arange(60) % 4
Y = 1 + 0.5 * X + 0.3 * RANDOM.normal(size=60)
NEW_X, NEW_G = np.array([12.0, 3.0, 5.0, 4.0, 0.5]), np.array([3, 0, 0, 2, 1])
MEANS = np.bincount(G, X) / np.bincount(G)


def black_box(function):
    return pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])(function)


def smoothed(x):
    return signal.lfilter([1.0], [1.0, -0.5], x)


def scanned(x):
    return pytensor.scan(lambda now, before: now + 0.5 * before, x, pt.zeros(()), return_updates=False)


def by_position(x):
    def step(t, x):
        return (x[t] * x[t, None]).sum()

    return pytensor.scan(step, pt.arange(x.shape[0]), non_sequences=x, return_updates=False)


def group_means(x, g, size=4):
    return (pt.zeros(size)[g].inc(x) / pt.zeros(size)[g].inc(1.0))[g]


def one_hot_means(x, g):
    design = pt.extra_ops.to_one_hot(g, g.max() + 1)
    return design @ (design.T @ x / design.sum(axis=0))


def line(term):
    with pm.Model():
        mu = pm.Flat("a") + term(pm.Flat("b"), pm.Data("x", X), pm.Data("g", G))
        pm.Normal("y", mu, pm.HalfFlat("s"), observed=Y)
        return mapfit.fit()


def assert_least_squares(table, old, new):
    design, rows = (np.column_stack([np.ones(len(x)), x]) for x in (old, new))
    beta, [squares], *_ = np.linalg.lstsq(design, Y)
    variances = np.diag(rows @ np.linalg.inv(design.T @ design) @ rows.T) * squares / len(Y)
    np.testing.assert_allclose(table[["estimate", "std_error"]].T, [rows @ beta, np.sqrt(variances)], rtol=1e-5)


# Each term, with a regressor that gives the same predictions: in the fitted rows, and in the new.
TERMS = {
    "median": (lambda b, x, g: b * (x - pt.median(x)), X, NEW_X),
    "mean of a term": (lambda b, x, g: b * x - (b * x).mean(), X, NEW_X),
    "first row": (lambda b, x, g: b * (x - x[0]), X, NEW_X),
    "last of a running total": (lambda b, x, g: b * x / x.cumsum()[-1], X, NEW_X),
    "number of rows": (lambda b, x, g: b * x / x.shape[0] * pt.ones(x.shape[0]), X, NEW_X),
    "norm": (lambda b, x, g: b * x / pt.sqrt(x @ x), X, NEW_X),
    "baseline": (lambda b, x, g: b * (x - x[:10].mean() - x[pt.eq(g, 3)].mean()), X, NEW_X),
    "largest": (lambda b, x, g: b * (x - x[x.argmax()] + pt.logsumexp(x)), X, NEW_X),
    "group means": (lambda b, x, g: b * (x - group_means(x, g)), X - MEANS[G], NEW_X - MEANS[NEW_G]),
    "projection": (lambda b, x, g: b * (x - one_hot_means(x, g)), X - MEANS[G], NEW_X - MEANS[NEW_G]),
    "first of each group": (lambda b, x, g: b * (x - x[np.arange(4)][g]), X - X[G], NEW_X - X[NEW_G]),
    "running total": (
        lambda b, x, g: b * (x - x.mean()).cumsum(),
        (X - X.mean()).cumsum(),
        (NEW_X - X.mean()).cumsum(),
    ),
    "lag": (lambda b, x, g: b * pt.concatenate([x[:1], x[:-1]]), np.r_[X[0], X[:-1]], np.r_[NEW_X[0], NEW_X[:-1]]),
    "lags by a matrix": (lambda b, x, g: b * pt.tri(x.shape[0]) @ x, X.cumsum(), NEW_X.cumsum()),
    "some rows": (lambda b, x, g: pt.zeros_like(x)[g > 1].set(b * x[g > 1]), X * (G > 1), NEW_X * (NEW_G > 1)),
    "rotation": (lambda b, x, g: b * pt.roll(x, 1), np.roll(X, 1), np.roll(NEW_X, 1)),
    "middle row": (lambda b, x, g: b * (x - x[x.shape[0] // 2]), X, NEW_X),
    "scan": (lambda b, x, g: scanned(b * x / x.std()), smoothed(X), smoothed(NEW_X)),
    "scan by position": (lambda b, x, g: b * by_position(x), X**2, NEW_X**2),
    "mean of block means": (lambda b, x, g: b * (x - x.reshape((-1, 5)).mean(axis=1).mean()), X, NEW_X),
    "seasonal means": (
        lambda b, x, g: b * (x.reshape((-1, 5)) - x.reshape((-1, 5)).mean(axis=0)).ravel(),
        X - np.tile(X.reshape(-1, 5).mean(axis=0), 12),
        NEW_X - X.reshape(-1, 5).mean(axis=0),
    ),
    "black box by row": (lambda b, x, g: b * black_box(np.sqrt)(x / x.max()), np.sqrt(X), np.sqrt(NEW_X)),
    "black box along rows": (lambda b, x, g: b * black_box(smoothed)(x), smoothed(X), smoothed(NEW_X)),
}


@pytest.mark.parametrize("name", TERMS)
def test_predictions_are_those_of_least_squares(name):
    term, old, new = TERMS[name]
    assert_least_squares(line(term).predict({"x": NEW_X, "g": NEW_G}), old, new)


def test_a_marginal_effect_does_not_move_the_summary():
    fit = line(lambda b, x, g: b * x - (b * x).mean() - pt.median(x))
    np.testing.assert_allclose(mapfit.marginal_effects(fit).estimate, fit.params["b"], rtol=1e-6)


@pytest.mark.parametrize(
    "term",
    [
        lambda b, x, g: b * (x - pt.repeat(x.reshape((-1, 5)).mean(axis=1), 5)),
        lambda b, x, g: b * x - pt.repeat((b * x).reshape((-1, 5)) @ np.full(5, 0.2), 5),
        lambda b, x, g: b * (x.reshape((-1, 5)) - x.reshape((-1, 5)).mean(axis=1, keepdims=True)).ravel(),
    ],
)
def test_blocks_of_rows_are_groups_by_position(term):
    fit, means = line(term), X.reshape(-1, 5).mean(axis=1).repeat(5)
    assert_least_squares(fit.predict({"x": X + 2}), X - means, X + 2 - means)
    np.testing.assert_allclose(mapfit.marginal_effects(fit).estimate, fit.params["b"], rtol=1e-6)
    with pytest.raises(mapfit.ModelError, match="another number of blocks"):
        fit.predict({"x": NEW_X})


def test_shares_within_blocks_are_those_of_the_new_rows():
    def shares(b, x, g):
        sizes = pt.exp(b * x).reshape((-1, 5))
        return 5 * (sizes / sizes.sum(axis=1, keepdims=True)).ravel()

    fit = line(shares)
    a, b, _ = fit.params[["a", "b", "s"]]
    np.testing.assert_allclose(fit.predict({"x": NEW_X}).estimate, a + 5 * np.exp(b * NEW_X) / np.exp(b * NEW_X).sum())


@pytest.mark.parametrize("share", [lambda e, total: e / total, lambda e, total: pt.exp(pt.log(e) - pt.log(total))])
def test_the_probabilities_of_a_conditional_logit_add_up_to_one_in_new_rows(share):
    with pm.Model():
        sizes, sets = pt.exp(pm.Flat("b") * pm.Data("x", X)), pm.Data("set", np.arange(60) // 3)
        pm.Poisson("y", share(sizes, pt.zeros(20)[sets].inc(sizes)[sets]), observed=np.arange(60) % 3 == 0)
        fit = mapfit.fit()
    new = np.exp(fit.params["b"] * NEW_X)
    np.testing.assert_allclose(fit.predict({"x": NEW_X, "set": NEW_G}).estimate, new / np.bincount(NEW_G, new)[NEW_G])


def test_group_means_of_an_exponential_are_kept():
    fit = line(lambda b, x, g: group_means(pt.exp(b * x), g))
    means = np.bincount(G, np.exp(fit.params["b"] * X)) / 15
    np.testing.assert_allclose(fit.predict({"x": NEW_X, "g": NEW_G}).estimate, fit.params["a"] + means[NEW_G])


def test_a_group_with_no_fitted_rows_has_the_mean_of_its_new_ones():
    fit = line(lambda b, x, g: b * group_means(x, g, size=5))
    assert_least_squares(fit.predict({"x": [1.0, 2, 4], "g": [0, 4, 4]}), MEANS[G], [MEANS[0], 3, 3])


def test_a_predictor_of_the_groups_keeps_its_centre():
    size = np.array([1.0, 2, 4, 8])

    def term(b, x, g):
        by_group = pm.Data("size", size)
        return b * (by_group - by_group.mean())[g]

    assert_least_squares(line(term).predict({"size": size + 3, "g": NEW_G}), size[G], size[NEW_G] + 3)


@pytest.mark.parametrize(
    "function",
    [
        black_box(lambda x: x - x.min()),
        black_box(lambda x: x - x.mean()),
        lambda x: x.argsort().argsort(),
        pt.special.softmax,
        lambda x: pytensor.scan(lambda now, x: now - x.mean(), x, non_sequences=x, return_updates=False),
        lambda x: pytensor.scan(
            lambda now, last, x: now - x.mean() + last / 2, x, pt.zeros(()), non_sequences=x, return_updates=False
        ),
        lambda x: (x[:, None] > x).mean(axis=1),
        lambda x: x - pt.eq(x[:, None] > 5, x > 5) @ x / 60,
    ],
)
def test_a_summary_that_cannot_be_seen_is_refused(function):
    fit = line(lambda b, x, g: b * function(x))
    for call in (lambda: fit.predict({"x": [10.0, 11]}), lambda: fit.simulate(1, {"x": X + np.arange(60)})):
        with pytest.raises(mapfit.ModelError, match="depend on the other rows"):
            call()


def test_a_marginal_effect_through_a_hidden_mean_is_refused():
    with pytest.raises(mapfit.ModelError, match="depend on the other rows"):
        mapfit.marginal_effects(line(lambda b, x, g: b * black_box(lambda x: x - x.mean())(x)))


def test_a_survival_curve_keeps_the_mean_of_a_term():
    times, curves = np.random.default_rng(1).exponential(np.exp(0.2 * X)), []
    for centre in (lambda f: f - f.mean(), lambda f: f):
        with pm.Model():
            rate = pt.exp(pm.Flat("a") + centre(pm.Flat("b") * pm.Data("x", X)))
            pm.Exponential("t", rate, observed=times)
            curves.append(mapfit.survival_curve(mapfit.fit(), [1, 3], data={"x": NEW_X}))
    np.testing.assert_allclose(*curves, rtol=1e-5)
