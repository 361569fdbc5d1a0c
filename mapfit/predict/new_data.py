"""New data for a problem: values by name, or a DataFrame for a model that was built from a formula."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from mapfit.errors import ModelError
from mapfit.model.problem import Problem


def is_frame(problem: Problem, data: Any) -> bool:
    """Whether `data` is for a formula to read, and not values for the model's own `pm.Data`."""
    if (specification := problem.specification) is None:
        return False
    if not isinstance(data, Mapping):
        return True
    own = {*specification.data.arrays, *problem.structure.responses}
    return not set(data) <= own or (bool(data) and set(data) >= set(specification.reader.kinds))


def by_name(data: Any) -> dict[str, Any]:
    if not isinstance(data, Mapping | pd.DataFrame):
        raise ModelError(
            "data must be a dict of new values by name, for pm.Data and observed variables, such as {'x': new_x}, "
            f"but it is a {type(data).__name__}."
        )
    return {str(getattr(name, "name", name)): values for name, values in data.items()}
