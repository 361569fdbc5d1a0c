"""Leaves out the rows that repeat in a stage that later ones add up.

A row under two change points has an entry for every pair of them, and only three different ones. A binary answer to an
item, at a node of a quadrature, has two however many people gave it. What reads the stage then picks or counts those.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from mapfit.graph.tracing.log_sum import LogSum
from mapfit.graph.tracing.program import Address, Linear, OpStage, Program, RowStage, in_rows, reads
from mapfit.numerics.sum_product import hashes_of_rows

# Fewer elements than this are evaluated sooner than their repeats are found.
MANY_ELEMENTS = 20_000
# Nor is anything gained unless the average one occurs this many times.
LEAST_REPEATS = 2
# So many times the root of their number, taken at random, then have 50 equal pairs on average, and never this few.
SAMPLED = 10
FEWEST_PAIRS = 8


def with_distinct_rows(program: Program) -> Program:
    """An equal program, in which a long stage that is only added up has no row twice, if it had many repeats."""
    # Units of a `LogSum` that are alike are summed once only if all their tables are shared, however short.
    fewest = 2 if any(map(_is_a_log_sum, program)) else MANY_ELEMENTS
    for source in range(1, len(program)):
        stage = program[source - 1]
        if not isinstance(stage, RowStage) or stage.size < fewest:
            continue
        readers = [(later, x) for later in program[source:] for x in reads(later) if x.source == source]
        kinds = kinds_of_row(stage) if all(_is_a_sum(*pair) for pair in readers) else None
        if kinds is not None:
            examples = np.empty(kinds.max() + 1, np.intp)
            examples[kinds] = np.arange(stage.size)
            later = (_reading_kinds(x, source, kinds) for x in program[source:])
            program = (*program[: source - 1], in_rows(stage, examples), *later)
    return program


def adds_up_rows(x: Linear) -> bool:
    """Whether an input is a sum of several elements of its source, which differ from row to row."""
    return isinstance(x.matrix, sparse.csr_array) and x.matrix.nnz > x.matrix.shape[0]


def _is_a_sum(reader: RowStage | OpStage, x: Linear | Address) -> bool:
    return adds_up_rows(x) if isinstance(x, Linear) else _is_a_log_sum(reader)


def _is_a_log_sum(stage: RowStage | OpStage) -> bool:
    return isinstance(stage, OpStage) and isinstance(stage.step.op, LogSum)


def _reading_kinds(stage: RowStage | OpStage, source: int, kinds: np.ndarray) -> RowStage | OpStage:
    """The stage, for a `source` whose element i has moved to ``kinds[i]``."""
    inputs = list(stage.inputs)
    for number, x in enumerate(inputs):
        if isinstance(x, Address) and x.source == source:
            inputs[number] = Address(source, kinds[x.columns])
        elif isinstance(x, Linear) and x.source == source:
            count = len(x.columns)
            picks = sparse.csr_array((np.ones(count), kinds[x.columns], np.arange(count + 1)))
            inputs[number] = Linear(source, np.arange(picks.shape[1]), x.matrix @ picks)
    return replace(stage, inputs=tuple(inputs)) if any(x.source == source for x in reads(stage)) else stage


def kinds_of_row(stage: RowStage) -> np.ndarray | None:
    """A number from 0 for each row, the same where the data and the designs are. None if few rows repeat."""
    count = SAMPLED * math.isqrt(stage.size)
    if count < stage.size:
        sample = np.random.default_rng(0).choice(stage.size, count, replace=False)
        if _kinds_within(in_rows(stage, sample), count - FEWEST_PAIRS) is None:
            return None
    return _kinds_within(stage, stage.size // LEAST_REPEATS)


def _kinds_within(stage: RowStage, most: int) -> np.ndarray | None:
    kinds = np.zeros(stage.size, np.intp)
    for column in _columns_of(stage):
        codes, values = pd.factorize(column, use_na_sentinel=False)
        kinds, distinct = pd.factorize(kinds * len(values) + codes)
        if len(distinct) > most:
            return None
    return kinds


def _columns_of(stage: RowStage) -> Iterator[np.ndarray]:
    yield from stage.data
    yield from (hashes_of_rows(x.matrix) for x in stage.inputs if not x.is_shared)
