"""The attributes of blocks, which describe them and do not affect what they compute."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from cntk_layers.formats.fields import ANY_AXIS, to_snake_case
from cntk_layers.graph.axis import Axis


def encode_block_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    def encode(key: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return [encode(key, item) for item in value]
        return ANY_AXIS.encode(value, None) if key == "axis" else value

    return {_to_camel_case(key): encode(key, value) for key, value in attributes.items() if value is not None}


def decode_block_attributes(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Anything but numbers, text, axes and lists of them is left out."""
    attributes: dict[str, Any] = {}
    for key, value in stored.items():
        items = value if isinstance(value, list) else [value]
        if all(isinstance(item, (int, float, str, Axis)) for item in items):
            loaded = ANY_AXIS.decode(value) if key == "axis" else tuple(value) if items is value else value
            attributes[to_snake_case(key) if _to_camel_case(to_snake_case(key)) == key else key] = loaded
    return attributes


def _to_camel_case(name: str) -> str:
    return re.sub(r"_(.)", lambda match: match[1].upper(), name)
