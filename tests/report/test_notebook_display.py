"""What a Jupyter kernel stores for a plot and for a progress bar."""

import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

SETUP = """
import pymc as pm, mapfit
from mapfit.report import progress
progress.SECONDS_BEFORE_SHOWING = 0
with pm.Model():
    pm.Poisson("y", pm.HalfFlat("rate"), observed=[0, 1, 2])
    fit = mapfit.fit(progressbar=False)
replicates = fit.bootstrap(20, progressbar=True)
"""


@pytest.mark.slow
def test_a_plot_appears_once_and_a_progress_bar_is_erased(monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    sources = [SETUP, "fit.plot_profile()", "figure = fit.plot_profile()", "figure"]
    notebook = new_notebook(cells=[new_code_cell(source) for source in sources])
    fitted, *plotted = NotebookClient(notebook).execute().cells
    assert [output.get("data") for output in fitted.outputs] == [{}]
    assert [sum("image/png" in output.data for output in cell.outputs) for cell in plotted] == [1, 1, 1]
