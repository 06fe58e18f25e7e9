"""Makes `import cntk`, and each of its submodules, give the very same modules as `import cntk_layers`."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any

import cntk_layers


class _Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if not fullname.startswith("cntk."):
            return None
        real_name = "cntk_layers" + fullname.removeprefix("cntk")
        if real_name not in sys.modules and importlib.util.find_spec(real_name) is None:
            return None
        return importlib.machinery.ModuleSpec(fullname, self, loader_state=real_name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


sys.meta_path.insert(0, _Alias())
# Modules that are loaded already are entered now: a later import would rebind their names in their
# packages, and `cntk.default_options` must stay the function.
sys.modules.update(
    {
        "cntk" + name.removeprefix("cntk_layers"): module
        for name, module in sys.modules.items()
        if name.startswith("cntk_layers.")
    }
)
sys.modules["cntk"] = cntk_layers
