"""An embedded language for vectorized loops. Running a Python function with a `FunctionBuilder` emits LLVM IR."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

from llvmlite import binding, ir

INDEX, INT32, FLOAT, POINTER, VOID = ir.IntType(64), ir.IntType(32), ir.FloatType(), ir.PointerType(), ir.VoidType()
_FLOAT_BYTES = 4

#: An integer that is known either at run time or when the code is generated.
type Index = Value | int
type _BinaryOperator = Callable[[Value, Value | float], Value]


def _define_arithmetic(integer_instruction: str, float_instruction: str = "") -> _BinaryOperator:
    def apply_instruction(self: Value, other: Value | float) -> Value:
        instruction = getattr(self.llvm, float_instruction if self.is_float else integer_instruction)
        return Value(self.llvm, instruction(self.ir, self.coerce(other).ir))

    return apply_instruction


def _define_comparison(predicate: str) -> _BinaryOperator:
    def compare(self: Value, other: Value | float) -> Value:
        instruction = self.llvm.fcmp_ordered if self.is_float else self.llvm.icmp_signed
        return Value(self.llvm, instruction(predicate, self.ir, self.coerce(other).ir))

    return compare


@dataclasses.dataclass(eq=False)
class Value:
    """An integer, a condition or a vector. Operators accept Python numbers as the other operand."""

    llvm: ir.IRBuilder
    ir: ir.Value

    @property
    def is_float(self) -> bool:
        return getattr(self.ir.type, "element", self.ir.type) == FLOAT

    def coerce(self, other: Value | float) -> Value:
        """Convert a Python number to a constant of this value's type."""
        return other if isinstance(other, Value) else Value(self.llvm, ir.Constant(self.ir.type, other))

    __add__ = __radd__ = _define_arithmetic("add", "fadd")
    __mul__ = __rmul__ = _define_arithmetic("mul", "fmul")
    __sub__ = _define_arithmetic("sub", "fsub")
    __truediv__ = _define_arithmetic("", "fdiv")
    # Integer division and shifts are unsigned; comparisons are signed.
    __floordiv__ = _define_arithmetic("udiv")
    __mod__ = _define_arithmetic("urem")
    __rshift__ = _define_arithmetic("lshr")
    __lshift__ = _define_arithmetic("shl")
    __and__ = _define_arithmetic("and_")
    __or__ = _define_arithmetic("or_")
    __xor__ = _define_arithmetic("xor")
    __lt__ = _define_comparison("<")
    __le__ = _define_comparison("<=")
    __gt__ = _define_comparison(">")
    __ge__ = _define_comparison(">=")
    equals = _define_comparison("==")

    def __rsub__(self, other: float) -> Value:
        return self.coerce(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.coerce(other) / self

    def __divmod__(self, other: Index) -> tuple[Value, Value]:
        return self // other, self % other

    def __invert__(self) -> Value:
        return Value(self.llvm, self.llvm.not_(self.ir))

    def bitcast_to_integers(self, bit_width: int) -> Value:
        """Reinterpret a vector of floats as a vector of integers of `bit_width` bits."""
        vector_type = ir.VectorType(ir.IntType(bit_width), self.ir.type.count * 32 // bit_width)
        return Value(self.llvm, self.llvm.bitcast(self.ir, vector_type))

    def bitcast_to_floats(self) -> Value:
        vector_type = ir.VectorType(FLOAT, self.ir.type.count * self.ir.type.element.width // 32)
        return Value(self.llvm, self.llvm.bitcast(self.ir, vector_type))

    def convert_to_floats(self) -> Value:
        return Value(self.llvm, self.llvm.sitofp(self.ir, ir.VectorType(FLOAT, self.ir.type.count)))

    def call_intrinsic(self, name: str, *others: Value | float) -> Value:
        """Call the LLVM intrinsic `name`, whose operands and result all have this vector's type."""
        vector_type = self.ir.type
        symbol = f"llvm.{name}.v{vector_type.count}{vector_type.element.intrinsic_name}"
        operands = [self.ir, *(self.coerce(other).ir for other in others)]
        return Value(self.llvm, _call_symbol(self.llvm, symbol, vector_type, operands))

    def multiply_add(self, factor: Value | float, addend: Value | float) -> Value:
        """`self * factor + addend`, rounded once."""
        return self.call_intrinsic("fma", factor, addend)


def _call_symbol(llvm: ir.IRBuilder, symbol: str, result_type: ir.Type, operands: Sequence[ir.Value]) -> ir.Value:
    function = llvm.module.globals.get(symbol)
    if function is None:
        function = ir.Function(llvm.module, ir.FunctionType(result_type, [x.type for x in operands]), symbol)
    return llvm.call(function, operands)


@dataclasses.dataclass(eq=False)
class Pointer:
    """The address of a 4-byte element. Offsets count elements. Indexing loads or stores the vector at an offset."""

    builder: FunctionBuilder
    ir: ir.Value

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        builder = self.builder
        return Pointer(builder, builder.llvm.gep(self.ir, [builder.make_index(offset).ir], source_etype=FLOAT))

    def __getitem__(self, offset: Index) -> Value:
        return self.builder.wrap_value(self._load(offset, self.builder.vector_type))

    def __setitem__(self, offset: Index, vector: Value) -> None:
        self._store(offset, vector.ir)

    def _load(self, offset: Index, result_type: ir.Type) -> ir.Value:
        return self.builder.llvm.load((self + offset).ir, typ=result_type, align=_FLOAT_BYTES)

    def _store(self, offset: Index, value: ir.Value) -> None:
        self.builder.llvm.store(value, (self + offset).ir, align=_FLOAT_BYTES)

    def load_int32(self, offset: Index) -> Value:
        return self.builder.wrap_value(self.builder.llvm.sext(self._load(offset, INT32), INDEX))

    def load_broadcast(self, offset: Index) -> Value:
        """Load one element into every element of a vector."""
        return self.builder.wrap_value(self.builder.splat_scalar(self._load(offset, FLOAT)))

    def load_prefix(self, count: Value) -> Value:
        """Load at most `count` elements and zero the rest of the vector. No other memory is accessed."""
        builder = self.builder
        operands = self.ir, INT32(_FLOAT_BYTES), builder.make_prefix_mask(count).ir, builder.zero.ir
        symbol = f"llvm.masked.load.v{builder.vector_width}f32.p0"
        return builder.wrap_value(builder.call_symbol(symbol, builder.vector_type, *operands))

    def load_strided(self, stride: Index) -> Value:
        vector = self.builder.zero.ir
        for element in range(self.builder.vector_width):
            vector = self.builder.llvm.insert_element(vector, self._load(stride * element, FLOAT), INT32(element))
        return self.builder.wrap_value(vector)

    def store_strided(self, stride: Index, vector: Value) -> None:
        for element in range(self.builder.vector_width):
            self._store(stride * element, self.builder.llvm.extract_element(vector.ir, INT32(element)))

    def fill_zeros(self, count: Index) -> None:
        byte_count = self.builder.make_index(count * _FLOAT_BYTES)
        self.builder.call_symbol("memset", POINTER, self.ir, INT32(0), byte_count.ir)

    def fill_zero_vectors(self, count: int) -> None:
        """An inline `fill_zeros`. It writes whole vectors, so `count` is rounded up to the vector width."""
        if count > 0:
            with self.builder.for_chunks(count, self.builder.vector_width) as offset:
                self[offset] = self.builder.zero

    def copy_to(self, destination: Pointer, count: Index) -> None:
        byte_count = self.builder.make_index(count * _FLOAT_BYTES)
        self.builder.call_symbol("memcpy", POINTER, destination.ir, self.ir, byte_count.ir)

    def prefetch(self) -> None:
        """Start to load this cache line. The address need not be valid."""
        read_access, second_level_cache, data_cache = INT32(0), INT32(2), INT32(1)
        self.builder.call_symbol("llvm.prefetch.p0", VOID, self.ir, read_access, second_level_cache, data_cache)


class FunctionBuilder:
    """Emits the body of one LLVM function. Its vectors hold `vector_width` floats."""

    def __init__(self, function: ir.Function, vector_width: int) -> None:
        self.function = function
        self.llvm = ir.IRBuilder(function.append_basic_block())
        self.vector_width = vector_width

    def with_vector_width(self, vector_width: int) -> FunctionBuilder:
        """A builder that appends to the same function with vectors of another width."""
        builder = copy.copy(self)
        builder.vector_width = vector_width
        return builder

    @property
    def vector_type(self) -> ir.VectorType:
        return ir.VectorType(FLOAT, self.vector_width)

    @property
    def zero(self) -> Value:
        return self.wrap_value(self.vector_type(None))

    def wrap_value(self, value: ir.Value) -> Value:
        return Value(self.llvm, value)

    def rebind_pointer(self, pointer: Pointer) -> Pointer:
        """The same address, accessed with this builder's vector width."""
        return Pointer(self, pointer.ir)

    def make_constant(self, number: float) -> Value:
        """A vector that holds `number` in every element."""
        return self.wrap_value(self.vector_type(float(number)))

    def make_index(self, index: Index) -> Value:
        return index if isinstance(index, Value) else self.wrap_value(INDEX(index))

    def make_prefix_mask(self, count: Value) -> Value:
        """A vector of conditions that is true for the first `count` elements."""
        element_indices = _make_index_vector(range(self.vector_width))
        limit = self.splat_scalar(self.llvm.trunc(count.ir, INT32))
        return self.wrap_value(self.llvm.icmp_signed("<", element_indices, limit))

    def select[T: (Value, Pointer)](self, condition: Value, on_true: T, on_false: T) -> T:
        return dataclasses.replace(on_true, ir=self.llvm.select(condition.ir, on_true.ir, on_false.ir))

    def clip(self, value: Value, minimum: Value | float, maximum: Value | float) -> Value:
        """Limit integers or floats to a range. NaN stays NaN."""
        value = self.select(value < minimum, value.coerce(minimum), value)
        return self.select(value > maximum, value.coerce(maximum), value)

    def apply_relu(self, vector: Value) -> Value:
        return self.select(vector < 0.0, self.zero, vector)

    def splat_scalar(self, scalar: ir.Value) -> ir.Value:
        undefined = ir.Constant(ir.VectorType(scalar.type, self.vector_width), ir.Undefined)
        vector = self.llvm.insert_element(undefined, scalar, INT32(0))
        return self.llvm.shuffle_vector(vector, undefined, ir.VectorType(INT32, self.vector_width)(None))

    def extract_first_element(self, vector: Value) -> Value:
        return self.wrap_value(self.llvm.extract_element(vector.ir, INT32(0)))

    def broadcast_first_element(self, vector: Value) -> Value:
        return self.wrap_value(self.splat_scalar(self.extract_first_element(vector).ir))

    def broadcast_index(self, index: Value) -> Value:
        """A vector that holds an integer, converted to a float, in every element."""
        return self.wrap_value(self.splat_scalar(self.llvm.sitofp(index.ir, FLOAT)))

    def _shuffle_vectors(self, first: Value, second: Value, indices: Sequence[int]) -> Value:
        return self.wrap_value(self.llvm.shuffle_vector(first.ir, second.ir, _make_index_vector(indices)))

    def transpose_vectors(self, rows: Sequence[Value]) -> list[Value]:
        """Transpose a square matrix of vectors. Each round swaps off-diagonal blocks of half the previous size."""
        width, vectors = self.vector_width, list(rows)
        block_size = width // 2
        while block_size:
            indices = [width + index - block_size if index & block_size else index for index in range(width)]
            for row in (row for row in range(width) if not row & block_size):
                pair = vectors[row], vectors[row + block_size]
                for shift in (0, block_size):
                    vectors[row + shift] = self._shuffle_vectors(*pair, [index + shift for index in indices])
            block_size //= 2
        return vectors

    def reduce_vector(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce a vector whose width is a power of two to a vector of width 1."""
        while half := vector.ir.type.count // 2:
            low, high = (self._shuffle_vectors(vector, vector, range(start, start + half)) for start in (0, half))
            vector = combine(low, high)
        return vector

    def pin_in_register(self, vector: Value) -> Value:
        """Return `vector`, which is then computed before any later load. This emits no instruction.

        In an unrolled loop, LLVM would issue the loads of all iterations first, and spill the registers that they fill.
        """
        # LLVM aborts on a constraint for a vector that is not exactly one register.
        if vector.ir.type.count not in _list_register_widths():
            return vector
        signature = ir.FunctionType(vector.ir.type, [vector.ir.type])
        return self.wrap_value(self.llvm.asm(signature, "", "=v,0,~{memory}", [vector.ir], side_effect=True))

    def call_symbol(self, symbol: str, result_type: ir.Type, *operands: ir.Value) -> ir.Value:
        """Call a C library function, an LLVM intrinsic or a function of an earlier module."""
        return _call_symbol(self.llvm, symbol, result_type, operands)

    @contextlib.contextmanager
    def if_then(self, condition: Value) -> Iterator[None]:
        with self.llvm.if_then(condition.ir):
            yield

    @contextlib.contextmanager
    def for_range(self, count: Index, carry: list[Value] | None = None) -> Iterator[Value]:
        """Emit a loop over `range(count)` and yield its index. A `count` that is an int must be at least 1.

        The body reads and replaces the items of `carry`. After the loop, they are the final values.
        """
        if isinstance(count, int) and count == 1:
            yield self.make_index(0)
            return
        carry = [] if carry is None else carry
        llvm, entry_block = self.llvm, self.llvm.block
        body_block, exit_block = llvm.append_basic_block(), llvm.append_basic_block()
        if isinstance(count, int):
            llvm.branch(body_block)
        else:
            llvm.cbranch((count > 0).ir, body_block, exit_block)

        llvm.position_at_end(body_block)
        initial_values = [self.make_index(0), *carry]
        phis = [self.wrap_value(llvm.phi(value.ir.type)) for value in initial_values]
        index, carry[:] = phis[0], phis[1:]
        yield index
        next_index, latch_block = index + 1, llvm.block

        def add_incoming(nodes: Sequence[Value], first_values: Sequence[Value], last_values: Sequence[Value]) -> None:
            for phi, first, last in zip(nodes, first_values, last_values, strict=True):
                phi.ir.add_incoming(first.ir, entry_block)
                phi.ir.add_incoming(last.ir, latch_block)

        add_incoming(phis, initial_values, [next_index, *carry])
        llvm.cbranch((next_index < count).ir, body_block, exit_block)
        llvm.position_at_end(exit_block)
        if not isinstance(count, int):
            final_values = [self.wrap_value(llvm.phi(value.ir.type)) for value in carry]
            add_incoming(final_values, initial_values[1:], carry)
            carry[:] = final_values

    @contextlib.contextmanager
    def for_chunks(self, stop: Index, step: int, carry: list[Value] | None = None) -> Iterator[Value]:
        """Like `for_range`, over `range(0, stop, step)`."""
        with self.for_range((stop + (step - 1)) // step, carry) as index:
            yield index * step


@functools.cache
def _list_register_widths() -> tuple[int, ...]:
    """The numbers of floats that this processor's vector registers hold."""
    return (4, 8, 16) if binding.get_host_cpu_features().get("avx512f") else (4, 8)


def _make_index_vector(indices: Sequence[int]) -> ir.Constant:
    return ir.VectorType(INT32, len(indices))(list(indices))
