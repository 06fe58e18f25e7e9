"""Weights alone, in safetensors files."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

from cntk_layers.extras import require
from cntk_layers.files import atomic_write
from cntk_layers.formats.dictionary import open_source
from cntk_layers.formats.errors import create_format_error
from cntk_layers.graph.function import Function, attach_method
from cntk_layers.graph.paths import get_variable_paths
from cntk_layers.graph.storage import storage_lock
from cntk_layers.graph.variable import StoredVariable

#: The NumPy type of each safetensors element type.
_DTYPES = {
    "BOOL": np.bool_,
    **{f"{code}{bits}": f"<{code.lower()}{bits // 8}" for code in "IU" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    "C64": "<c8",
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


def _is_weight(variable: StoredVariable) -> bool:
    return variable.is_parameter or bool(variable.name)


def _get_weights(function: Function, use_name_scopes: bool = True) -> dict[str, StoredVariable]:
    keys = get_variable_paths(function._root, ".", _is_weight, use_name_scopes)
    included = set(function._list_own_leaves()) if function._is_named_composite_layer else keys
    return {key: variable for variable, key in keys.items() if variable in included}


@attach_method
def named_weights(self: Function) -> dict[str, StoredVariable]:
    """The parameters and the named constants, from the input onwards, under the keys that weight files use.

    A key is the names of the enclosing layers, or their kinds if they have none, and then the weight's own.

    >>> layers = [C.layers.Dense(4), C.layers.Dense(4), C.layers.Dense(2, name="out")]
    >>> list(C.layers.Sequential(layers)(C.input_variable(3)).named_weights())
    ['Dense.W', 'Dense.b', 'Dense_1.W', 'Dense_1.b', 'out.W', 'out.b']
    """
    return _get_weights(self)


@attach_method
def save_weights(self: Function, filename: str | os.PathLike[str]) -> None:
    """Write `named_weights()` to a safetensors file.

    Args:
        filename: The path of the file. Its directory is created.
    """
    with storage_lock:
        arrays = {key: np.asarray(variable._contents(), order="C") for key, variable in named_weights(self).items()}
        contents = require("safetensors.numpy", "safetensors").save(arrays)
    Path(filename).parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(filename) as file:
        file.write(contents)


def read_safetensors(filename: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Every tensor of a safetensors file."""
    library = require("safetensors", "safetensors")
    try:
        # The library's NumPy interface has no float8 types, so it supplies only the bytes.
        with open_source(os.fspath(filename)) as file:
            entries = library.deserialize(file.read())
    except library.SafetensorError as error:
        raise create_format_error(
            filename, f"it is cut short, corrupt or not a safetensors file ({error!s:.200})"
        ) from None
    tensors = {}
    for key, entry in sorted(entries):
        if entry["dtype"] not in _DTYPES:
            raise create_format_error(
                filename, f"its tensor {key!r:.80} has the unsupported element type {entry['dtype']}"
            )
        tensors[key] = np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"])
    return tensors


@attach_method
def load_weights(self: Function, filename: str | os.PathLike[str], keys: Mapping[str, str] | None = None) -> None:
    """Set the weights from a safetensors file, or change nothing if one does not match.

    Args:
        filename: The path of the file. Its values are cast to the weights' types, and never reshaped or transposed.
        keys: The file's key for each of some keys of `named_weights()`; only those weights are set. Without it, the
            file must have exactly the keys of `named_weights()`.
    """
    weights, tensors = named_weights(self), read_safetensors(filename)
    if keys is None and tensors.keys() != weights.keys():
        # Files of version 0.1.0 lack the names of composite layers.
        unscoped = _get_weights(self, use_name_scopes=False)
        weights = unscoped if tensors.keys() == unscoped.keys() else weights
    if unknown := [key for key in keys or () if key not in weights]:
        raise ValueError(f"the model has no weight '{unknown[0]}'; see its named_weights()")
    sources = {key: key for key in weights} if keys is None else keys
    if missing := [key for key in sources.values() if key not in tensors]:
        raise create_format_error(
            filename, f"it lacks {len(missing)} tensors, such as '{missing[0]}'; map names with keys="
        )
    if keys is None and (surplus := [key for key in tensors if key not in weights]):
        raise create_format_error(
            filename, f"the model lacks {len(surplus)} of its tensors, such as {surplus[0]!r:.80}"
        )
    values = {}
    for key, source in sources.items():
        variable, tensor = weights[key], tensors[source]
        if tensor.shape != variable.shape:
            raise create_format_error(
                filename, f"its '{source}' has shape {tensor.shape}, but '{key}' has {variable.shape}"
            )
        values[variable] = tensor.astype(variable.dtype, copy=False)
    with storage_lock:
        for variable, value in values.items():
            variable._data = value
