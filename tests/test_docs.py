"""The examples in the README and the manual run as written, each page from its top.

- A `text` block directly after an example is its output: what it prints, then the value of a last expression, as in a
  notebook. Spacing is free, and `...` stands for any text, such as a number that was sampled.
- An example that should warn has a comment `# FitWarning: <words of the message>` for each warning, in order. Any
  other warning fails.
"""

import ast
import contextlib
import doctest
import io
import re
import warnings
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest

import mapfit

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\s*^```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
ANNOUNCED_WARNING = re.compile(r"# FitWarning: (.+)")
ERASED_PROGRESS_BAR = re.compile(r"\r.*\r")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_cell(code, names):
    """Execute `code` in the namespace `names`, and return the value of its last statement if that is an expression."""
    module = ast.parse(code)
    last = module.body.pop() if isinstance(module.body[-1], ast.Expr) else ast.parse("None").body[0]
    exec(compile(module, "<example>", "exec"), names)
    return eval(compile(ast.Expression(last.value), "<example>", "eval"), names)


def check_examples(markdown):
    names = {"__name__": "__main__"}
    for code, shown in EXAMPLE.findall(markdown):
        with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", mapfit.FitWarning)
            value = run_cell(code, names)
            if value is not None:
                print(repr(value))

        messages = [str(warning.message) for warning in caught]
        announced = ANNOUNCED_WARNING.findall(code)
        assert len(messages) == len(announced), f"{code}\nwarned: {messages}"
        for words, message in zip(announced, messages, strict=True):
            assert words in message, f"{code}\nwarned: {messages}"

        if shown:
            output = ERASED_PROGRESS_BAR.sub("", printed.getvalue())
            flags = doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS
            assert doctest.OutputChecker().check_output(shown, output, flags), f"{code}\ngave:\n{output}"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text(encoding="utf-8")], ids=lambda page: page.name
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    try:
        check_examples(page.read_text(encoding="utf-8"))
    finally:
        plt.close("all")


WARN = "import warnings, mapfit; warnings.warn('on the edge', mapfit.FitWarning)"


@pytest.mark.parametrize(
    ("code", "shown", "complaint"),
    [
        ("print(1.5)", "1.6", "gave:"),
        ("1.5", "1.6", "gave:"),
        ("x = 1.5", "1.5", "gave:"),
        (WARN, "...", "warned:"),
        (f"{WARN}  # FitWarning: keeps rising", "...", "warned:"),
        ("pass  # FitWarning: on the edge", "...", "warned:"),
    ],
)
def test_a_wrong_example_fails(code, shown, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_examples(f"```python\n{code}\n```\n\n```text\n{shown}\n```\n")
