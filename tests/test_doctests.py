"""Runs the examples in every docstring. They may use `C` and `np`."""

import doctest
import importlib
import pkgutil

import numpy as np
import pytest

import cntk_layers as C


def _modules_with_examples():
    for info in pkgutil.walk_packages(C.__path__, "cntk_layers."):
        spec = info.module_finder.find_spec(info.name)
        if spec.origin.endswith(".py") and b">>> " in spec.loader.get_data(spec.origin):
            yield info.name


@pytest.mark.parametrize("name", list(_modules_with_examples()))
def test_docstring_examples(name):
    flags = doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS
    result = doctest.testmod(importlib.import_module(name), extraglobs={"C": C, "np": np}, optionflags=flags)
    assert result.attempted and not result.failed
