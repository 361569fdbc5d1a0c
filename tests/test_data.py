"""The files in tests/data: each is credited and used, and the results that releases stored open whole."""

import json
import re

import arviz as az
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

from tests import reference

RELEASES = ["0.1.0", "0.2.0"]
LABELS = ["beta[one]", "beta[x]", "mu", "sigma", "p"]
GROUPS = {"fit", "point", "observed_data", "constant_data", "posterior", "sample_stats", "log_likelihood"}


def test_every_data_set_is_credited_and_has_an_answer():
    shipped = {path.relative_to(reference.FOLDER).as_posix() for path in reference.FOLDER.rglob("*.csv")}
    credits = reference.path("README.md").read_text(encoding="utf-8").partition("## Credits")[2]
    assert shipped == set(re.findall(r"`([\w/]+\.csv)`", credits))
    used = set()
    for index in ("cases.json", "analyses.json"):
        used |= {case["data"] for case in json.loads(reference.path(index).read_text(encoding="utf-8"))}
    assert shipped <= used
    assert {name for name in used if not (reference.FOLDER / name).is_file()} == {"data/ucla_admissions.csv"}


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
@pytest.mark.parametrize("case", [("ucla_logit", "cases.json"), ("Rat42", "nist/certified.json")])
def test_absent_external_data_skip_except_in_ci(case, ci, outcome, monkeypatch, tmp_path):
    monkeypatch.setattr(reference, "EXTERNAL_FOLDER", tmp_path)
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="not distributed") as stopped:
        reference.load(*case)
    assert stopped.type is outcome


@pytest.fixture(params=RELEASES)
def stored(request):
    return xr.load_datatree(reference.path(f"stored/{request.param}.nc"))


def test_a_stored_fit_has_its_estimates_and_findings(stored):
    assert set(stored.children) == GROUPS
    fit, sample = stored["fit"], stored["observed_data"]["z_observed"].to_numpy()
    assert fit.attrs["format_version"] == 1
    assert list(fit["label"].to_numpy()) == LABELS
    assert_allclose(fit["estimate"].sel(label=["mu", "sigma", "p"]), [2.7 / 7, sample.std(), 1])
    assert_allclose(fit["std_error"].sel(label=["mu", "p"]), [sample.std() / np.sqrt(7), np.nan])
    assert_allclose(np.diag(fit["covariance"]), fit["std_error"] ** 2)
    assert fit["finding_kind"].item() == "boundary"
    assert fit["finding_names"].to_numpy().tolist() == [[label == "p" for label in LABELS]]

    point = stored["point"]
    intercept, slope = point["beta"].to_numpy()
    means = np.exp(intercept + slope * stored["constant_data"]["x"].to_numpy())
    counts = stats.poisson.logpmf(stored["observed_data"]["y"], means).sum()
    measurements = stats.norm.logpdf(sample, point["mu"], point["sigma"]).sum()
    assert fit.attrs["llf"] == pytest.approx(counts + measurements)  # the Binomial's rows have probability 1


def test_arviz_reads_a_stored_posterior(stored):
    posterior = stored["posterior"]
    assert dict(posterior.sizes) == {"chain": 2, "draw": 100, "term": 2}
    summary = az.summary(stored, round_to="none")
    assert list(summary.index) == [*LABELS, "ratio"]
    assert np.isfinite(summary.to_numpy(dtype=float)).all()
    assert (az.bfmi(stored)["energy"] > 0).all()
    mu, sigma = (posterior[name].to_numpy()[..., None] for name in ("mu", "sigma"))
    expected = stats.norm.logpdf(stored["observed_data"]["z_observed"], mu, sigma)
    # 0.1.0 stored one variable for all 21 rows, and 0.2.0 one for each response. The Normal's follow 12 counts.
    rows = np.concatenate([part.to_numpy() for part in stored["log_likelihood"].data_vars.values()], axis=-1)
    assert rows.shape == (2, 100, 21)
    assert_allclose(rows[..., 12:19], expected)
