"""Reference answers that were computed without mapfit or PyMC, and their data."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

FOLDER = Path(__file__).parent / "data"
# These are not distributed with mapfit, and are looked for beside the repository.
EXTERNAL_FILES = ("data/ucla_admissions.csv", "nist/")
EXTERNAL_FOLDER = Path(__file__).parents[2] / "shared" / "reference"


def path(name):
    """Where a file of answers or data is. Without an external one the test skips, or in CI fails."""
    if not name.startswith(EXTERNAL_FILES):
        return FOLDER / name
    if not (EXTERNAL_FOLDER / name).is_file():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"{name} is not distributed with mapfit, and is not in {EXTERNAL_FOLDER}: see tests/data/README.md")
    return EXTERNAL_FOLDER / name


def answers(name, index="cases.json"):
    """The stored answers of one case."""
    return next(case for case in json.loads(path(index).read_text(encoding="utf-8")) if case["name"] == name)


def has_data(name):
    """Whether a case's data are on this machine, for the benchmarks, which cannot skip."""
    file = answers(name)["data"]
    return not file.startswith(EXTERNAL_FILES) or (EXTERNAL_FOLDER / file).is_file()


def load(name, index="cases.json"):
    """The stored answers of one case, and its data frame."""
    case = answers(name, index)
    return case, pd.read_csv(path(case["data"]))


def assert_matches(case, estimates, errors, llf):
    """Compare estimates and errors, given in the order of the case's parameters."""
    expected = np.array(list(case["params"].values()))
    expected_errors = np.array([case["se"][name] for name in case["params"]])
    scale = np.maximum(np.abs(expected), expected_errors)
    np.testing.assert_allclose(np.asarray(estimates) / scale, expected / scale, rtol=0, atol=case["rtol"])
    np.testing.assert_allclose(errors, expected_errors, rtol=case["rtol"])
    np.testing.assert_allclose(llf, case["loglik"], rtol=case["rtol"])
