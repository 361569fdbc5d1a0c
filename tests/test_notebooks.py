"""The lessons run from top to bottom, and are stored with clean outputs."""

import json
import re
import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"
MACHINE_PATH = re.compile(
    r"(?<![\w.])/(tmp|home|Users|root|work|var|usr|opt)/|site-packages|ipykernel_\d|\b[A-Z]:\\\\\w+\\\\"
)
# Room for half a dozen figures at the default resolution.
MOST_BYTES = 600_000
# Only there to end a hang: a whole lesson takes under a minute on an idle machine.
SECONDS_A_CELL = 600

# One test for each lesson, with its own kernel and folder, so that xdist can share them out.
each_lesson = pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def outputs(notebook):
    return [output for cell in code_cells(notebook) for output in cell.outputs]


def assert_clean(notebook):
    assert any("image/png" in output.get("data", {}) for output in outputs(notebook))
    for output in outputs(notebook):
        assert output.output_type != "error"
        assert output.get("name") != "stderr", output.text
        assert "\r" not in output.get("text", ""), "a progress bar was left behind"
        texts = [text for kind, text in output.get("data", {}).items() if kind != "image/png"]
        assert not MACHINE_PATH.search(json.dumps([output.get("text"), texts]))


def test_every_data_set_is_credited_and_used():
    credits = (FOLDER / "data" / "CREDITS.md").read_text(encoding="utf-8")
    lessons = "".join(path.read_text(encoding="utf-8") for path in FOLDER.glob("*.ipynb"))
    shipped = {path.name for path in (FOLDER / "data").glob("*.csv")}
    assert shipped
    assert shipped == set(re.findall(r"`(\w+\.csv)`", credits)) == set(re.findall(r"data/(\w+\.csv)", lessons))


@each_lesson
def test_stored_outputs_come_from_one_clean_run(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert_clean(notebook)
    assert path.stat().st_size < MOST_BYTES


@pytest.mark.slow
@each_lesson
def test_lesson_runs(path, tmp_path, monkeypatch):
    # A backend chosen for the other tests would keep the figures out of the notebook.
    monkeypatch.delenv("MPLBACKEND", raising=False)
    shutil.copytree(FOLDER / "data", tmp_path / "data")
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=SECONDS_A_CELL, resources={"metadata": {"path": tmp_path}}).execute()
    assert_clean(notebook)
