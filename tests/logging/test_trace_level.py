"""The trace level."""

import cntk_layers as C


def test_trace_level_equals_integer_from_get_trace_level():
    previous_level = C.logging.get_trace_level()
    C.logging.set_trace_level(C.logging.TraceLevel.Error)
    try:
        assert C.logging.get_trace_level() == C.logging.TraceLevel.Error
    finally:
        C.logging.set_trace_level(previous_level)
