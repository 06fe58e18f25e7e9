"""The work-stealing scheduler that runs a kernel's tasks on XLA's thread pool. All kernels share its machine code.

Each worker has a queue of tasks. A worker prefers the queue of the core that it runs on, whose cache holds the data
of the previous kernel. It claims only a task that can start, so a descheduled thread that waits blocks no other.
"""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator

from llvmlite import ir

from cntk_layers.kernels.cpu.codegen import xla_api
from cntk_layers.kernels.cpu.codegen.builder import INDEX, INT32, POINTER, VOID, FunctionBuilder, Index, Value
from cntk_layers.kernels.cpu.codegen.jit import define_function
from cntk_layers.kernels.cpu.codegen.symbols import make_symbol

#: (call frame) -> an error or null
HANDLER = ir.FunctionType(POINTER, [POINTER])

# The callbacks of a kernel. `buffers` is the array of the addresses of its operands and results.
#: (buffers, worker, queue, index) -> None
RUN_TASK = ir.FunctionType(VOID, [POINTER, INDEX, INDEX, INDEX])
#: (buffers) -> the number of entries in each queue
GET_QUEUE_LENGTH = ir.FunctionType(INDEX, [POINTER])
#: (index) -> the index before which all entries of all queues must have finished
GET_PHASE_START = ir.FunctionType(INDEX, [INDEX])

# (call frame, worker count, RUN_TASK, GET_QUEUE_LENGTH, GET_PHASE_START) -> null, as an FFI handler returns
_DISPATCH = ir.FunctionType(POINTER, [POINTER, INDEX, POINTER, GET_QUEUE_LENGTH.as_pointer(), POINTER])
_TAKES_JOB = ir.FunctionType(VOID, [POINTER])
_WORD_BYTES = 8
_SPINS_PER_YIELD = 64


class _Job(enum.IntEnum):
    """Word offsets within the state that the threads of one call share."""

    FINISHED_TASK_COUNT = 0
    STARTED_WORKER_COUNT = enum.auto()
    REFERENCE_COUNT = enum.auto()
    QUEUE_COUNT = enum.auto()
    QUEUE_LENGTH = enum.auto()
    BUFFERS = enum.auto()
    RUN_TASK = enum.auto()
    GET_PHASE_START = enum.auto()
    #: The start of an array with the index of the next unclaimed entry of each queue.
    QUEUE_HEADS = enum.auto()


class WordBuilder(FunctionBuilder):
    """Emits a function that accesses C structures as arrays of 8-byte words."""

    def __init__(self, module: ir.Module, name: str, signature: ir.FunctionType, vector_width: int = 1) -> None:
        super().__init__(ir.Function(module, signature, name), vector_width)
        self.function.linkage = "internal"

    def export_function(self) -> None:
        self.function.linkage = ""

    def get_word_address(self, structure: ir.Value, offset: Index) -> ir.Value:
        return self.llvm.gep(structure, [self.make_index(offset).ir], source_etype=INDEX)

    def load_pointer(self, structure: ir.Value, *offsets: Index) -> ir.Value:
        """Follow the pointer at each of `offsets` in turn."""
        for offset in offsets:
            structure = self.llvm.load(self.get_word_address(structure, offset), typ=POINTER)
        return structure

    def load_function(self, structure: ir.Value, offset: int, signature: ir.FunctionType) -> ir.Value:
        return self.llvm.load(self.get_word_address(structure, offset), typ=signature.as_pointer())

    def load_integer(self, structure: ir.Value, offset: int, integer_type: ir.IntType = INDEX) -> Value:
        return self.wrap_value(self.llvm.load(self.get_word_address(structure, offset), typ=integer_type))

    def load_atomic(self, structure: ir.Value, offset: Index) -> Value:
        address = self.get_word_address(structure, offset)
        return self.wrap_value(self.llvm.load_atomic(address, "acquire", _WORD_BYTES, typ=INDEX))

    def store_word(self, structure: ir.Value, offset: Index, word: ir.Value) -> None:
        self.llvm.store(word, self.get_word_address(structure, offset))

    def add_atomic(self, structure: ir.Value, offset: int, increment: int) -> Value:
        """Add to a counter and return its previous value."""
        address = self.get_word_address(structure, offset)
        return self.wrap_value(self.llvm.atomic_rmw("add", address, INDEX(increment), "acq_rel"))

    def allocate_on_stack(self, word_count: Index) -> ir.Value:
        address = self.llvm.alloca(INDEX, self.make_index(word_count).ir)
        address.type = POINTER
        return address

    def is_null(self, pointer: ir.Value) -> Value:
        return self.wrap_value(self.llvm.icmp_unsigned("==", pointer, POINTER(None)))

    @contextlib.contextmanager
    def repeat_block(self) -> Iterator[Callable[[], None]]:
        """Start a block, and yield a function that emits a jump back to its start."""
        block = self.llvm.append_basic_block()
        self.llvm.branch(block)
        self.llvm.position_at_end(block)
        yield functools.partial(self.llvm.branch, block)


