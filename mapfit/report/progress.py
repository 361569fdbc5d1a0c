"""A progress bar that appears only once a job has taken long enough to need one."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# A job that ends sooner than this has kept nobody waiting.
SECONDS_BEFORE_SHOWING = 1.0


class _NotebookLine:
    """A file for tqdm that redraws one output of a notebook. Printed bars would stay in the saved notebook."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self._handle: Any = None

    def write(self, text: str) -> None:
        from IPython.display import display

        content = {"text/plain": text.strip()} if text.strip() else {}
        if self._handle:
            self._handle.update(content, raw=True)
        elif content:
            self._handle = display(content, raw=True, display_id=True)


def _in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def _new_bar(title: str, total: int | None, done: int) -> Any:
    from tqdm import tqdm  # only now, so that a quick fit pays nothing for it

    class Bar(tqdm):
        monitor_interval = 0  # without the thread that would outlive the job

    file = _NotebookLine() if _in_notebook() else sys.stderr
    return Bar(desc=title, total=total, initial=done, leave=False, file=file, unit=" steps", miniters=1)


@contextmanager
def progress(title: str, show: bool, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Yields a function to call after some `steps`, with the objective's `value` if there is one.

    The bar is drawn in a notebook, or on standard error if that is a terminal. It never reaches a pipe or a file.
    """
    show = show and (_in_notebook() or (sys.stderr is not None and sys.stderr.isatty()))
    began = time.perf_counter()
    done = 0
    bar = None

    def advance(value: float | None = None, steps: int = 1) -> None:
        nonlocal done, bar
        done += steps
        if show and bar is None and time.perf_counter() - began >= SECONDS_BEFORE_SHOWING:
            bar = _new_bar(title, total, done)
        if bar is not None:
            if value is not None:
                bar.set_postfix_str(f"log density {value:.6g}", refresh=False)
            bar.update(done - bar.n)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.close()
