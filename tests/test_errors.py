"""The checks of common arguments, and how an error reaches a user in a notebook."""

import nbformat
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from nbclient import NotebookClient

import mapfit

CELL = """
import mapfit

def analyse():
    return mapfit.fit(mapfit.regression("y ~ 1", {"y": [1.0, 2.0, 4.0]})).derived("exp(sigme)")

analyse()
"""


@pytest.mark.slow
def test_a_notebook_shows_the_users_lines_and_the_message_alone():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    NotebookClient(notebook, allow_errors=True).execute()
    (error,) = notebook.cells[0].outputs
    shown = "\n".join(error.traceback)
    assert shown.count("File ") == 2
    assert "in analyse" in shown
    assert "Did you mean 'sigma'?" in error.traceback[-1]


@pytest.fixture(scope="module")
def fitted():
    with pm.Model() as model:
        x = pm.Data("x", np.arange(6.0))
        pm.Gumbel("y", pm.Flat("a") + pm.Flat("b") * x, 1, observed=[0.3, 1.9, 1.4, 3.8, 3.1, 5.5])
    return model, mapfit.fit(model)


TAKING_NAMES = {
    "conf_int": lambda fit, names: fit.conf_int(params=names).index,
    "stored": lambda fit, names: mapfit.load(fit.idata).conf_int(params=names).index,
    "summary": lambda fit, names: fit.summary(names).table.index,
    "table": lambda fit, names: mapfit.table([fit], names).index[0][:1],
}


@pytest.mark.parametrize("chosen", TAKING_NAMES.values(), ids=TAKING_NAMES)
def test_names_may_be_one_or_several_and_text_or_variables(fitted, chosen):
    model, fit = fitted
    for names in ("b", ["b"], np.array(["b"]), pd.Index(["b"], name="a"), iter("b"), model["b"], [model["b"]]):
        assert list(chosen(fit, names)) == ["b"]
    for names in (3, [["b"]]):
        with pytest.raises(mapfit.ModelError, match="Unknown name"):
            chosen(fit, names)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, fit: mapfit.fit(model, penalties=3),
        lambda model, fit: mapfit.marginal_effects(fit, 3),
        lambda model, fit: mapfit.coverage(model, {"a": 0, "b": 1}, 5, methods=None),
        lambda model, fit: fit.sample(draws=True),
        lambda model, fit: fit.summary().to_html(digits=2.5),
        lambda model, fit: mapfit.return_level(fit, 100, rate=[1, 12], rows=0),
    ],
)
def test_an_argument_of_the_wrong_type_is_refused(fitted, call):
    with pytest.raises(mapfit.ModelError):
        call(*fitted)


def test_a_numpy_integer_is_a_whole_number(fitted):
    assert mapfit.table([fitted[1]], digits=np.int64(2)).equals(mapfit.table([fitted[1]], digits=2))
