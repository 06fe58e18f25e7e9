"""Detects weights that have become NaN or infinite, before they replace a checkpoint."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from cntk_layers.graph.function import Function
from cntk_layers.graph.paths import get_variable_paths
from cntk_layers.graph.variable import StoredVariable


class FinitenessCheck:
    """Values that a model has from the start, such as -inf for a forbidden transition, do not count as divergence."""

    def __init__(self, model: Function) -> None:
        self._model = model
        variables = (variable for variable in model.inputs if isinstance(variable, StoredVariable))
        self._allowed_counts = {variable: _count_allowed_elements(variable) for variable in variables}

    def raise_if_diverged(self, last_finite_path: Path | None) -> None:
        for variable, allowed_count in self._allowed_counts.items():
            if np.count_nonzero(~np.isfinite(variable.value)) > allowed_count:
                path = get_variable_paths(self._model._root).get(variable, variable.name)
                remedy = (
                    f"the last finite one is '{last_finite_path}'" if last_finite_path else "there is no earlier one"
                )
                raise RuntimeError(
                    f"training diverged: '{path}', {variable}, has NaN or infinite values, so no checkpoint was "
                    f"written; {remedy}. Check the data for NaN, lower the learning rate, or clip the gradients"
                )


def _count_allowed_elements(variable: StoredVariable) -> int:
    """NaN is allowed only in a constant."""
    value = variable.value
    return int(np.count_nonzero(np.isinf(value) if variable.is_parameter else ~np.isfinite(value)))
