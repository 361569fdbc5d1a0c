"""The rows of a summary."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import mapfit


def test_a_deterministic_has_the_row_that_derived_gives_it():
    with pm.Model():
        logit = pm.Flat("logit")
        pm.Deterministic("odds", pm.math.exp(logit))
        pm.Deterministic("doubled", 2 * logit)
        pm.Binomial("y", n=20, logit_p=logit, observed=14)
        fit = mapfit.fit()
    table = fit.summary(["odds", "doubled"]).table
    pd.testing.assert_frame_equal(table, fit.derived(["odds", "doubled"]))
    error = np.sqrt(1 / 14 + 1 / 6)
    assert table.loc["odds", "std_error"] == pytest.approx(14 / 6 * error)
    assert table.loc["doubled", "z"] == pytest.approx(np.log(14 / 6) / error)
    # Odds cannot be zero, so there is no test of that.
    assert table.loc["odds", ["z", "p_value"]].isna().all()
