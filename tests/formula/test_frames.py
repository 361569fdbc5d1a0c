"""Data frames as people have them give the clean arrays, or a message that names the cause."""

import io
import pickle
import unicodedata
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pymc as pm
import pytest
from formulaic import model_matrix

from mapfit import regression
from mapfit.errors import ModelError
from tests.formula.support import simulated

DATA = simulated(60)[["binary", "x", "n", "group", "count"]].round(3)
FORMULA = "binary ~ x + C(n) + group"


def read(data, formula=FORMULA, family="bernoulli", **arguments):
    return regression(formula, data, family, **arguments).specification


def csv(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


def with_empty_rows(data):
    return data.set_axis(np.arange(len(data)) * 2).reindex(range(2 * len(data)))


VARIANTS = {
    "nullable": lambda d: d.convert_dtypes(),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "arrow table": pa.Table.from_pandas,
    "arrow dictionary": lambda d: d.astype({"group": pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string()))}),
    "dict": lambda d: d.to_dict("list"),
    "objects": lambda d: d.astype(object),
    "decimals": lambda d: d.assign(x=[Decimal(str(x)) for x in d.x]),
    "small integers": lambda d: d.astype({"n": "uint8", "binary": "int8"}),
    "sparse": lambda d: d.astype({"binary": pd.SparseDtype(int, 0), "x": pd.SparseDtype(float)}),
    "boolean": lambda d: d.astype({"binary": bool}),
    "yes and no": lambda d: d.assign(binary=np.where(d.binary, np.where(d.x > 0, "Yes", "yes "), "NO")),
    "categorical response": lambda d: d.astype({"binary": "category"}),
    "unused categories": lambda d: d.assign(group=pd.Categorical(d.group, ["_", "a", "b", "c", "d"])),
    "padded text": lambda d: d.assign(group=np.where(d.x > 0, d.group + " ", d.group)),
    "padded names": lambda d: d.rename(columns=lambda name: f" {name} "),
    "repeated index": lambda d: d.set_axis([7] * len(d)),
    "columns in the index": lambda d: d.set_index(["group", "n"]),
    "empty rows": with_empty_rows,
    "empty nullable rows": lambda d: with_empty_rows(d.astype({"binary": bool}).convert_dtypes()),
    "empty arrow rows": lambda d: with_empty_rows(d).convert_dtypes(dtype_backend="pyarrow"),
    "blank text": lambda d: pd.concat([d, d.head(1).assign(group=" ", n=99)]),
    "gaps in other columns": lambda d: d.assign(count=np.nan),
    "semicolons": lambda d: csv(d.to_csv(sep=";", decimal=","), sep=";", decimal=","),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_same_as_clean(variant):
    expected = model_matrix(FORMULA, DATA)
    specification = read(VARIANTS[variant](DATA))
    assert specification.labels("") == tuple(expected.rhs.columns)
    np.testing.assert_allclose(specification.data.arrays["X"], expected.rhs.to_numpy(float), rtol=1e-15)
    np.testing.assert_array_equal(specification.data.arrays["response"], DATA.binary)
    np.testing.assert_allclose(read(DATA).encode(VARIANTS[variant](DATA), False).arrays["X"], expected.rhs)


@pytest.mark.parametrize("name", ["body mass", "âge", "µg/l", "Sepal.Length", "class", "scale", "beta", "row"])
def test_odd_names(name):
    data = DATA.rename(columns={"x": unicodedata.normalize("NFD", name)})
    np.testing.assert_array_equal(read(data, f"binary ~ `{name}`").data.arrays["X"][:, 1], DATA.x)
    np.testing.assert_array_equal(read(data, f"`{name}` ~ n", "normal").data.arrays["response"], DATA.x)
    squares = read(data, f"binary ~ I(Q('{name}') ** 2)" if name == "class" else f"binary ~ I(`{name}` ** 2)")
    np.testing.assert_array_equal(squares.data.arrays["X"][:, 1], DATA.x**2)


def test_integers_do_not_overflow():
    data = pd.DataFrame({"y": [3_000_000_000, 1], "x": np.array([100_000, 2], "int32")})
    arrays = read(data, "y ~ I(x ** 4)", "poisson").data.arrays
    assert (arrays["response"][0], arrays["X"][0, 1]) == (3e9, 1e20)