def _wait_for_tasks(builder: WordBuilder, job: ir.Value, task_count: Value) -> None:
    """Spin until `task_count` tasks have finished, and yield the core at intervals."""
    llvm, entry_block = builder.llvm, builder.llvm.block
    with builder.repeat_block() as repeat:
        spin_count = builder.wrap_value(llvm.phi(INDEX))
        spin_count.ir.add_incoming(INDEX(1), entry_block)
        with builder.if_then(builder.load_atomic(job, _Job.FINISHED_TASK_COUNT) < task_count):
            builder.call_symbol("llvm.x86.sse2.pause", VOID)
            with builder.if_then((spin_count % _SPINS_PER_YIELD).equals(0)):
                builder.call_symbol("sched_yield", INT32)
            spin_count.ir.add_incoming((spin_count + 1).ir, llvm.block)
            repeat()


def _release_job(builder: WordBuilder, job: ir.Value) -> None:
    """The last reference frees the job, since a helper thread may start after the call has returned."""
    with builder.if_then(builder.add_atomic(job, _Job.REFERENCE_COUNT, -1).equals(1)):
        builder.call_symbol("free", VOID, job)


def _emit_worker(module: ir.Module) -> ir.Function:
    """A function that runs tasks of a job until all are claimed."""
    builder = WordBuilder(module, "run_worker", _TAKES_JOB)
    llvm, (job,) = builder.llvm, builder.function.args
    worker = builder.add_atomic(job, _Job.STARTED_WORKER_COUNT, 1)
    queue_count, queue_length = (builder.load_integer(job, field) for field in (_Job.QUEUE_COUNT, _Job.QUEUE_LENGTH))
    buffers = builder.load_pointer(job, _Job.BUFFERS)
    run_task = builder.load_function(job, _Job.RUN_TASK, RUN_TASK)
    get_phase_start = builder.load_function(job, _Job.GET_PHASE_START, GET_PHASE_START)
    home_queue = builder.wrap_value(llvm.zext(builder.call_symbol("sched_getcpu", INT32), INDEX)) % queue_count

    def count_prerequisites(index: Value) -> Value:
        return builder.wrap_value(llvm.call(get_phase_start, [index.ir])) * queue_count

    with builder.repeat_block() as repeat:
        finished_count = builder.load_atomic(job, _Job.FINISHED_TASK_COUNT)
        lowest_head = [queue_length]
        with builder.for_range(queue_count, lowest_head) as distance:
            queue = home_queue + distance
            queue = builder.select(queue < queue_count, queue, queue - queue_count)
            head = builder.load_atomic(job, queue + _Job.QUEUE_HEADS.value)
            with builder.if_then((head < queue_length) & (finished_count >= count_prerequisites(head))):
                address = builder.get_word_address(job, queue + _Job.QUEUE_HEADS.value)
                exchange = llvm.cmpxchg(address, head.ir, (head + 1).ir, "acq_rel", "acquire")
                with llvm.if_then(llvm.extract_value(exchange, 1)):
                    llvm.call(run_task, [buffers, worker.ir, queue.ir, head.ir])
                    builder.add_atomic(job, _Job.FINISHED_TASK_COUNT, 1)
                repeat()
            lowest_head[0] = builder.select(head < lowest_head[0], head, lowest_head[0])
        with builder.if_then(lowest_head[0] < queue_length):
            _wait_for_tasks(builder, job, count_prerequisites(lowest_head[0]))
            repeat()
    llvm.ret_void()
    return builder.function


def _emit_helper(module: ir.Module, run_worker: ir.Function) -> ir.Function:
    """The function that XLA's thread pool runs."""
    builder = WordBuilder(module, "run_helper", _TAKES_JOB)
    (job,) = builder.function.args
    builder.llvm.call(run_worker, [job])
    _release_job(builder, job)
    builder.llvm.ret_void()
    return builder.function


def _answer_metadata_request(builder: WordBuilder, frame: ir.Value) -> None:
    extension = builder.load_pointer(frame, xla_api.FRAME_EXTENSION)
    with builder.if_then(~builder.is_null(extension)):
        extension_type = builder.load_integer(extension, xla_api.EXTENSION_TYPE, INT32)
        with builder.if_then(extension_type.equals(xla_api.METADATA_REQUEST)):
            metadata = builder.load_pointer(extension, xla_api.EXTENSION_METADATA)
            for offset, word in enumerate(xla_api.get_metadata_words(), xla_api.METADATA_API_VERSION):
                builder.store_word(metadata, offset, INDEX(word))
            builder.llvm.ret(POINTER(None))


