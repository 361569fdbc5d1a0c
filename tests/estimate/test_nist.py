"""NIST's nonlinear regressions, against the certified estimates and 50-digit observed-information errors."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from tests import reference
from tests.estimate.support import fitted

NAMES = """Bennett5 BoxBOD Chwirut1 Chwirut2 DanWood ENSO Eckerle4 Gauss1 Gauss2 Gauss3 Hahn1 Kirby2 Lanczos1 Lanczos2
Lanczos3 MGH09 MGH10 MGH17 Misra1a Misra1b Misra1c Misra1d Nelson Rat42 Rat43 Roszman1 Thurber""".split()  # noqa: SIM905
FUNCTIONS = {"exp": pt.exp, "log": pt.log, "sin": pt.sin, "cos": pt.cos, "arctan": pt.arctan, "pi": np.pi}


def check(name, start, *, sigma=pm.HalfFlat, vector=False, shift=0.0, decades=0, seed=0):
    """Fit from a start that is moved by up to `shift` of itself, in units of up to `decades` powers of ten."""
    case, data = reference.load(name, "nist/certified.json")
    random, labels = np.random.default_rng(seed), list(case["params"])
    units = 10.0 ** random.integers(-decades, decades + 1, len(labels))
    first = np.array(list(case[start].values())) * (1 + shift * random.uniform(-1, 1, len(labels))) / units
    with pm.Model():
        b = pm.Flat("b", shape=len(labels)) if vector else [pm.Flat(label) for label in labels]
        names = {label: b[j] * units[j] for j, label in enumerate(labels)} | {c: data[c].to_numpy() for c in data}
        y = eval(case["response"], {"log": np.log}, names)
        pm.Normal("y", eval(case["formula"], FUNCTIONS | names), sigma("sigma"), observed=y)
        # MGH09 has another local minimum, with a sum of squares of 4.24e-4 and a log-likelihood only 1.76 lower.
        allow = ["multimodal"] if name == "MGH09" else []
        fit = fitted(allow=allow, initvals={"b": first} if vector else dict(zip(labels, first, strict=True)))
    assert_allclose(fit.params.iloc[:-1] * units, list(case["params"].values()), rtol=1e-6)
    if name != "Lanczos1":  # its residuals are rounding errors
        assert_allclose(fit.bse * np.append(units, 1), list(case["ml"]["se"].values()), rtol=1e-6)
    return fit


@pytest.mark.parametrize("start", ["start1", "start2"])
@pytest.mark.parametrize("name", NAMES)
class TestNist:
    def test_from_the_published_start(self, name, start):
        check(name, start)

    @pytest.mark.slow
    def test_from_nearby_as_a_vector_in_other_units_with_a_flat_sigma(self, name, start):
        check(name, start, sigma=pm.Flat, vector=True, decades=6, shift=0.1)
