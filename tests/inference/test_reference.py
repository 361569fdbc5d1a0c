"""Every stored interval, error and test of the reference cases that have no random effects."""

from functools import cache

import numpy as np
import pytensor.tensor as pt
import pytest

import mapfit
from tests import reference_models


@cache
def fitted(name):
    case, data, model, keywords = reference_models.build(name)
    fit = mapfit.fit(model, **keywords)
    return case, data, model, fit, dict(zip(case["params"], fit.params.index, strict=True))


def assert_limits(found, expected, error, case):
    for got, wanted in zip(found, expected, strict=True):
        assert abs(got - wanted) <= case["rtol_profile"] * max(abs(wanted), error)


def expressions(case, model):
    elements = [x for rv in model.free_RVs for x in ([rv] if rv.ndim == 0 else list(rv))]
    scope = {"exp": pt.exp, "log": lambda x: pt.log(pt.as_tensor(x).astype(float))}
    scope |= {name.replace("lambda", "scale"): x for name, x in zip(case["params"], elements, strict=True)}
    return {name: eval(x["formula"].replace("lambda", "scale"), scope) for name, x in case.get("derived", {}).items()}


@pytest.mark.parametrize("solver", ["venzon_moolgavkar", "path"])
@pytest.mark.parametrize("name", reference_models.MODELS)
def test_profile_limits_and_derived_quantities(name, solver, monkeypatch):
    case, _, model, fit, labels = fitted(name)
    stored = case.get("profile_ci", {})
    if solver == "path":
        monkeypatch.setattr("mapfit.inference.profile.venzon_moolgavkar", lambda *_: None)
        stored = dict(list(stored.items())[-2:])
    limits = fit.conf_int(method="profile", params=[labels[key] for key in stored])
    for key, expected in stored.items():
        assert_limits(limits.loc[labels[key]], expected, case["se"][key], case)
    for key, expression in expressions(case, model).items():
        expected, row = case["derived"][key], fit.derived({key: expression}, method="profile").loc[key]
        np.testing.assert_allclose(row[["estimate", "std_error"]], [expected["estimate"], expected["se"]], case["rtol"])
        assert_limits(row[["lower", "upper"]], expected["profile_ci"], expected["se"], case)


@pytest.mark.parametrize("name", reference_models.MODELS)
def test_robust_errors_and_likelihood_ratio_tests(name):
    case, data, model, fit, labels = fitted(name)
    if "robust_se" in case:
        expected = [case["robust_se"][key] for key in labels]
        np.testing.assert_allclose(mapfit.fit(model, cov_type="robust").bse, expected, case["rtol"])
    if "cluster_se" in case:
        expected = [case["cluster_se"][key] for key in labels]
        np.testing.assert_allclose(mapfit.fit(model, cluster=data[case["cluster_by"]]).bse, expected, case["rtol"])
    if stored := case.get("lr_test"):
        result = fit.lr_test({labels[key]: value for key, value in stored["null"].items()})
        np.testing.assert_allclose(result, [stored[key] for key in ("statistic", "df", "p_value")], case["rtol"])
    assert len(fit.llf_obs) == case["nobs"]
    assert fit.llf_obs.sum() == pytest.approx(case["loglik"], rel=case["rtol"])
