"""`sequence.attention` as two matmuls. Its own formula would repeat all keys and values for each query."""

from __future__ import annotations

import numpy as np

from cntk_layers.formats.onnx.exporting.builder import Builder
from cntk_layers.formats.onnx.exporting.instructions import converts
from cntk_layers.formats.onnx.exporting.nodes import Operand
from cntk_layers.formats.onnx.exporting.tensors import Tensor

# Between [batch, steps, heads, size] and [batch, heads, steps, size].
_SWAP_STEPS_AND_HEADS = [0, 2, 1, 3]


@converts("FusedAttention")
def _convert_attention(
    builder: Builder, query: Tensor, key: Tensor, value: Tensor, *, causal: bool, window: int | None
) -> Tensor:
    key_layout, is_sequence = builder.get_layout(key.variable), query.variable.has_sequence_axis()

    def repeat_heads(x: Operand) -> Operand:
        group_size = query.shape[0] // key.shape[0]
        return x if group_size == 1 else builder.Gather(x, np.arange(query.shape[0]) // group_size, axis=2)

    queries = builder.Transpose(builder.set_ranks(builder.broadcast(query), 2, 2), perm=_SWAP_STEPS_AND_HEADS)
    logits = builder.MatMul(queries, builder.Transpose(repeat_heads(builder.broadcast(key)), perm=[0, 2, 3, 1]))
    is_visible = builder.Unsqueeze(key_layout.mask, [1, 2])
    if causal or window:
        query_steps = builder.Unsqueeze(builder.make_step_indices(builder.get_layout(query.variable).width), [2])
        distances = builder.Sub(query_steps, builder.make_step_indices(key_layout.width))
        if causal:
            is_visible = builder.And(is_visible, builder.GreaterOrEqual(distances, 0))
        if window:
            is_visible = builder.And(is_visible, builder.Less(builder.Abs(distances), window))
    weights = builder.Softmax(builder.Where(is_visible, logits, float(np.finfo(builder.dtype).min)), axis=-1)
    values = repeat_heads(builder.resize_steps(builder.fill_padding(value), 4, key_layout.width))
    means = builder.MatMul(weights, builder.Transpose(values, perm=_SWAP_STEPS_AND_HEADS))
    means = builder.Transpose(means, perm=_SWAP_STEPS_AND_HEADS)
    return builder.make_output(means if is_sequence else builder.Squeeze(means, [1]))
