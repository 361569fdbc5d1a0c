"""How an error reaches a user in a notebook."""

import nbformat
import pytest
from nbclient import NotebookClient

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
