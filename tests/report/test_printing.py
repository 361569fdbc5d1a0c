"""Tables for a paper: their words, their options, and that users' text stays text."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import mapfit
from mapfit.formula.wording import TIMES, term_in_words
from mapfit.report.printing import fixed_point


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"Sex": rng.choice(["F", "M"], 200), "Age": rng.choice(["F0", "F1", "x<b>$1$_%"], 200)})
    return data.assign(y=rng.negative_binomial(3, 0.4, 200))


@pytest.fixture(scope="module")
def fit(data):
    return mapfit.fit(mapfit.regression("y ~ Sex * Age", data, "negativebinomial"))


@pytest.mark.parametrize(
    ("term", "words"),
    [
        ("Sex[T.M]:Age[T.F1]", f"Sex: M {TIMES} Age: F1"),
        ("C(rank, contr.treatment(2))[T.3]:x", f"rank: 3 {TIMES} x"),
        ("band[T.(0, 5]]:`a:b`", f"band: (0, 5] {TIMES} a:b"),
        ("time[10:30]", "time: 10:30"),
        ("np.log(x + (z > 0))", "np.log(x + (z > 0))"),
        ("odd(", "odd("),
    ],
)
def test_terms_in_words(term, words):
    assert term_in_words(term) == words


def test_printed_forms_have_words_and_the_frame_has_labels(fit, tmp_path):
    table = mapfit.table({"NB": fit}, stars=True)
    assert {"beta[Sex[T.M]:Age[T.F1]]", "llf"} <= set(table.index.get_level_values(0))
    assert "Log-likelihood" in table.to_latex()
    for source, options in ((table, {}), (fit.summary(), {"stars": True})):
        latex, html = source.to_latex(**options), source.to_html(**options)
        assert r"Sex: M $\times$ Age: F1" in latex
        assert r"Age: x\textless{}b\textgreater{}\$1\$\_\%" in latex
        assert r"*** p \textless{} 0.001" in latex
        assert f"Sex: M {TIMES} Age: x&lt;b&gt;$1$_%" in html
        assert "* p &lt; 0.05" in html
        source.to_latex(tmp_path / "table.tex", **options)
        assert (tmp_path / "table.tex").read_text() == latex
    fit.idata.to_netcdf(tmp_path / "fit.nc")
    assert mapfit.table({"NB": mapfit.load(tmp_path / "fit.nc")}, stars=True).to_latex() == table.to_latex()


def test_rate_ratios_with_limits(data, fit):
    peer = smf.poisson("y ~ Sex", data).fit(disp=False)
    poisson = mapfit.fit(mapfit.regression("y ~ Sex", data, "poisson"))
    table = mapfit.table({"P": poisson, "NB": fit}, limits=True, alpha=0.1, exponentiate=True)
    lower, upper = np.exp(peer.conf_int(0.1).loc["Sex[T.M]"])
    ratio = f"{np.exp(peer.params['Sex[T.M]']):.3f}"
    assert table.loc["beta[Sex[T.M]]", "P"].tolist() == [ratio, f"[{lower:.3f}, {upper:.3f}]"]
    assert table.loc[("alpha", "estimate"), "NB"] == f"{fit.params['alpha']:.3f}"
    assert "90% Wald limits in brackets. Estimates are exponentiated, except alpha." in table.to_html()
    assert f"Sex: M & {ratio} &" in poisson.summary().to_latex(exponentiate="beta")
    assert "Lower" not in poisson.summary().to_html(limits=False)
    with pytest.raises(mapfit.ModelError, match="exponentiate="):
        mapfit.table([fit], exponentiate="bta")


def test_odd_columns_signs_and_symbols_in_print(data):
    data = data.assign(**{"male:female": np.linspace(0, 1, 200), "TNF-β": data.Sex.map({"F": "<5", "M": "≥5"})})
    model = mapfit.regression("I(-y) ~ `male:female` + C(`TNF-β`)", data)
    fits = [mapfit.fit(model, lags=2), mapfit.fit(model, sampling_weights=np.ones(200))]
    table = mapfit.table(fits, limits=True)
    latex = table.to_latex()
    assert latex.isascii()
    assert "\nmale:female & " in latex
    assert r"TNF-$\beta$: $\geq$5 & " in latex
    assert f"Intercept & $-${-fits[0].params.iloc[0]:.3f} & " in latex
    assert "-" not in latex.split("Intercept")[1].split("male")[0].replace("$-$", "")
    assert "Standard errors & Newey-West & survey design" in latex
    assert "pseudo-likelihood" in latex
    assert table.loc[("cov_type", "")].tolist() == ["hac", "survey"]


@pytest.mark.parametrize(
    ("value", "decimals", "text"),
    [(-1e-5, 3, "0.000"), (1 + 2.5e-10, 11, "1.00000000025e+00"), (1.2e-10, 11, "1.200e-10"), (3e12, 3, "3.000e+12")],
)
def test_numbers_keep_the_places_of_their_errors(value, decimals, text):
    assert fixed_point(value, decimals) == text
