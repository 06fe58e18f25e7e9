"""Node types that compute along the sequence axis."""

from __future__ import annotations

import dataclasses
import functools

from cntk_layers import ops
from cntk_layers.formats.v1.leaves import parse_sequence_axis
from cntk_layers.formats.v1.registry import Builder, NodeHeader, register_builder, register_node_type
from cntk_layers.formats.v1.stream import ByteStream
from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import Op
from cntk_layers.graph.types import Shape
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.sequence.delays import FUTURE_VALUE, PAST_VALUE
from cntk_layers.ops.sequence.selection import GATHER_PACKED, PACKED_INDEX, SCATTER_PACKED, WHERE

_DEFAULT_INITIAL_STATE = 0.1
_FORMER_RECURRENT_OPS = {"LSTM": "lstm", "GRU": "gru", "RNN_RELU": "rnnReLU", "RNN_TANH": "rnnTanh"}

register_builder("ReconcileDynamicAxis", "ReconcileMBLayout", operand_counts=(2,), build=ops.reconcile_dynamic_axes)
register_builder("PackedIndex", operand_counts=(2,), build=functools.partial(apply, PACKED_INDEX))
register_builder("GatherPacked", operand_counts=(2,), build=lambda indices, x: apply(GATHER_PACKED, x, indices))
register_builder("ScatterPacked", operand_counts=(3,), build=lambda *operands: apply(SCATTER_PACKED, *operands[::-1]))


@dataclasses.dataclass(frozen=True)
class DelayBuilder:
    """The builder of the only nodes that may close a loop."""

    op: Op
    offset: int
    #: The stored output shape, from which a loop's shapes are inferred. None if the file leaves it open.
    shape: Shape | None
    initial_state: float

    def __call__(self, x: Variable, initial_state: Variable | None = None) -> Function:
        return apply(self.op, x, self.initial_state if initial_state is None else initial_state, offset=self.offset)


def _read_delay(op: Op, stream: ByteStream, header: NodeHeader) -> Builder:
    offset = stream.read_i32()
    if offset < 1:
        raise ValueError(f"the time step must be at least 1, got {offset}")
    shape = stream.read_shape() if header.version >= 4 else (stream.read_items(stream.read_u64, 2)[0],)
    initial_state = stream.read_array(header.dtype, 1).item() if header.version >= 2 else _DEFAULT_INITIAL_STATE
    return DelayBuilder(op, offset, shape if shape and all(shape) else None, initial_state)


register_node_type("PastValue", "Delay", operand_counts=(1, 2))(functools.partial(_read_delay, PAST_VALUE))
register_node_type("FutureValue", operand_counts=(1, 2))(functools.partial(_read_delay, FUTURE_VALUE))


@register_node_type("Where", operand_counts=(1,))
def _read_where(stream: ByteStream, header: NodeHeader) -> Builder:
    new_axis = parse_sequence_axis(stream.read_string() if header.version >= 11 else "WhereNodeAxis")
    return functools.partial(apply, WHERE, new_axis=new_axis, length_rule=None)


@register_node_type("OptimizedRNNStack", "RNN", operand_counts=(2,))
def _read_rnn_stack(stream: ByteStream, header: NodeHeader) -> Builder:
    bidirectional, layer_count, hidden_size = stream.read_items(stream.read_u64, 3)
    recurrent_op = stream.read_string()
    recurrent_op = _FORMER_RECURRENT_OPS.get(recurrent_op, recurrent_op)
    if header.version >= 14:
        stream.read_i32()  # The axis of the recurrence.

    def build(*operands: Variable) -> Function:
        x, weights = operands[::-1] if header.version >= 14 else operands
        return ops.optimized_rnnstack(x, weights, hidden_size, layer_count, bool(bidirectional), recurrent_op)

    return build


@register_node_type("EditDistanceError", operand_counts=(2,))
def _read_edit_distance(stream: ByteStream, header: NodeHeader) -> Builder:
    substitution, deletion, insertion = stream.read_items(stream.read_f32, 3)
    squash_inputs, ignored_tokens = stream.read_bool(), stream.read_list(stream.read_u64)
    return lambda x, y: ops.edit_distance_error(x, y, substitution, deletion, insertion, squash_inputs, ignored_tokens)


@register_node_type("ForwardBackward", operand_counts=(2,))
def _read_forward_backward(stream: ByteStream, header: NodeHeader) -> Builder:
    delay_constraint, blank_token = stream.read_i32(), stream.read_u64()
    return lambda graph, features: ops.forward_backward(graph, features, blank_token, delay_constraint)