def test_the_event_is_named():
    assert read(DATA.assign(binary=np.where(DATA.binary, "died", "alive"))).event_level == "died"
    reversed_levels = pd.Categorical(np.where(DATA.binary, "yes", "no"), ["yes", "no"])
    assert "The event is binary = 'yes'." in read(DATA.assign(binary=reversed_levels)).notes()


def test_an_ordered_response_keeps_its_order():
    grades = pd.Categorical(DATA.group, ["c", "a", "b"], ordered=True)
    model = regression("group ~ 0 + C(binary)", DATA.assign(group=grades), "ordered")
    assert (model.coords["cutpoint"], model.coords["term"]) == (("c|a", "a|b"), ("C(binary)[T.1]",))


def test_transforms_learn_from_the_complete_rows_and_are_kept_for_new_data():
    formula, data = "binary ~ center(x) + bs(n, df=4) + poly(count, 2) + group", DATA.copy()
    data.loc[[0, 5], "binary"] = np.nan
    specification = pickle.loads(pickle.dumps(read(data, formula)))
    expected = model_matrix(formula, data.dropna()).rhs
    np.testing.assert_allclose(specification.data.arrays["X"], expected)
    new = specification.encode(data.loc[[7]].drop(columns="binary"), response=False)
    np.testing.assert_allclose(new.arrays["X"], expected.loc[[7]])


def test_weights_and_clusters_follow_the_rows():
    data = with_empty_rows(DATA)
    encoded = read(data).data
    assert encoded.left_out == len(DATA)
    np.testing.assert_array_equal(encoded.weights("weights", "count"), DATA["count"])
    np.testing.assert_array_equal(encoded.labels("cluster", data.group.to_numpy())[encoded.rows], DATA.group)
    with pytest.raises(ModelError, match="120 rows"):
        encoded.weights("weights", np.ones(60))


def test_functions_and_constants_come_from_the_caller_but_columns_do_not():
    power, double, w = 3, lambda v: 2 * v, np.ones(len(DATA))
    matrix = regression("binary ~ double(x ** power)", DATA, "bernoulli").specification.data.arrays["X"]
    np.testing.assert_allclose(matrix[:, 1], double(DATA.x**power) * w)
    with pytest.raises(ModelError, match="'w'"):
        regression("binary ~ log(w)", DATA, "bernoulli")


def test_a_dot_leaves_out_columns_with_another_role():
    assert read(DATA, "count ~ . - group", "poisson", exposure="n").labels("") == ("Intercept", "binary", "x")


def test_the_model_stands_apart_from_the_callers_model_and_data():
    data = DATA.copy()
    with pm.Model() as outer:
        model = regression("x ~ n", data)
    data.loc[:, "x"] = 0.0
    assert not outer.named_vars
    np.testing.assert_array_equal(model["response"].get_value(), DATA.x)


def stray(name, value):
    return DATA.assign(**{name: DATA[name].astype(object).mask(DATA.index == 4, value)})


