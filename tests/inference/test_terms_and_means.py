"""Tests of a formula's terms, marginal means, and contrasts that hold jointly."""

import itertools

import formulaic
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import mapfit
from mapfit import FitWarning, ModelError, marginal_means, regression
from mapfit.inference.simultaneous import largest_statistic
from tests import reference

random = np.random.default_rng(3)
DATA = pd.DataFrame(
    {
        "g": random.choice(list("abc"), 300, p=[0.5, 0.3, 0.2]),
        "h": random.choice([10, 20, 30], 300),
        "flag": random.random(300) < 0.3,
        "treated": random.integers(2, size=300),
        "x": random.uniform(1, 3, 300),
        "time": random.uniform(1, 2, 300),
        "site": random.integers(25, size=300),
    }
)
DATA["y"] = random.poisson(DATA.time * np.exp(0.3 * DATA.x + 0.4 * (DATA.g == "b")))
DATA["level"] = pd.Categorical(np.minimum(DATA.y // 2, 2).map({0: "lo", 1: "mid", 2: "up"}), ordered=True)
DATA["positive"] = random.gamma(5, 1 + DATA.x)


def fitted(formula, family="poisson", data=DATA, **keywords):
    return mapfit.fit(regression(formula, data, family), progressbar=False, **keywords)


@pytest.mark.parametrize("name", ["warpbreaks_poisson", "warpbreaks_least_squares", "oats_split_plot"])
def test_against_car_and_emmeans(name):
    case, data = reference.load(name, "analyses.json")
    fit = fitted(case["formula"], case["family"], data, **case.get("fit", {}))
    for method in ("wald", "lr"):
        if f"{method}_terms" in case:
            expected = pd.DataFrame(case[f"{method}_terms"]).T
            table = fit.term_tests(method)
            assert list(table.index) == list(expected.index)
            np.testing.assert_allclose(table[expected.columns], expected, rtol=3e-3)
    means = case["means"]
    table = marginal_means(fit, means["by"], scale="link")
    assert list(table.index) == means["levels"]
    np.testing.assert_allclose([table.estimate, table.std_error], [means["estimate"], means["std_error"]], rtol=3e-4)
    pairs = marginal_means(fit, means["by"], scale="link", contrast="pairwise")
    assert list(pairs.index) == means["pairs"]
    np.testing.assert_allclose(
        [pairs.estimate, pairs.std_error], [means["pair_estimate"], means["pair_std_error"]], 3e-4
    )
    np.testing.assert_allclose(pairs.p_value, means["pair_p_value"], atol=0.003)
    pd.testing.assert_frame_equal(pairs, marginal_means(fit, means["by"], scale="link", contrast="pairwise"))


@pytest.mark.parametrize(("count", "df"), [(3, 5), (6, 20), (12, np.inf), (30, 60)])
def test_all_pairs_of_equal_groups_are_tukeys(count, df):
    earlier, later = np.triu_indices(count, 1)
    distribution = largest_statistic(np.eye(count)[later] - np.eye(count)[earlier])
    statistics = np.array([0.5, 2, 3, 4, 5])
    expected = stats.studentized_range.sf(statistics * np.sqrt(2), count, df)
    found = distribution.p_values(statistics, np.full(5, df))
    np.testing.assert_allclose(found, expected, atol=0.002)
    np.testing.assert_allclose(found, expected, rtol=0.05)
    [critical] = distribution.critical_values(0.05, np.array([df]))
    assert stats.studentized_range.sf(critical * np.sqrt(2), count, df) == pytest.approx(0.05, abs=0.001)


def test_contrasts_with_a_reference_are_dunnetts():
    table = marginal_means(fitted("positive ~ g", "normal", reml=True), "g", contrast="reference")
    control, *others = (part.to_numpy() for _, part in DATA.groupby("g").positive)
    peer = stats.dunnett(*others, control=control, rng=1)
    assert list(table.index) == ["b - a", "c - a"]
    np.testing.assert_allclose(table.p_value, peer.pvalue, atol=0.002)
    np.testing.assert_allclose([table.lower, table.upper], peer.confidence_interval(), atol=0.02)


def test_means_are_the_average_over_the_whole_grid():
    fit = fitted("y ~ g * C(h) + flag + treated:g + poly(x, 2) + offset(log(time))", cluster="site")
    columns = {"h": [10, 20, 30], "g": list("abc"), "flag": [False, True], "treated": [0, 1]}
    grid = pd.DataFrame(itertools.product(*columns.values()), columns=list(columns))
    grid = grid.assign(x=DATA.x.mean(), time=DATA.time.mean())
    eta = np.log(fit.predict(grid).estimate)
    for by in ("g", "flag", "treated", ["h", "g"]):
        expected = eta.groupby([grid[name] for name in np.atleast_1d(by)]).mean()
        link, response = marginal_means(fit, by, scale="link"), marginal_means(fit, by)
        assert list(link.index) == list(expected.index)
        np.testing.assert_allclose(link.estimate, expected)
        limits = ["estimate", "lower", "upper"]
        np.testing.assert_allclose(response[limits], np.exp(link[limits]))
    at = {"x": [1.5, 2.5], "g": "c", "h": 20, "flag": True, "treated": 0, "time": 1}
    np.testing.assert_allclose(marginal_means(fit, "x", at), fit.predict(pd.DataFrame(at)))


@pytest.mark.parametrize(
    ("response", "family"), [("level", "ordered"), ("level", "categorical"), ("flag", "bernoulli")]
)
def test_probabilities_are_predictions(response, family):
    fit = fitted(f"{response} ~ g + x", family)
    expected = fit.predict(pd.DataFrame({"g": list("abc"), "x": DATA.x.mean()}))
    np.testing.assert_allclose(marginal_means(fit, "g").iloc[:, :2], expected.iloc[:, :2], rtol=1e-7)
    by_group = expected.estimate.to_numpy().reshape(3, -1)
    differences = marginal_means(fit, "g", contrast="reference").estimate
    np.testing.assert_allclose(differences, (by_group[1:] - by_group[0]).ravel())
    smaller = fitted(f"{response} ~ x", family)
    np.testing.assert_allclose(fit.term_tests("lr").loc["g"], fit.lr_test(smaller), rtol=1e-6)


def test_a_log_normal_has_geometric_means():
    expected = np.exp(np.log(DATA.positive).groupby(DATA.g).mean())
    np.testing.assert_allclose(marginal_means(fitted("positive ~ g", "lognormal"), "g").estimate, expected)


def test_terms_do_not_depend_on_the_coding_and_follow_the_sandwich():
    one = fitted("y ~ g * x", cluster="site")
    other = fitted("y ~ C(g, contr.sum) * I(x - 7)", cluster="site")
    np.testing.assert_allclose(one.term_tests(), other.term_tests(), rtol=1e-6)
    interaction = dict.fromkeys(["beta[g[T.b]:x]", "beta[g[T.c]:x]"], 0)
    np.testing.assert_allclose(one.term_tests().loc["g:x"], one.wald_test(interaction))


def test_terms_of_a_mixed_model_and_of_another_parameter():
    data = DATA.assign(z=DATA.positive + 3 * np.random.default_rng(1).normal(size=25)[DATA.site])
    fit = mapfit.fit(regression("z ~ g + x + (1 | site)", data, sigma="~ x"))
    table = fit.term_tests("lr")
    assert list(table.index) == ["g", "x", "sigma ~ x"]
    smaller = mapfit.fit(regression("z ~ x + (1 | site)", data, sigma="~ x"))
    np.testing.assert_allclose(table.loc["g"], fit.lr_test(smaller), rtol=1e-4)


def test_an_empty_cell_loses_only_what_depends_on_it():
    data = DATA[(DATA.g != "c") | (DATA.h != 30)]
    with pytest.warns(FitWarning):
        fit = fitted("y ~ g * C(h) + x", data=data)
    assert list(fit.term_tests().df) == list(fit.term_tests("lr").df) == [2, 2, 1, 3]
    assert list(marginal_means(fit, "g").dropna(subset="estimate").index) == ["a", "b"]
    assert list(marginal_means(fit, "g", contrast="pairwise").dropna(subset="p_value").index) == ["b - a"]


@pytest.mark.parametrize("seed", range(6))
def test_wald_tests_with_empty_cells_are_type_two_sums_of_squares(seed):
    random = np.random.default_rng(seed)
    cells = DATA.g + DATA.h.astype(str)
    data = DATA[~cells.isin(random.choice(cells.unique(), 1 + seed % 2, replace=False))]
    data = data.assign(x=data.x * 10.0 ** random.integers(-4, 5))
    with pytest.warns(FitWarning, match="cannot determine"):
        fit = fitted("positive ~ g * C(h) * x", "normal", data)
    table = fit.term_tests()
    terms = {label: set(label.split(":")) for label in table.index}

    def least_squares(labels):
        matrix = np.asarray(formulaic.model_matrix(" + ".join(["1", *labels]), data.assign(x=data.x / data.x.std())))
        solution, _, rank, _ = np.linalg.lstsq(matrix, data.positive, rcond=1e-10)
        return np.array([((data.positive - matrix @ solution) ** 2).sum() / fit.params["sigma"] ** 2, -rank])

    for label, factors in terms.items():
        others = [other for other in terms if not factors <= terms[other]]
        expected = least_squares(others) - least_squares([*others, label])
        np.testing.assert_allclose(table.loc[label, ["statistic", "df"]], expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("family", ["ordered", "categorical"])
def test_wald_tests_of_levels_with_an_empty_cell_are_those_without_its_coefficient(family):
    data = DATA[(DATA.g != "a") | DATA.flag]
    with pytest.warns(FitWarning, match="cannot determine"):
        fit = fitted("level ~ g * flag", family, data)
    reduced = fitted("level ~ g + flag + extra", family, data.assign(extra=1.0 * (data.g == "b") * data.flag))
    np.testing.assert_allclose(fit.term_tests().loc["g:flag"], reduced.term_tests().loc["extra"], rtol=1e-5)


def test_a_rare_middle_level_has_the_limits_of_a_probability():
    counts = np.array([30, 1, 19])
    data = pd.DataFrame({"y": np.tile(np.repeat([0, 1, 2], counts), 2), "g": np.repeat(["a", "b"], 50)})
    table = marginal_means(fitted("y ~ g", "ordered", data), "g")
    # The middle level's share is all but free of the slope, so its error is the binomial's for 100 rows.
    margin = stats.norm.ppf(0.975) / np.sqrt(100 * 0.02 * 0.98)
    expected = special.expit(special.logit(0.02) + np.array([-margin, margin]))
    np.testing.assert_allclose(table.loc[("a", 1), ["lower", "upper"]], expected, rtol=0.01)
    assert table.p_value.isna().all()


def test_a_separated_term_has_no_wald_test():
    with pytest.warns(FitWarning):
        fit = fitted("y ~ g + x", data=DATA.assign(y=DATA.y * (DATA.g != "c")))
    with pytest.warns(FitWarning, match="method='lr'"):
        assert list(fit.term_tests().dropna().index) == ["x"]


def test_levels_may_be_intervals():
    data = DATA.assign(band=pd.cut(DATA.x, [1, 1.5, 2, 3]))
    fit, expected = fitted("y ~ band", data=data), data.groupby("band").y.mean()
    pd.testing.assert_series_equal(marginal_means(fit, "band").estimate, expected, check_names=False, check_index=False)
    table = marginal_means(fit, "band", at={"band": expected.index[1:]}, contrast="pairwise")
    assert table.estimate.to_dict() == pytest.approx({"(2.0, 3.0] - (1.5, 2.0]": expected.diff().iloc[-1]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": "x"}, "give the values"),
        ({"by": "G"}, "Unknown name"),
        ({"by": ["g", "g"]}, "different columns"),
        ({"by": "g", "at": {"g": "z"}}, "one of 'a'"),
        ({"by": "g", "at": {"x": np.nan}}, "finite"),
        ({"by": "g", "at": {"g": "a"}, "contrast": "pairwise"}, "two means"),
        ({"by": "x", "at": {"x": range(101)}, "contrast": "pairwise"}, "limit is 5,000"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ModelError, match=message):
        marginal_means(fitted("y ~ g + x"), **arguments)
