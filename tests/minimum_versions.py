"""Run by `make test-minimum` alone, in an environment that should hold the oldest declared releases."""

import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]


@pytest.mark.parametrize("requirement", map(Requirement, PROJECT["dependencies"]), ids=str)
def test_the_declared_minimum_is_what_was_installed(requirement):
    """uv passes over a release that conflicts with the rest, which would leave a bound that nothing has tested."""
    (minimum,) = [bound.version for bound in requirement.specifier if bound.operator == ">="]
    assert Version(version(requirement.name)) == Version(minimum)
