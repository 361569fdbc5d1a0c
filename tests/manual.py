"""Runs the examples in the README and the manual, each page from its top.

- A `text` block directly after an example is its output: what it prints, then the value of a last expression, as in a
  notebook. Spacing is free, `...` stands for any text, and a number may be off by one in its last digit.
- If the block has `title="Varies with the draws"`, a number may be off by a quarter of the largest in its line.
- An image directly after the example, or after its output, is the figure that it draws.
- An example that should warn has a comment `# FitWarning: <words of the message>` for each warning, in order. Any
  other warning fails.

`python -m tests.manual [PAGE ...]` draws the figures again, and rewrites each output that no longer holds.
"""

import ast
import contextlib
import io
import re
import sys
import tempfile
import textwrap
import warnings
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

import mapfit

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]
EXAMPLE = re.compile(
    r"^```python\n(?P<code>.*?)^```\n"
    r'(?:\s*^```text(?P<sampled> title="Varies with the draws")?\n(?P<shown>.*?)^```\n)?'
    r"(?:\s*^!\[[^\]]*\]\((?P<image>[^)]+)\))?",
    re.MULTILINE | re.DOTALL,
)
ANNOUNCED_WARNING = re.compile(r"# FitWarning: (.+)")
ERASED_PROGRESS_BAR = re.compile(r"\r.*\r")
DECIMAL = r"-?\d+\.\d+(?:e[+-]\d+)?"
# The limits of an interval from 4,000 draws of a skewed posterior differ by up to a tenth between runs.
SAMPLED_SHARE = 0.25


@dataclass(frozen=True)
class Run:
    """An example as the page has it, and what it gave."""

    example: re.Match
    output: str
    warnings: list[str]
    figure: Figure | None


def run_cell(code, names):
    """Execute `code` in the namespace `names`, and return the value of its last statement if that is an expression."""
    module = ast.parse(code)
    last = module.body.pop() if isinstance(module.body[-1], ast.Expr) else ast.parse("None").body[0]
    exec(compile(module, "<example>", "exec"), names)
    return eval(compile(ast.Expression(last.value), "<example>", "eval"), names)


def run_examples(markdown):
    matplotlib.use("agg")
    names = {"__name__": "__main__"}
    for example in EXAMPLE.finditer(markdown):
        with (
            contextlib.redirect_stdout(io.StringIO()) as printed,
            warnings.catch_warnings(record=True) as caught,
            pd.option_context("display.width", 120, "display.max_columns", 20),
        ):
            warnings.simplefilter("always", mapfit.FitWarning)
            value = run_cell(example["code"], names)
            if value is not None and not isinstance(value, Figure):
                print(repr(value))
        figure = plt.gcf() if plt.get_fignums() else None
        plt.close("all")
        output = ERASED_PROGRESS_BAR.sub("", printed.getvalue())
        yield Run(example, output, [str(warning.message) for warning in caught], figure)


def agrees(shown, output, is_sampled):
    """Whether the `output` of an example is what the page has `shown`."""
    pattern, expected = r"\s*", []
    for line in shown.splitlines():
        numbers = [Decimal(text) for text in re.findall(DECIMAL, line)]
        for number in numbers:
            last_digit = Decimal(1).scaleb(number.as_tuple().exponent)
            expected.append((number, Decimal(SAMPLED_SHARE) * max(map(abs, numbers)) if is_sampled else last_digit))
        for word in line.split():
            pieces = [re.escape(piece).replace(r"\.\.\.", ".*?") for piece in re.split(DECIMAL, word)]
            pattern += f"({DECIMAL})".join(pieces) + r"\s*"
    found = re.fullmatch(pattern, output, re.DOTALL)
    if found is None:
        return False
    return all(abs(Decimal(x) - number) <= room for x, (number, room) in zip(found.groups(), expected, strict=True))


def refresh(page):
    markdown = page.read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        runs = list(run_examples(markdown))
    for run in reversed(runs):
        example = run.example
        if example["image"]:
            run.figure.savefig(page.parent / example["image"], dpi=100, metadata={"Software": None})
        if example["shown"] is not None and not agrees(example["shown"], run.output, example["sampled"]):
            output = "".join(f"{textwrap.fill(line, 120)}\n" for line in run.output.splitlines())
            markdown = markdown[: example.start("shown")] + output + markdown[example.end("shown") :]
    page.write_text(markdown, "utf-8")


if __name__ == "__main__":
    for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        refresh(page)
