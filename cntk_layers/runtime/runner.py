"""The boundary between mutable graphs and pure programs: packs the inputs of a call, and stores its effects."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np

from cntk_layers.backends.cpu.allocator import release_free_pages
from cntk_layers.compiler.backend import CompileOptions
from cntk_layers.compiler.batching.layout_cache import LayoutCache
from cntk_layers.compiler.batching.layouts import LayoutSize
from cntk_layers.compiler.batching.packing import Batch, Packer
from cntk_layers.compiler.batching.partitioning import PartitionedBatch, Partitioner
from cntk_layers.compiler.batching.planning import (
    Carries,
    Carry,
    Feeds,
    LayoutSizes,
    Memo,
    get_outer_lengths,
    plan_minibatch,
)
from cntk_layers.compiler.ir.graph import FlatGraph
from cntk_layers.compiler.lowering.interpreter import Effects
from cntk_layers.compiler.lowering.parts import compute_outputs
from cntk_layers.compiler.program import Program
from cntk_layers.graph.storage import storage_lock
from cntk_layers.graph.variable import Revision, StoredVariable, Variable
from cntk_layers.ops.structured.ctc import LABELS_TO_GRAPH
from cntk_layers.ragged import RowData, Sparse
from cntk_layers.readers.arrays import select_items
from cntk_layers.runtime.executable_cache import (
    Executable,
    ExecutableSet,
    compute_structure_key,
    get_shared_executables,
)
from cntk_layers.runtime.prepacking import PackedWeights
from cntk_layers.runtime.stored_arrays import BorrowedArrays, get_device_array
from cntk_layers.runtime.varying_literals import extract_varying_literals
from cntk_layers.runtime.waiting import wait_until_ready
from cntk_layers.values import SparseRows, Value


class PackedInputs(NamedTuple):
    """A packed minibatch, and its unpadded sizes."""

    batch: Batch
    layout_sizes: LayoutSizes
    #: What the call's plans and callbacks computed, kept alive for a later backward pass.
    memo: Memo


type Observer = Callable[[Runner, PackedInputs], None]

_observers: dict[str, Observer] = {}
#: The memo's key for the carries of stages, which are stored with the effects of the call.
_STAGE_CARRIES = "stage carries"
# Smaller weights are packed in less time than a lookup in `PackedWeights` takes.
_MIN_PREPACKED_SIZE = 2**13


def set_observer(name: str, observer: Observer | None) -> None:
    """Have a debugging tool see every packed minibatch before it runs. None removes the observer."""
    _observers.pop(name, None)
    _observers.update({name: observer} if observer else {})


class Runner:
    """Runs one program on one minibatch after another."""

    def __init__(
        self,
        outputs: Sequence[Variable],
        training: bool,
        options: CompileOptions,
        *,
        carries: Carries | None = None,
        graph: FlatGraph | None = None,
        shares_executables: bool = False,
        checks_on_host: bool = False,
        is_inference_only: bool = False,
    ) -> None:
        """Runners that share `carries` can continue each other's sequences.

        With `shares_executables`, it reuses the capacities and executables of earlier programs of the same structure.
        With `is_inference_only`, its program cannot be differentiated, and it may cache packed weights.
        """
        self._general_options = options
        if is_inference_only:
            options = dataclasses.replace(options, backend=options.backend.specialize_for_inference())
        self._build_program = functools.partial(Program, outputs, training, options, graph, checks_on_host)
        self._revision = Revision.current
        program = self._build_program()
        self.structure_key = key = compute_structure_key(program)
        may_edit_graph = shares_executables and graph is None and not (program.calls_back or program.traces_user_code)
        if may_edit_graph and (edited_graph := extract_varying_literals(program, key)):
            program = Program(outputs, training, options, edited_graph, checks_on_host)
            key = compute_structure_key(program)
        self.program = program
        self._executables = get_shared_executables(program, key) if shares_executables else ExecutableSet(program)
        self.packer: Packer = Packer(program, self._executables.planner)
        self._partitioner = Partitioner(program)
        self.carries = {} if carries is None else carries
        self.compute_outputs = self.compile(compute_outputs)
        self._packed_weights = PackedWeights()
        has_large_weight = any(math.prod(v.shape) >= _MIN_PREPACKED_SIZE for v in program.stored_variables)
        if options != self._general_options and has_large_weight:
            # An attribute, since an executable does not keep its program alive.
            self._general_program = copy.copy(program)
            self._general_program.options = self._general_options
            fallback = self._executables.bind_program(compute_outputs, self._general_program)
            self.compute_outputs = self._executables.bind_prepacked(
                compute_outputs, program, self._packed_weights, fallback
            )
        has_host_work = program.random_instructions or program.host_checks or program.calls_back
        can_cache_layouts = shares_executables and not (has_host_work or self._partitioner.is_applicable)
        self._layout_cache = LayoutCache(program, self.packer) if can_cache_layouts else None
        self._stages: dict[Variable, Runner] = {}

    @property
    def is_stale(self) -> bool:
        """Whether an in-place edit has changed this program. An edit of another graph does not count."""
        revision = Revision.current
        if revision != self._revision and compute_structure_key(self._build_program()) == self.structure_key:
            self._revision = revision
        return revision != self._revision

    def compile[Result](self, function: Callable[..., Result], *static: Hashable) -> Executable[Result]:
        """Return `function(program, *static, stored_arrays, batch)` as a compiled function of the last two."""
        return self._executables.bind_program(function, self.program, *static)

    def read_stored_arrays(self) -> list[jax.Array]:
        return [get_device_array(variable) for variable in self.program.stored_variables]

    def borrow_stored_arrays(self) -> BorrowedArrays:
        return BorrowedArrays(self.program.stored_variables)

    def pack_inputs(self, feeds: Feeds, *, may_partition: bool = False) -> PackedInputs:
        """Check and pack the feeds. Nothing has changed if this raises.

        With `may_partition`, the batch can be a `PartitionedBatch`, which only `run_parts` takes.
        """
        may_partition = may_partition and self._partitioner.is_applicable and not _observers
        inputs = self._pack_feeds(feeds, {}, may_partition)
        for observer in _observers.values():
            observer(self, inputs)
        return inputs

    def _pack_feeds(self, feeds: Feeds, memo: Memo, may_partition: bool = False) -> PackedInputs:
        cache = self._layout_cache
        key = cache and cache.compute_key(feeds)
        if cache and (packed := cache.pack_feeds(key, feeds)):
            return PackedInputs(*packed, memo)

        def fetch(variable: Variable) -> np.ndarray:
            nonlocal key
            # A plan that reads rows is not determined by their lengths.
            key = None
            return self._fetch_rows(feeds, memo, variable)

        plan = plan_minibatch(self.program, feeds, fetch, self.carries, memo)
        layout_sizes = plan.layout_sizes
        if may_partition and (partitioned := self._pack_parts(feeds, layout_sizes)):
            return PackedInputs(cast(Batch, partitioned), layout_sizes, memo)
        batch = self.packer.pack_feeds(feeds, plan, self.carries)
        if cache and key is not None:
            cache.add_entry(key, plan, batch)
        return PackedInputs(batch, layout_sizes, memo)

    def _pack_parts(self, feeds: Feeds, layout_sizes: LayoutSizes) -> PartitionedBatch | None:
        if not (item_indices := self._partitioner.choose_parts(feeds, layout_sizes)):
            return None
        parts = [{v: select_items(x, each) if v.dynamic_axes else x for v, x in feeds.items()} for each in item_indices]
        packed = self.packer.pack_parts(parts, self.carries)
        return self._partitioner.join_parts(item_indices, packed) if packed else None

    def _fetch_rows(self, feeds: Feeds, memo: Memo, variable: Variable) -> np.ndarray:
        if isinstance(variable, StoredVariable):
            return variable.value[None]
        if variable not in memo:
            # A stage waits for the device, so none is run for an identity op on a feed.
            producer = self.program.graph.producer.get(variable)
            source = producer.inputs[0] if producer and producer.op is LABELS_TO_GRAPH else variable
            value = feeds[source] if source in feeds else self._run_stage(feeds, memo, variable)
            memo[variable] = value.dense_rows()
        return np.asarray(memo[variable])

    def _run_stage(self, feeds: Feeds, memo: Memo, variable: Variable) -> Value:
        """Compute a variable before the call. A stage has no effects, and draws the same random numbers as the call."""
        if variable not in self._stages:
            program = self.program
            self._stages[variable] = Runner(
                [variable],
                program.training,
                self._general_options,
                carries=self.carries,
                graph=program.graph,
                shares_executables=True,
                is_inference_only=program.options != self._general_options,
            )
        stage = self._stages[variable]
        inputs = stage._pack_feeds(feeds, memo)
        with stage.program.enter_scope(memo), stage.borrow_stored_arrays() as stored_arrays:
            (data,), effects = stage.wait_for_result(stage.compute_outputs(stored_arrays, inputs.batch), inputs)
        memo[_STAGE_CARRIES] = _get_stage_carries(memo) | stage._collect_carries(inputs, effects)
        return stage.unpack_value(inputs, variable, data)

    def execute[Result](
        self, executable: Executable[tuple[Result, Effects]], inputs: PackedInputs, *, should_wait: bool = True
    ) -> Result:
        """Call an executable, store its effects, and return its result. A failure changes no stored variable."""
        with self.program.enter_scope(inputs.memo) as inputs.memo[self], self.borrow_stored_arrays() as stored_arrays:
            result, effects = executable(stored_arrays, inputs.batch)
            if should_wait or effects.updates:
                self.wait_for_result((result, effects), inputs)
        self.raise_failures(effects.failures)
        self.commit_effects(inputs, effects)
        return result

    def wait_for_result[Result](self, result: Result, inputs: PackedInputs) -> Result:
        """Return a pytree of arrays once it has been computed, or raise the error of the call."""
        try:
            wait_until_ready(jax.tree_util.tree_leaves(result))
        except jax.errors.JaxRuntimeError:
            self.packer.discard_sizes(inputs.batch.sizes)
            self._packed_weights.clear()
            raise
        return result

    def evaluate_outputs(self, feeds: Feeds) -> list[Value]:
        inputs = self.pack_inputs(feeds)
        arrays = self.execute(self.compute_outputs, inputs)
        return [self.unpack_value(inputs, v, data) for v, data in zip(self.program.outputs, arrays, strict=True)]

    def raise_failures(self, failures: Sequence[jax.Array]) -> None:
        for check, has_failed in zip(self.program.device_checks, failures, strict=True):
            if has_failed:
                raise RuntimeError(check.label)

    def store_updates(self, updates: dict[int, jax.Array]) -> None:
        with storage_lock:
            for index, value in updates.items():
                self.program.stored_variables[index]._data = value

    def commit_effects(self, inputs: PackedInputs, effects: Effects) -> None:
        """Store the effects of a finished call, and advance its random streams."""
        release_free_pages()
        program = self.program
        if effects.updates:
            self.store_updates(effects.updates)
        if effects.carried_rows or self._stages:
            self.carries.update(_get_stage_carries(inputs.memo) | self._collect_carries(inputs, effects))
        for instruction in program.random_instructions:
            if program.training or not instruction.op.uses_training_flag:
                instruction.state["rng_offset"] += 1

    def _collect_carries(self, inputs: PackedInputs, effects: Effects) -> Carries:
        outputs = (delay.outputs[0] for delay in self.program.stateful_delays)
        return {
            output: Carry(rows, inputs.layout_sizes[self.program.layout_group_of[output]].sequence_count)
            for output, rows in zip(outputs, effects.carried_rows, strict=True)
        }

    def count_samples(self, inputs: PackedInputs, variable: Variable) -> int | None:
        """Return a variable's number of valid rows, or None if it has no dynamic axes."""
        group = self.program.layout_group_of.get(variable)
        return inputs.layout_sizes[group].row_count if group else None

    def unpack_value(self, inputs: PackedInputs, variable: Variable, data: RowData | np.ndarray) -> Value:
        """Move a variable's rows to the host, without their padding. A static value becomes one row."""
        group = self.program.layout_group_of.get(variable)
        size = inputs.layout_sizes[group] if group else LayoutSize(1)
        valid = slice(size.row_count) if group else None
        if isinstance(data, jax.Array):
            # NumPy's conversion of an array whose allocation failed aborts the process. This raises instead.
            data.block_until_ready()
        rows: np.ndarray | SparseRows
        if isinstance(data, Sparse):
            rows = _convert_to_csr(Sparse(np.asarray(data.indices)[valid], np.asarray(data.values)[valid], data.dim))
        else:
            rows = np.asarray(data)[valid]
        if not (group and variable._type.is_nested):
            return Value.from_rows(rows, size.lengths, size.continues)
        continues, outer_lengths = (
            inputs.layout_sizes[group.chain[1]].continues,
            get_outer_lengths(inputs.layout_sizes, group),
        )
        return Value.from_rows(rows, size.lengths, continues, outer_lengths=outer_lengths)


def _get_stage_carries(memo: Memo) -> Carries:
    return cast(Carries, memo.get(_STAGE_CARRIES, {}))


def _convert_to_csr(sparse: Sparse) -> SparseRows:
    is_used = sparse.values != 0
    indptr = np.concatenate([[0], is_used.sum(-1).ravel().cumsum()])
    vectors = SparseRows(indptr, sparse.indices[is_used], sparse.values[is_used], (len(indptr) - 1, sparse.dim))
    return vectors.reshape(sparse.shape)
