"""The error for bad input, the checks of common arguments, and the finding and warning for a doubtful fit."""

import os
import traceback
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import takewhile
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import numpy as np

type Kind = Literal[
    "not_converged",
    "no_finite_optimum",
    "boundary",
    "not_identified",
    "non_regular",
    "multimodal",
    "approximation",
    "improper_posterior",
]

# Frames in these folders are not the user's. `np.errstate`, as a decorator, puts one of NumPy's between ours.
_INTERNAL = tuple(f"{Path(file).parent}{os.sep}" for file in (__file__, np.__file__))


class ModelError(ValueError):
    """The model, its data or an argument cannot be used. The message says why and what to do."""

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows: the user's own lines and any cause, so that the message is not pages further down."""
        report = traceback.TracebackException.from_exception(self)
        _, *frames = report.stack  # the first is IPython's
        report.stack[:] = takewhile(lambda frame: not frame.filename.startswith(_INTERNAL), frames)
        return [part.rstrip("\n") for part in report.format()]


class FitWarning(UserWarning):
    """A result was returned but is doubtful. The message says why and what to do."""


@dataclass(frozen=True)
class Finding:
    """One reason to doubt a fit.

    Attributes
    ----------
    kind : str
        What is wrong, such as ``"boundary"`` or ``"not_identified"``.
    parameters : tuple of str
        The labels of the parameters concerned.
    message : str
        The cause and the remedy.
    """

    kind: Kind
    parameters: tuple[str, ...]
    message: str


_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Yields a list that receives this thread's warnings, which are then not raised."""
    messages: list[str] = []
    token = _collected.set(messages)
    try:
        yield messages
    finally:
        _collected.reset(token)


def warn(message: str) -> None:
    """Raise a FitWarning that points at the user's line, however deep the call."""
    messages = _collected.get()
    if messages is not None:
        messages.append(message)
    else:
        warnings.warn(message, FitWarning, skip_file_prefixes=_INTERNAL)


def warn_of(findings: Iterable[Finding]) -> None:
    """Raise a FitWarning for each finding."""
    for finding in findings:
        warn(finding.message)


def listing(names: Iterable[object], most: int = 8) -> str:
    """Join names as a sentence would, cutting a long list short."""
    words = [str(name) for name in names]
    if len(words) > most:
        words = [*words[: most - 1], f"{len(words) - most + 1} others"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def unknown_name(name: object, known: Iterable[str], where: str) -> ModelError:
    """The error for a name that does not exist, with the nearest one that does."""
    known = list(known)
    nearest = get_close_matches(str(name), known, n=1, cutoff=0.0)
    hint = f"Did you mean {nearest[0]!r}? The names are {listing(known)}." if nearest else "There are none."
    return ModelError(f"Unknown name {name!r} in {where}. {hint}")


def check_method(given: object, known: tuple[str, ...], keyword: str = "method") -> None:
    """Refuse a value of `keyword` that is not one of the `known` choices."""
    if not isinstance(given, str) or given not in known:
        raise ModelError(f"{keyword}= cannot be {given!r}. The choices are {listing(map(repr, known))}.")


def check_alpha(alpha: object) -> None:
    """Refuse a significance level that is not a number strictly between 0 and 1."""
    if not (isinstance(alpha, Real) and 0 < float(alpha) < 1):
        raise ModelError(f"alpha must be between 0 and 1, such as 0.05 for 95% limits, but it is {alpha!r}.")


def checked_count(n: object, name: str = "n", least: int = 1, most: int | None = None) -> int:
    """The argument `name` as an int, if it is a whole number from `least` to `most`."""
    if isinstance(n, bool) or not isinstance(n, int | np.integer) or n < least or (most is not None and n > most):
        end = "up" if most is None else f"to {most:,}"
        raise ModelError(f"{name} must be a whole number from {least} {end}, but it is {n!r}.")
    return int(n)


def name_of(x: Any) -> Any:
    """A variable's name. Anything else, such as a name, is left as it is."""
    return getattr(x, "name", x)


def names_of(given: object) -> list[str]:
    """The names in an argument that is one name or variable, or several. Anything else becomes an unknown name."""
    if isinstance(given, Collection | Iterator) and not isinstance(given, str):
        return [str(name_of(x)) for x in given]
    return [str(name_of(given))]


def generator(random_seed: Any) -> np.random.Generator:
    """NumPy's generator for the argument ``random_seed=``. A generator is returned as it is."""
    try:
        return np.random.default_rng(random_seed)
    except (TypeError, ValueError):
        raise ModelError(
            f"random_seed= must be a whole number from 0 up or a NumPy Generator, but it is {random_seed!r}."
        ) from None