@pytest.mark.parametrize(
    ("data", "formula", "family", "message"),
    [
        (DATA.astype({"x": str}), FORMULA, "bernoulli", "'x' holds text.*pd.to_numeric"),
        (DATA.astype({"n": str}), "x ~ n", "normal", r"'n' holds text.*C\(n\)"),
        (DATA.astype({"x": str}), "x ~ n", "normal", "'x' holds text"),
        (stray("x", "n.a."), FORMULA, "bernoulli", "'x' holds text.*'n.a.' in row 4.*na_values"),
        (stray("binary", "?"), "x ~ binary", "normal", r"'binary' holds text.*'\?' in row 4"),
        (DATA.assign(x=DATA.x.map("{} kg".format)), FORMULA, "bernoulli", "'x' holds text"),
        (DATA.assign(x=DATA.n.map("2020-01-{:02}".format)), FORMULA, "bernoulli", "'x' holds dates"),
        (DATA.assign(x=pd.date_range("2020", periods=60)), FORMULA, "bernoulli", "'x' holds datetime"),
        (DATA.assign(x=DATA.index.map("id{}".format)), FORMULA, "bernoulli", "60 different values"),
        (csv(DATA.to_csv(sep=";", index=False)), FORMULA, "bernoulli", "sep=';'"),
        (csv(DATA.to_csv(sep=";", decimal=",", index=False)), FORMULA, "bernoulli", "sep=';'"),
        (csv(DATA.to_csv(sep=";", decimal=","), sep=";"), FORMULA, "bernoulli", "'x' holds text.*decimal="),
        (csv("Trial,,,,\n" + DATA.to_csv(index=False)), FORMULA, "bernoulli", "title.*header=1"),
        (csv("Trial\n" + DATA.to_csv(index=False)), FORMULA, "bernoulli", "title.*header=1"),
        (stray("count", 2.7), "count ~ x", "poisson", "'count' is 2.7 in row 4"),
        (stray("binary", 2), FORMULA, "bernoulli", "'binary' is 2 in row 4"),
        (stray("x", np.inf), FORMULA, "bernoulli", "'x' is inf in row 4"),
        (DATA, "x ~ log(count)", "normal", r"'log\(count\)' is -inf in row"),
        (DATA, "log(count) ~ x", "normal", r"'log\(count\)' is -inf in row"),
        (DATA, "count ~ x", "binomial", "trials="),
        (DATA, "count ~ x", "gamma", "above 0"),
        (DATA, "group ~ x", "bernoulli", "exactly two levels"),
        (DATA, "group ~ x", "ordered", "order is unknown"),
        (DATA, "x ~ grop", "normal", "'grop'.*Did you mean 'group'"),
        (DATA, "x ~ log(cuont)", "normal", "Did you mean 'count'"),
        (DATA, "x ~ nothing(n)", "normal", "nothing"),
        (DATA, "x ~ n * (1|group)", "normal", "can only be added"),
        (DATA, "x ~ (0 | group)", "normal", "before the bar"),
        (DATA, "x ~ body mass", "normal", "backticks"),
        (DATA, "~ x", "normal", "no response"),
        (DATA, "x + n ~ 1", "normal", "one response"),
        (DATA, "x ~ C(group, levels=['a', 'b'])", "normal", "'c'"),
        (DATA, "x ~ n", "poison", "Did you mean 'poisson'"),
        (DATA.assign(group="a"), FORMULA, "bernoulli", "'group' is 'a' in every row"),
        (DATA.assign(x=np.nan), FORMULA, "bernoulli", "'x' is missing in 60"),
        (DATA.head(0), FORMULA, "bernoulli", "no rows"),
        (pd.concat([DATA, DATA.x], axis=1), FORMULA, "bernoulli", "2 columns named 'x'"),
        (DATA.to_numpy(), FORMULA, "bernoulli", "DataFrame"),
    ],
)
def test_refusals(data, formula, family, message):
    with pytest.raises(ModelError, match=message):
        regression(formula, data, family)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group": "d"}, "'group' is 'd' in row 0"),
        ({"n": 99}, r"'C\(n\)' is 99 in row 0"),
        ({"x": "1,5"}, "'x' holds text"),
    ],
)
def test_new_data_must_be_like_the_old(change, message):
    with pytest.raises(ModelError, match=message):
        read(DATA).encode(DATA.assign(**change), response=False)


@pytest.mark.parametrize("term", ["I(x.rank())", "pd.qcut(x, 3)", "np.arange(len(x))", "offset(x.rank())"])
def test_a_term_that_depends_on_the_other_rows_is_not_recomputed_for_prediction(term):
    specification = regression(f"binary ~ {term}", DATA, "bernoulli").specification
    with pytest.raises(ModelError, match="depends on the other rows"):
        specification.encode(DATA.head(), response=False)


@pytest.mark.parametrize("family", ["ordered", "categorical"])
def test_two_numeric_levels(family):
    np.testing.assert_array_equal(read(DATA, family=family).data.arrays["response"], DATA.binary)


@pytest.mark.parametrize("terms", ["g * h", "0 + g + C(k)", "g:h + x:C(k)", "0 + x:g:h", "C(x > 0) + C(k):g"])
def test_default_dummies_are_formulaics_own(terms):
    random = np.random.default_rng(0)
    data = pd.DataFrame({"y": random.normal(size=80), "x": random.normal(size=80), "k": random.integers(3, size=80)})
    data["g"] = pd.Categorical.from_codes(random.integers(3, size=80), list("cab"), ordered=True)
    data["h"] = random.choice(["v", "u"], 80)
    specification = read(data, f"y ~ {terms}", "normal")
    expected = model_matrix(terms, data)
    assert specification.labels("") == tuple(expected.columns)
    np.testing.assert_array_equal(specification.data.arrays["X"], expected)
    rows = np.flatnonzero((data.g != "c") & (data.k > 0))
    np.testing.assert_array_equal(specification.encode(data.iloc[rows]).arrays["X"], expected.iloc[rows])
