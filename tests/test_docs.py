"""The examples in the README and the manual give what they show. `tests/manual.py` has the conventions."""

import pytest

from tests.manual import ANNOUNCED_WARNING, PAGES, agrees, run_examples


def check_examples(markdown):
    for run in run_examples(markdown):
        code, shown = run.example["code"], run.example["shown"]
        announced = ANNOUNCED_WARNING.findall(code)
        assert len(run.warnings) == len(announced), f"{code}\nwarned: {run.warnings}"
        for words, message in zip(announced, run.warnings, strict=True):
            assert words in message, f"{code}\nwarned: {run.warnings}"
        if shown is not None:
            assert agrees(shown, run.output, run.example["sampled"]), f"{code}\ngave:\n{run.output}"
        if run.example["image"]:
            assert run.figure is not None, f"{code}\ndrew nothing"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check_examples(page.read_text(encoding="utf-8"))


WARN = "import warnings, mapfit; warnings.warn('on the edge', mapfit.FitWarning)"


@pytest.mark.parametrize(
    ("code", "below", "complaint"),
    [
        ("print(1.5)", "```text\n1.7\n```", "gave:"),
        ("1.5", "```text\n1.52\n```", "gave:"),
        ("1.5", "```text\n-1.5\n```", "gave:"),
        ("15", "```text\n16\n```", "gave:"),
        ("x = 1.5", "```text\n1.5\n```", "gave:"),
        ("1.5", '```text title="Varies with the draws"\n1.1\n```', "gave:"),
        ("1.5", "![a curve](curve.png)", "drew nothing"),
        (WARN, "", "warned:"),
        (f"{WARN}  # FitWarning: keeps rising", "", "warned:"),
        ("pass  # FitWarning: on the edge", "", "warned:"),
    ],
)
def test_a_wrong_example_fails(code, below, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_examples(f"```python\n{code}\n```\n\n{below}\n")
