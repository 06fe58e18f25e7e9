"""Compiles programs, and lets programs of equal structure share their executables.

Users often build a graph anew for every use, as in `softmax(z).eval(x)` or a target network's `clone`.
"""

from __future__ import annotations

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax

from cntk_layers.backends.cpu.allocator import keep_freed_memory
from cntk_layers.compiler.backend import CompileOptions
from cntk_layers.compiler.batching.capacity import CapacityPlanner
from cntk_layers.compiler.batching.packing import Batch
from cntk_layers.compiler.ir.graph import is_literal
from cntk_layers.compiler.program import Program
from cntk_layers.graph.variable import StoredVariable, Variable
from cntk_layers.runtime.disk_cache import use_disk_cache
from cntk_layers.runtime.prepacking import PackedWeights, SplitProgram, compute_signature, split_program

#: A compiled function of a program's stored arrays and a batch.
type Executable[Result] = Callable[[Sequence[jax.Array], Batch], Result]

MAX_CACHED_STRUCTURES = 128


def compile_function(
    function: Callable[..., object], options: CompileOptions, **jit_options: Any
) -> jax.stages.Wrapped:
    """`jax.jit` with our disk cache, allocator settings and XLA options."""
    use_disk_cache()
    keep_freed_memory()
    return jax.jit(function, compiler_options=dict(options.xla_options) or None, **jit_options)


class UnkeyedReference[Target]:
    """A static argument that passes an object to a jitted function, which neither keys on it nor keeps it alive."""

    def __init__(self, target: Target) -> None:
        self.get_target = weakref.ref(target)

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UnkeyedReference)


class ExecutableSet:
    """The jitted functions of one program structure, and the capacities that they were compiled for."""

    def __init__(self, program: Program) -> None:
        cost_model = program.options.backend.cost_model
        self.planner = CapacityPlanner(program.layout_groups, cost_model, predicts_growth=not program.training)
        self._jitted: dict[Hashable, jax.stages.Wrapped] = {}
        self._split_programs: dict[Hashable, SplitProgram | None] = {}

    def bind_program[Result](
        self, function: Callable[..., Result], program: Program, *static: Hashable
    ) -> Executable[Result]:
        """Return `function(program, *static, stored_arrays, batch)` as a jitted function of the last two."""
        return functools.partial(self._get_jitted(function, program.options, *static), UnkeyedReference(program))

    def bind_prepacked[Result](
        self,
        function: Callable[..., Result],
        program: Program,
        packed_weights: PackedWeights,
        fallback: Executable[Result],
    ) -> Executable[Result]:
        """Like `bind_program`, but the kernels' packed weights are computed separately and cached.

        `fallback` serves the calls for which `packed_weights` declines to cache them.
        """
        jitted, reference = self._get_jitted(function, program.options), UnkeyedReference(program)
        compile_part = functools.partial(compile_function, options=program.options)
        split_programs = self._split_programs

        def run_program(stored_arrays: Sequence[jax.Array], batch: Batch) -> Result:
            leaves, signature = compute_signature(batch)
            key = function, signature
            try:
                split = split_programs[key]
            except KeyError:
                traced = jitted.trace(reference, stored_arrays, batch)
                split = split_programs[key] = split_program(traced, len(stored_arrays), compile_part)
            if split is None:
                return jitted(reference, stored_arrays, batch)
            packed_arrays = packed_weights.get_arrays(split.packing, stored_arrays)
            if packed_arrays is None:
                return fallback(stored_arrays, batch)
            return split.result_tree.unflatten(split.compute(*packed_arrays, *stored_arrays, *leaves))

        return run_program

    def _get_jitted(
        self, function: Callable[..., object], options: CompileOptions, *static: Hashable
    ) -> jax.stages.Wrapped:
        key = function, options, *static
        if key not in self._jitted:

            def run_program(
                reference: UnkeyedReference[Program], stored_arrays: Sequence[jax.Array], batch: Batch
            ) -> object:
                return function(reference.get_target(), *static, stored_arrays, batch)

            run_program.__name__ = function.__name__
            self._jitted[key] = compile_function(run_program, options, static_argnums=0)
        return self._jitted[key]


_cache: collections.OrderedDict[Hashable, ExecutableSet] = collections.OrderedDict()
_cache_lock = threading.Lock()


def get_shared_executables(program: Program, structure_key: Hashable) -> ExecutableSet:
    """Return what has been compiled for this program's structure so far."""
    if program.calls_back or program.traces_user_code:
        return ExecutableSet(program)
    with _cache_lock:
        executables = _cache.pop(structure_key) if structure_key in _cache else ExecutableSet(program)
        _cache[structure_key] = executables
        if len(_cache) > MAX_CACHED_STRUCTURES:
            _cache.popitem(last=False)
    return executables


class StructureKey(NamedTuple):
    structure: Hashable
    #: The `repr` of each of `list_literals`, under which NaN equals itself.
    literal_values: tuple[str, ...]


def list_literals(program: Program) -> list[StoredVariable]:
    """Return the Python numbers that the program inlines, in order of occurrence."""
    operands = (v for instruction in program.graph.list_upstream(program.outputs) for v in instruction.inputs)
    return [v for v in dict.fromkeys(operands) if isinstance(v, StoredVariable) and is_literal(v)]


def compute_structure_key(program: Program) -> StructureKey:
    """Return everything that tracing a program depends on, with its variables numbered in order of occurrence."""
    numbers: dict[Variable, int] = {}

    def number_variables(variables: list[Variable]) -> tuple[int, ...]:
        return tuple(numbers.setdefault(variable, len(numbers)) for variable in variables)

    instructions = tuple(
        (each.compute_key(), each.label, number_variables(each.inputs), number_variables(each.outputs))
        for each in program.graph.list_upstream(program.outputs)
    )
    outputs = number_variables(program.outputs)
    variables = tuple((v._kind, v._type, v.needs_gradient, is_literal(v)) for v in numbers)
    structure = program.options, program.training, program.checks_on_host, instructions, outputs, variables
    return StructureKey(structure, tuple(repr(literal._literal) for literal in list_literals(program)))
