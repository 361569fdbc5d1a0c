"""Reference answers that were computed without mapfit or PyMC, and their data."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

FOLDER = Path(__file__).parents[2] / "shared" / "reference"


def path(name):
    if not FOLDER.is_dir():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"the reference answers are not in {FOLDER}")
    return FOLDER / name


def load(name, index="cases.json"):
    """The stored answers of one case, and its data frame."""
    case = next(case for case in json.loads(path(index).read_text()) if case["name"] == name)
    return case, pd.read_csv(path(case["data"]))


def assert_matches(case, estimates, errors, llf):
    """Compare estimates and errors, given in the order of the case's parameters."""
    expected = np.array(list(case["params"].values()))
    expected_errors = np.array([case["se"][name] for name in case["params"]])
    scale = np.maximum(np.abs(expected), expected_errors)
    np.testing.assert_allclose(np.asarray(estimates) / scale, expected / scale, rtol=0, atol=case["rtol"])
    np.testing.assert_allclose(errors, expected_errors, rtol=case["rtol"])
    np.testing.assert_allclose(llf, case["loglik"], rtol=case["rtol"])
