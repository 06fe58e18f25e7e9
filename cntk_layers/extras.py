"""Imports optional dependencies when they are first needed."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """The module, or an error that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        hint = f'in a clone of cntk_layers, run: pip install ".[{extra}]"'
        raise ImportError(f"this needs {error.name}, which the '{extra}' extra installs; {hint}") from error
