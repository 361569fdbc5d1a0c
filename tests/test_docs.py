"""The examples in the README and the manual run as written, each page from its top."""

import contextlib
import io
import re
import warnings
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest

import mapfit

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if EXAMPLE.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    """Where a block of text follows an example that prints, it is the output."""
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    names = {"__name__": "__main__"}
    for code, shown in EXAMPLE.findall(page.read_text()):
        with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("ignore" if "FitWarning" in page.read_text() else "error", mapfit.FitWarning)
            exec(compile(code, str(page), "exec"), names)
        if shown and "print(" in code:
            assert printed.getvalue().rpartition("\r")[2].split() == shown.split()
    plt.close("all")
