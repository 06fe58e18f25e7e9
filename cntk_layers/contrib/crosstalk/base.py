"""The part of crosstalk that is the same for every toolkit."""

from __future__ import annotations

import os
import urllib.parse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cntk_layers.contrib.crosstalk.storage import get_parts, read_value, write_value


class _Watched(NamedTuple):
    var: Any
    var_type: Any
    attr: Any


class _Access(NamedTuple):
    setter: Callable[[Any, Any, Any], None] | None
    getter: Callable[[Any, Any], Any] | None


class Crosstalk:
    """Named values of one toolkit, and a directory in which it meets the others."""

    def __init__(self) -> None:
        self.funcs: dict[Any, _Access] = {}
        self.work_dir = Path()
        self.reset()

    def reset(self) -> None:
        """Forget the watched values, and go back to the first pass. Registered types stay."""
        self.vars: dict[str, _Watched] = {}
        self.passes = 0

    def set_workdir(self, dir: str | os.PathLike[str]) -> None:
        """Keep files in this directory, which is made if need be."""
        self.work_dir = Path(dir)
        self.work_dir.mkdir(parents=True, exist_ok=True)

    def next_pass(self) -> None:
        """Go on to a new set of files, such as for the next minibatch."""
        self.passes += 1

    def register_funcs(
        self, var_type: Any, setter: Callable[..., None] | None = None, getter: Callable[..., Any] | None = None
    ) -> None:
        """Say how to write and read a type: `setter(var, value, attr)` and `getter(var, attr)`."""
        self.funcs[var_type] = _Access(setter, getter)

    def watch(self, var: Any, name: str, var_type: Any = None, attr: Any = None) -> None:
        """Give a name to a parameter, a layer or a computed value. `var_type` defaults to its class."""
        if name in self.vars:
            raise ValueError(f"'{name}' is watched already; pick another name, or call reset()")
        candidates = type(var).__mro__ if var_type is None else [var_type]
        known = next((candidate for candidate in candidates if candidate in self.funcs), None)
        if known is None:
            raise TypeError(f"{candidates[0]} cannot be watched; pass a var_type, or add one with register_funcs")
        self.vars[name] = _Watched(var, known, attr)

    def _get_watched(self, name: str) -> _Watched:
        if name not in self.vars:
            raise KeyError(f"nothing is watched as '{name}'; the names are {list(self.vars)}")
        return self.vars[name]

    def _get_stem(self, name: str) -> Path:
        # A name may be a layer's path, and must not lead out of the directory.
        return self.work_dir / f"{self.passes}_{urllib.parse.quote(name, safe='')}"

    def load_raw_value(self, name: str) -> Any:
        """What was saved under this name in this pass."""
        return read_value(self._get_stem(name))

    def fetch(self, name: str, save: bool = False) -> Any:
        """The present value, which `save` also writes to the directory."""
        var, var_type, attr = self._get_watched(name)
        getter = self.funcs[var_type].getter
        if getter is None:
            raise TypeError(f"'{name}' cannot be read: its type has no getter")
        value = getter(var, attr)
        if save:
            write_value(self._get_stem(name), value)
        return value

    def assign(self, name: str, value: Any = None, load: bool = False, load_name: str | None = None) -> None:
        """Set it to `value` or, with `load`, to what was saved under its name or under `load_name`."""
        var, var_type, attr = self._get_watched(name)
        setter = self.funcs[var_type].setter
        if setter is None:
            raise TypeError(f"'{name}' cannot be assigned to: it is computed")
        if load == (value is not None):
            raise ValueError("assign takes either a value or load=True")
        setter(var, self.load_raw_value(load_name or name) if load else value, attr)

    def compare(
        self,
        name: str,
        compare_name: str | None = None,
        rtol: float = 1e-05,
        atol: float = 1e-08,
        equal_nan: bool = False,
    ) -> bool:
        """Whether the present value is close to the saved one. Sequences may be compared with a padded array."""
        saved, present = self.load_raw_value(compare_name or name), self.fetch(name)
        pairs = _pair_arrays(saved, present)
        return pairs is not None and all(
            np.shape(a) == np.shape(b) and np.allclose(a, b, rtol, atol, equal_nan) for a, b in pairs
        )

    def load(self, names: Iterable[str]) -> None:
        """Set each of these from the directory."""
        for name in names:
            self.assign(name, load=True)

    def save(self, names: Iterable[str]) -> None:
        """Write each of these to the directory."""
        for name in names:
            self.fetch(name, save=True)

    def save_all(self) -> None:
        """Write everything that is watched."""
        self.save(self.vars)

    def is_param(self, name: str) -> bool:
        """Whether it holds weights, rather than being computed."""
        return self.funcs[self._get_watched(name).var_type].setter is not None

    def load_all_params(self) -> None:
        """Set all watched weights from the directory."""
        self.load(filter(self.is_param, self.vars))

    def save_all_params(self) -> None:
        """Write all watched weights to the directory."""
        self.save(filter(self.is_param, self.vars))


def _pair_arrays(first: Any, second: Any) -> list[tuple[Any, Any]] | None:
    """The arrays that must agree, or None if the two values are built differently."""
    structured = [isinstance(value, (dict, list, tuple)) for value in (first, second)]
    if not any(structured):
        return [(first, second)]
    if all(structured):
        ours, theirs = get_parts(first), get_parts(second)
        return [(ours[key], theirs[key]) for key in ours] if ours.keys() == theirs.keys() else None
    sequences, padded = (first, second) if structured[0] else (second, first)
    if not isinstance(sequences, list) or np.ndim(padded) < 2 or len(sequences) != len(padded):
        return None
    return [(sequence, row[: len(sequence)]) for sequence, row in zip(sequences, padded, strict=True)]
