"""Keeps watched values in NumPy's formats. Unlike pickles, they cannot run code when they are read."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from cntk_layers.contrib.crosstalk.layouts import Conv2DArgs, RnnArgs
from cntk_layers.files import atomic_write

_RECORDS: dict[str, Any] = {kind.__name__: kind for kind in (Conv2DArgs, RnnArgs)}


def get_parts(value: Any) -> dict[Any, Any]:
    """The arrays of a dict, record or list, by key."""
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: part for key, part in items if part is not None}


def write_value(stem: Path, value: Any) -> None:
    """An array goes into a .npy file; a dict, record or list of arrays into a .npz file."""
    npy_path, npz_path = (stem.with_name(stem.name + suffix) for suffix in (".npy", ".npz"))
    is_structured = isinstance(value, (dict, list, tuple))
    with atomic_write(npz_path if is_structured else npy_path) as file:
        if is_structured:
            parts = get_parts(value)
            layout = json.dumps([type(value).__name__, list(parts), isinstance(value, dict)], default=int)
            arrays = [np.asarray(part) for part in parts.values()]
            # One array for all parts, since an embedding has as many as it has words.
            flat = np.concatenate([array.ravel() for array in arrays]) if arrays else np.zeros(0)
            np.savez(file, layout=layout, shapes=json.dumps([a.shape for a in arrays]), flat=flat, allow_pickle=False)
        else:
            np.save(file, value, allow_pickle=False)
    (npy_path if is_structured else npz_path).unlink(missing_ok=True)


def read_value(stem: Path) -> Any:
    npy_path, npz_path, pickle_path = (stem.with_name(stem.name + suffix) for suffix in (".npy", ".npz", ".pkl"))
    if npy_path.exists():
        return np.load(npy_path)
    if not npz_path.exists():
        cause = (
            f"{pickle_path} is a pickle, which is never read"
            if pickle_path.exists()
            else "save it on the other side first"
        )
        raise FileNotFoundError(f"there is no {npy_path} or .npz; {cause}")
    with np.load(npz_path) as archive:
        (kind, keys, is_dict), shapes = json.loads(archive["layout"].item()), json.loads(archive["shapes"].item())
        pieces = np.split(archive["flat"], np.cumsum([np.prod(shape, dtype=int) for shape in shapes], dtype=int))
    parts = {key: piece.reshape(shape) for key, piece, shape in zip(keys, pieces, shapes, strict=False)}
    if kind in _RECORDS:
        return _RECORDS[kind](*map(parts.get, range(len(_RECORDS[kind]._fields))))
    return parts if is_dict else list(parts.values())
