"""A formula means in new rows what it meant in the fitted ones."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats  # noqa: F401 (a formula calls it)

import mapfit
from mapfit import ModelError, regression

RANDOM = np.random.default_rng(0)
DATA = pd.DataFrame(
    {"year": np.tile(np.arange(2001, 2006), 8), "x": RANDOM.uniform(1, 9, 40), "g": np.repeat(list("abcd"), 10)}
).assign(y=RANDOM.normal(size=40), flag=np.arange(40) % 3 == 0)
NEW = pd.DataFrame({"year": [2006, 2007], "x": [2.0, 12.0], "g": ["d", "b"]})
MEANS = DATA.groupby("g").x.mean()[NEW.g].to_numpy()


def since_first(values):
    return values - values.min()


def matrix(formula, new, data=DATA):
    return regression(formula, data).specification.encode(new, response=False).arrays["X"]


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(year - year.min())", [5, 6]),
        ("I(year - min(year))", [5, 6]),
        ("I(year - year.iloc[0])", [5, 6]),
        ("I(Q('year') - Q('year').min())", [5, 6]),
        ("I(x / np.max(x))", NEW.x / DATA.x.max()),
        ("I(x / len(x))", NEW.x / 40),
        ("I(x * np.ones(len(x)))", NEW.x),
        ("I(x > x.median())", [0, 1]),
        ("I(x - x[g == 'a'].mean())", NEW.x - DATA.x[:10].mean()),
        ("np.digitize(x, np.quantile(x, [0.3, 0.6]))", [0, 2]),
        ("center(x / x.std())", (NEW.x - DATA.x.mean()) / DATA.x.std()),
        ("I(center(x) / abs(center(x)).max())", (NEW.x - DATA.x.mean()) / (DATA.x - DATA.x.mean()).abs().max()),
        ("I(x - x.groupby(g).transform('mean'))", NEW.x - MEANS),
        ("I(g.map(x.groupby(g).mean()).astype(float))", MEANS),
        ("np.cumsum(x - x.mean())", np.cumsum(NEW.x - DATA.x.mean())),
        ("I(x.shift(1, fill_value=0))", [0, 2]),
    ],
)
def test_summaries_keep_their_fitted_values(term, expected):
    specification = pickle.loads(pickle.dumps(regression(f"y ~ 0 + {term}", DATA).specification))
    np.testing.assert_allclose(specification.encode(NEW, response=False).arrays["X"][:, 0], expected)


def test_predictions_effects_and_refits_keep_the_first_year():
    fit = mapfit.fit(regression("y ~ I(year - year.min()) + offset(x / x.max())", DATA))
    slope, intercept = np.polyfit(DATA.year - 2001, DATA.y - DATA.x / DATA.x.max(), 1)
    np.testing.assert_allclose(fit.predict(NEW).estimate, intercept + slope * (NEW.year - 2001) + NEW.x / DATA.x.max())
    np.testing.assert_allclose(mapfit.marginal_effects(fit).estimate, slope, rtol=1e-6)
    np.testing.assert_allclose(fit.refit(DATA.assign(year=DATA.year + 1)).params.iloc[:2], [intercept - slope, slope])


@pytest.mark.parametrize(
    "term", ["since_first(year)", "stats.zscore(x)", "I(g.cat.codes)", "I(x.groupby(g).transform(since_first))"]
)
def test_a_summary_that_cannot_be_seen_is_refused(term):
    with pytest.raises(ModelError, match="depends on the other rows"):
        matrix(f"y ~ {term}", NEW)


@pytest.mark.parametrize("old", [[False, True], [0, 1], [0.0, 1.0], ["0", "1"], pd.Categorical([False, True])])
@pytest.mark.parametrize("new", [[True, False], [1, 0], [1.0, 0.0], pd.Categorical([1, 0])])
def test_levels_are_matched_by_meaning(old, new):
    data = DATA.assign(b=pd.Series(old).iloc[np.arange(40) % 2].array)
    for term in ("C(b)", "C(b, levels=[0, 1])"):
        assert matrix(f"y ~ {term}", {"b": new}, data)[:, 1].tolist() == [1, 0]


def test_code_sees_a_flag_as_it_was_fitted():
    assert matrix("y ~ I(~flag)", {"flag": [0, 1]})[:, 1].tolist() == [1, 0]
    assert matrix("y ~ I(flag + flag)", {"flag": [True]}, DATA.astype({"flag": int}))[0, 1] == 2


def test_a_row_outside_every_bin_is_refused():
    with pytest.raises(ModelError, match="every row needs a category"):
        regression("y ~ pd.cut(x, [2, 5, 9])", DATA)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("`0` + `1`", {"0": "`0`", "1": "`1`"}),
        ("`1`:a", {"1:a": "`1` * a"}),
        ("I(`a b` * a_b)", {"I(`a b` * a_b)": "`a b` * a_b"}),
        ("I(`a b` - `a:b`)", {"I(`a b` - `a:b`)": "`a b` - `a:b`"}),
        ("`a:b` + a:b", {"`a:b`": "`a:b`", "a:b": "a * b"}),
        ("`exp(a)` + exp(a)", {"`exp(a)`": "`exp(a)`", "exp(a)": "exp(a)"}),
        ("Intercept", {"`Intercept`": "Intercept"}),
        ("np.abs(`a`) + I(`class` + 1)", {"np.abs(a)": "abs(a)", "I(`class` + 1)": "`class` + 1"}),
        ("I(`x²` - x2)", {"I(`x²` - x2)": "squared - x2"}),
    ],
)
def test_every_name_is_its_own_column(formula, expected):
    names = ["y", "0", "1", "a", "b", "a b", "a_b", "a:b", "exp(a)", "Intercept", "class", "x²", "x2"]
    data = pd.DataFrame(np.random.default_rng(1).normal(size=(9, len(names))), columns=names)
    model = regression(f"y ~ {formula}", data)
    assert model.coords["term"] == ("Intercept", *expected)
    plain = data.rename(columns={"x²": "squared"})
    np.testing.assert_allclose(model["X"].get_value()[:, 1:].T, [plain.eval(code) for code in expected.values()])


def test_a_dot_takes_numbered_columns():
    data = pd.DataFrame(np.random.default_rng(1).normal(size=(9, 3)))
    model = regression("`2` ~ .", data)
    assert model.coords["term"] == ("Intercept", "0", "1")
    np.testing.assert_array_equal(model["X"].get_value()[:, 1:], data[[0, 1]])


@pytest.mark.parametrize("stray", ["East", "EAST", "east.", "\uff45ast", "ea\u200bst"])
def test_a_level_that_is_typed_in_two_ways_is_named(stray):
    data = DATA.assign(site=[stray, *["east", "west", "north"] * 13])
    with pytest.warns(mapfit.FitWarning, match=r"has both.*C\(site\)"):
        regression("y ~ site", data)
    assert len(regression("y ~ C(site)", data).coords["term"]) == 4


def test_codes_that_differ_in_case_are_levels():
    assert len(regression("y ~ gene", DATA.assign(gene=["AA", "Aa", "aa", "AaBb", "AABB"] * 8)).coords["term"]) == 5


def test_one_new_row_does_not_read_all_the_fitted_ones_again():
    lengths = []

    def counted(values):
        lengths.append(len(values))
        return values

    specification = regression("y ~ counted(x)", pd.concat([DATA] * 100)).specification
    specification.encode(NEW, response=False)
    lengths.clear()
    specification.encode(NEW, response=False)
    assert sum(lengths) < 1100
