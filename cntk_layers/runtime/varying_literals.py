"""Passes a Python number as an argument, instead of inlining it, once rebuilt graphs have differed in its value.

A loop that builds `softmax(z / temperature)` anew for each temperature then compiles twice in all.
"""

from __future__ import annotations

import functools

import numpy as np

from cntk_layers.compiler.ir.graph import FlatGraph
from cntk_layers.compiler.program import Program
from cntk_layers.graph.variable import Constant, Variable
from cntk_layers.runtime.executable_cache import MAX_CACHED_STRUCTURES, StructureKey, list_literals


@functools.lru_cache(MAX_CACHED_STRUCTURES)
def _get_common_values(structure: object) -> dict[int, str | None]:
    """Return the mutable record of a structure's literals: by index, the one value seen so far, or None for several."""
    return {}


def extract_varying_literals(program: Program, key: StructureKey) -> FlatGraph | None:
    """Replace the literals that have varied by constants, in place in the program's graph. None if there are none."""
    common_values = _get_common_values(key.structure)
    # An inlined literal has the precision of the op that reads it, and passes treat a literal 0 specially.
    dtype = np.float64 if program.is_double else np.float32
    constants: dict[Variable, Variable] = {}
    for index, (literal, value) in enumerate(zip(list_literals(program), key.literal_values, strict=True)):
        if common_values.setdefault(index, value) != value:
            common_values[index] = None
            if literal.dtype == dtype and literal._literal:
                constants[literal] = Constant(literal._literal, literal.shape, dtype)
    for instruction in program.graph.producer.values() if constants else ():
        instruction.inputs = [constants.get(variable, variable) for variable in instruction.inputs]
    return program.graph if constants else None
