"""How often the search misses the highest maximum.

    python -m tests.benchmarks.maxima [seeds [first seed [kind or group...]]]

Each kind of likelihood has many maxima, and draws its truth at random. It is declared with each support in turn and
fitted with no start. A miss is a fit that ends below the maximum that Newton's method reaches from the truth.
"""

import importlib
import sys
import time
import warnings

import numpy as np
import pymc as pm

import mapfit
from mapfit.estimate.estimate import estimate
from mapfit.estimate.solve import SearchSettings
from tests.benchmarks.likelihoods.declare import KINDS, Declare

SUPPORTS = ("Flat", "HalfFlat", "Uniform")
# A fit this far below the oracle is at another maximum, and not merely short of the same one.
MISS = 0.01
GROUPS = (
    "peaks",
    "curves",
    "waves",
    "breaks",
    "mixtures",
    "stages",
    "assorted",
    "fields",
    "trades",
    "laboratories",
    "industries",
    "studies",
    "practices",
    "seminars",
    "theses",
)

for _group in GROUPS:
    importlib.import_module(f"tests.benchmarks.likelihoods.{_group}")


def shortfall(name, support, seed):
    """How far a fit with no start ends below the maximum nearest the truth, its seconds, and if it has a finding."""
    declare = Declare(support)
    with pm.Model(), warnings.catch_warnings(action="ignore"):
        KINDS[name](np.random.default_rng([seed, SUPPORTS.index(support)]), declare)
        began = time.process_time()
        found = mapfit.fit(progressbar=False)._estimate
        seconds = time.process_time() - began
    truth = found.target.checked(declare.truth, "the truth")
    oracle = estimate(found.target, truth, SearchSettings(restarts=False))
    return oracle.value - found.value, seconds, bool(found.findings)


def main(seeds="10", first="0", *names):
    print("| kind | fits | misses | median time | the misses (support, seed, shortfall) |\n" + "| --- " * 5 + "|")
    cases = [(support, seed) for support in SUPPORTS for seed in range(int(first), int(first) + int(seeds))]
    everything = []
    for name, build in KINDS.items():
        if names and name not in names and build.__module__.rpartition(".")[2] not in names:
            continue
        results = [shortfall(name, *case) for case in cases]
        gaps, seconds, _ = zip(*results, strict=True)
        everything += results
        misses = [f"{case[0]} {case[1]} {gap:.2f}" for case, gap in zip(cases, gaps, strict=True) if not gap < MISS]
        print(
            f"| {name} | {len(cases)} | {len(misses)} | {np.median(seconds):.3f} s | {', '.join(misses)} |", flush=True
        )
    warned = [is_doubtful for gap, _, is_doubtful in everything if not gap < MISS]
    median, slow = np.quantile([seconds for _, seconds, _ in everything], [0.5, 0.9])
    print(f"\n{len(warned)} misses in {len(everything)} fits, {sum(warned)} of them with a finding.")
    print(f"The median fit took {median:.3f} s, and nine in ten under {slow:.3f} s.")


if __name__ == "__main__":
    main(*sys.argv[1:])
