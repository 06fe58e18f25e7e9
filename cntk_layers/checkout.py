"""Makes `readers/` and `learners/` importable as subpackages in a checkout, where they are siblings of this package.

A wheel installs them inside the package, so Python's own finder locates them and this one is never consulted.
"""

from __future__ import annotations

import importlib.abc
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_SIBLING_PACKAGES = ("cntk_layers.learners", "cntk_layers.readers")


class _SiblingFinder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in _SIBLING_PACKAGES:
            return None
        return PathFinder.find_spec(fullname, [str(Path(__file__).resolve().parent.parent)])


sys.meta_path.append(_SiblingFinder())
