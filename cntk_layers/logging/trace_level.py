"""How much the library says, as the level of Python's `cntk_layers` logger."""

from __future__ import annotations

import enum
import logging


class TraceLevel(enum.IntEnum):
    """How much to report: errors alone, warnings too, or also information."""

    Error = 0
    Warning = 1
    Info = 2

    __str__ = enum.Enum.__str__


_LOGGER = logging.getLogger("cntk_layers")
_LEVELS = {TraceLevel.Error: logging.ERROR, TraceLevel.Warning: logging.WARNING, TraceLevel.Info: logging.INFO}


def set_trace_level(value: TraceLevel | int) -> None:
    """Set the level of the `cntk_layers` logger, and have it write to stderr if logging is not set up."""
    _LOGGER.setLevel(_LEVELS[TraceLevel(value)])
    if not _LOGGER.hasHandlers():
        _LOGGER.addHandler(logging.StreamHandler())


def get_trace_level() -> int:
    """The value of the current `TraceLevel`."""
    return max((level.value for level, threshold in _LEVELS.items() if _LOGGER.isEnabledFor(threshold)), default=0)