def _collect_buffers(builder: WordBuilder, frame: ir.Value) -> ir.Value:
    """An array on the stack with the data address of each operand, then of each result."""
    operand_count = builder.load_integer(frame, xla_api.FRAME_OPERAND_COUNT)
    result_count = builder.load_integer(frame, xla_api.FRAME_RESULT_COUNT)
    buffers = builder.allocate_on_stack(operand_count + result_count)

    def copy_addresses(field: int, count: Value, start: Index) -> None:
        with builder.for_range(count) as index:
            builder.store_word(buffers, index + start, builder.load_pointer(frame, field, index, xla_api.BUFFER_DATA))

    copy_addresses(xla_api.FRAME_OPERANDS, operand_count, 0)
    copy_addresses(xla_api.FRAME_RESULTS, result_count, operand_count)
    return buffers


def _schedule_helpers(builder: WordBuilder, frame: ir.Value, helper: ir.Function, job: ir.Value, count: Value) -> None:
    arguments = builder.allocate_on_stack(5)

    def call_api(entry: int, result_type: ir.Type, *fields: ir.Value) -> ir.Value:
        # Each API function takes one structure, which starts with its size in bytes and a null extension.
        for offset, word in enumerate([INDEX(_WORD_BYTES * (2 + len(fields))), INDEX(0), *fields]):
            builder.store_word(arguments, offset, word)
        api, signature = builder.load_pointer(frame, xla_api.FRAME_API), ir.FunctionType(result_type, [POINTER])
        return builder.llvm.call(builder.load_function(api, entry, signature), [arguments])

    with builder.for_range(count):
        error = call_api(xla_api.API_SCHEDULE, POINTER, builder.load_pointer(frame, xla_api.FRAME_CONTEXT), helper, job)
        with builder.if_then(~builder.is_null(error)):
            call_api(xla_api.API_ERROR_DESTROY, VOID, error)
            _release_job(builder, job)


def _emit_dispatcher(symbol: str, module: ir.Module) -> None:
    """The calling thread works too, and waits only for tasks that have started, so a busy pool cannot block it."""
    run_worker = _emit_worker(module)
    run_helper = _emit_helper(module, run_worker)
    builder = WordBuilder(module, symbol, _DISPATCH)
    builder.export_function()
    llvm, (frame, worker_count, run_task, get_queue_length, get_phase_start) = builder.llvm, builder.function.args
    _answer_metadata_request(builder, frame)
    buffers = _collect_buffers(builder, frame)
    queue_count = builder.wrap_value(worker_count)
    queue_length = builder.wrap_value(llvm.call(get_queue_length, [buffers]))

    # Helpers need a job on the heap. If there are none, or the allocation fails, this thread drains every queue.
    word_count, entry_block = queue_count + _Job.QUEUE_HEADS.value, llvm.block
    with builder.if_then(queue_count > 1):
        allocation, allocation_block = builder.call_symbol("malloc", POINTER, (word_count * _WORD_BYTES).ir), llvm.block
    heap_job = llvm.phi(POINTER)
    heap_job.add_incoming(POINTER(None), entry_block)
    heap_job.add_incoming(allocation, allocation_block)
    has_helpers = ~builder.is_null(heap_job)
    job = llvm.select(has_helpers.ir, heap_job, builder.allocate_on_stack(word_count))
    builder.call_symbol("memset", POINTER, job, INT32(0), (word_count * _WORD_BYTES).ir)
    for field, word in {
        _Job.REFERENCE_COUNT: worker_count,
        _Job.QUEUE_COUNT: worker_count,
        _Job.QUEUE_LENGTH: queue_length.ir,
        _Job.BUFFERS: buffers,
        _Job.RUN_TASK: run_task,
        _Job.GET_PHASE_START: get_phase_start,
    }.items():
        builder.store_word(job, field, word)

    with builder.if_then(has_helpers):
        _schedule_helpers(builder, frame, run_helper, job, queue_count - 1)
    llvm.call(run_worker, [job])
    with builder.if_then(has_helpers):
        _wait_for_tasks(builder, job, queue_length * queue_count)
        _release_job(builder, job)
    llvm.ret(POINTER(None))


def emit_dispatch(
    builder: FunctionBuilder,
    frame: ir.Value,
    worker_count: int,
    run_task: ir.Function,
    get_queue_length: ir.Function,
    get_phase_start: ir.Function,
) -> ir.Value:
    """Emit a call that serves XLA's call frame `frame` with a kernel's callbacks. Return the handler's result."""
    symbol = make_symbol("dispatch")
    define_function(symbol, functools.partial(_emit_dispatcher, symbol))
    callbacks = run_task, get_queue_length, get_phase_start
    return builder.call_symbol(symbol, POINTER, frame, INDEX(worker_count), *callbacks)
