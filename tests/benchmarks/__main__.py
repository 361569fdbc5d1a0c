"""python -m tests.benchmarks [module [part of a job's name]]"""

import importlib
import sys

from tests.benchmarks.harness import HEADER, run

MODULES = (
    "core",
    "shapes",
    "inference",
    "posterior",
    "formulas",
    "effects",
    "latent",
    "recurrences",
    "matrices",
    "specialists",
    "reporting",
)

if __name__ == "__main__":
    print(HEADER)
    for module in sys.argv[1:2] or MODULES:
        for job in importlib.import_module(f"tests.benchmarks.{module}").jobs():
            if all(part in job.name for part in sys.argv[2:]):
                print(run(job), flush=True)
