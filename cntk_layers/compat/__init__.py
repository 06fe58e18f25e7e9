"""CNTK's module paths, such as `cntk.io` and `cntk.ops.functions`. They only re-export."""

from __future__ import annotations

import collections
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Mapping
from types import ModuleType

from cntk_layers.compat.members import install_members
from cntk_layers.compat.paths import ALIASES, EXPORTS, INCIDENTAL_EXPORTS, INCIDENTAL_SOURCES

_PACKAGE = "cntk_layers"
# Our own structure, which a wildcard import must not bind over the importer's names.
_OWN_PACKAGES = (
    "backends checkout compat compiler extras files formats graph kernels ragged readers runtime values workflow"
).split()


def install_module_paths() -> None:
    """Register every path in `sys.modules`, and define what each wildcard import exports."""
    package = sys.modules[_PACKAGE]
    install_members()
    for path, target in ALIASES.items():
        _register_module(path, _import_module(target))
    for path, sources in EXPORTS.items():
        spec = importlib.machinery.ModuleSpec(f"{_PACKAGE}.{path}", None)
        module = sys.modules.get(spec.name) or importlib.util.module_from_spec(spec)
        for source, names in sources.items():
            _export(module, _get_members(_import_module(source), names))
        _register_module(path, module)
    vars(package)["__all__"] = []
    _export(package, {name: item for name, item in vars(package).items() if name not in (*_OWN_PACKAGES, "tests")})

    aliases = {"C": package, "cntk": package, "_cntk_py": package.cntk_py}
    namespaces = [vars(_import_module(path)) for path in INCIDENTAL_SOURCES]
    for path, names in INCIDENTAL_EXPORTS.items():
        module = _import_module(path)
        definitions = collections.ChainMap(vars(module), aliases, *namespaces)
        _export(module, {name: definitions[name] for name in names.split()})


def _import_module(path: str) -> ModuleType:
    return importlib.import_module(f"{_PACKAGE}.{path}" if path else _PACKAGE)


def _get_members(module: ModuleType, names: str) -> dict[str, object]:
    expanded = [name for word in names.split() for name in (module.__all__ if word == "*" else [word])]
    return {name: getattr(module, name) for name in expanded}


def _export(module: ModuleType, members: Mapping[str, object]) -> None:
    namespace = vars(module)
    exported = [*namespace.get("__all__", namespace), *members]
    namespace.update(members, __all__=[name for name in dict.fromkeys(exported) if not name.startswith("_")])


def _register_module(path: str, module: ModuleType) -> None:
    sys.modules[f"{_PACKAGE}.{path}"] = module
    parent, _, name = f"{_PACKAGE}.{path}".rpartition(".")
    # `default_options` and `training_session` are also functions, which must keep those names.
    vars(sys.modules[parent]).setdefault(name, module)
