"""A progress bar that appears only once a job has taken long enough to need one."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SECONDS_BEFORE_SHOWING = 1.0


@contextmanager
def progress(title: str, show: bool, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Yields a function to call after each step, with the objective's value if there is one."""
    from tqdm import tqdm

    # Standard output, because Jupyter paints standard error as a warning.
    settings = {"delay": SECONDS_BEFORE_SHOWING, "leave": False, "file": sys.stdout, "unit": " steps"}
    with tqdm(desc=title, total=total, disable=not show, **settings) as bar:

        def advance(value: float | None = None, steps: int = 1) -> None:
            if value is not None:
                bar.set_postfix_str(f"log density {value:.6g}", refresh=False)
            bar.update(steps)

        yield advance
