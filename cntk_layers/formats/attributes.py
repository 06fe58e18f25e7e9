"""`Function.attributes`: a node's options under CNTK's keys."""

from __future__ import annotations

from typing import Any

import numpy as np

from cntk_layers.formats.block_attributes import encode_block_attributes
from cntk_layers.formats.dictionary import NDShape
from cntk_layers.formats.patterns import DECOMPOSITIONS
from cntk_layers.formats.primitives import CODES
from cntk_layers.formats.records import CUSTOM_ATTRIBUTES
from cntk_layers.formats.writing import decompose_node, encode_attributes
from cntk_layers.graph.axis import Axis
from cntk_layers.graph.function import Function


def _to_public_value(value: Any) -> Any:
    if isinstance(value, Axis):
        order = "ordered" if value.is_ordered else "unordered"
        return (order, "static", value.index) if value.is_static_axis else (order, "dynamic", value.name)
    if isinstance(value, NDShape):
        return tuple(value[::-1])
    if isinstance(value, list) and all(isinstance(flag, bool) for flag in value):
        return value[::-1]  # One flag for each axis, stored in reverse like a shape.
    if isinstance(value, list):
        return list(map(_to_public_value, value))
    return value.item() if isinstance(value, np.generic) else value


def attributes(self: Function) -> dict[str, Any]:
    """A primitive's options as a model file names them, in a new dict. A composite has none: ask its `root_function`.

    >>> C.dropout(C.input_variable(2), 0.25).root_function.attributes["dropoutRate"]
    0.25
    """
    node = self._root
    if self.is_composite:
        return {}
    if node.body:
        stored = encode_block_attributes(node.attributes)
    else:
        stored = (
            encode_attributes(decompose_node(node)) if node.op.name in CODES or node.op.name in DECOMPOSITIONS else {}
        )
    public = {key: _to_public_value(value) for key, value in stored.items()}
    return {**public, CUSTOM_ATTRIBUTES: dict(node.custom_attributes)} if node.custom_attributes else public


Function.attributes = property(attributes)  # type: ignore[has-type]
