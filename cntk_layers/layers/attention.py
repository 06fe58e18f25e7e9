"""Additive attention, for a decoder that looks at an encoder's steps."""

from __future__ import annotations

from typing import Any

from cntk_layers import ops
from cntk_layers.graph import Function, glorot_uniform
from cntk_layers.graph.type_aliases import InitializerLike
from cntk_layers.layers.blocks import Label, Stabilizer, _inject_name
from cntk_layers.layers.factory import Default, layer
from cntk_layers.layers.linear import Dense
from cntk_layers.layers.windows import PastValueWindow
from cntk_layers.ops import sequence
from cntk_layers.ops.sequence.dot_attention import EXCLUDED

_WINDOW_PADDING_LOGIT = -50


@layer
def AttentionModel(
    attention_dim: int,
    attention_span: int | None = None,
    attention_axis: int | None = None,
    init: InitializerLike = Default(glorot_uniform()),
    go_backwards: bool = Default(False),
    enable_self_stabilization: bool = Default(True),
    name: str = "",
) -> Function:
    """Additive attention: a weighted mean of an encoder's steps, for each step of a decoder.

    The weights are `softmax(tanh(encoder @ W1 + decoder @ W2) @ v)`, and a model shows them as `attention_weights`.

    Args:
        attention_dim: The size to which `W1` and `W2` project.
        attention_span: The size of a `PastValueWindow` of the encoder to attend to. With None, the whole sequence.
        attention_axis: The static axis of that window. Give it together with `attention_span`.
        init: The initial weights: an initializer, a number or an array.
        go_backwards: Whether the window holds the first steps rather than the last.
        enable_self_stabilization: Whether the output and the input of each projection pass through a `Stabilizer`.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function (encoder sequence, decoder state) whose output has the encoder's sample shape and the decoder's
        dynamic axes. With a window, it also keeps `attention_axis`, with size 1.

    Example:
        >>> encoded = C.sequence.input_variable(5, sequence_axis=C.Axis("source"))
        >>> context = C.layers.AttentionModel(8)(encoded, C.sequence.input_variable(3))
        >>> context.shape, context.dynamic_axes[1]
        ((5,), Axis('defaultDynamicAxis'))
    """
    if (attention_span is None) != (attention_axis is None):
        raise ValueError("give both attention_span and attention_axis, or neither to attend to the whole sequence")
    if attention_span is not None and attention_span < 1:
        raise ValueError(f"attention_span must be at least 1, got {attention_span}")

    def create_projection(size: int) -> Function:
        stabilize = Stabilizer(enable_self_stabilization=enable_self_stabilization)
        return stabilize >> Dense(size, init=init, input_rank=1, bias=False)

    project_encoder, project_decoder, score = map(create_projection, (attention_dim, attention_dim, 1))
    stabilize_output = Stabilizer(enable_self_stabilization=enable_self_stabilization)
    label = Label("attention_weights")

    def compute_logits(keys: Any, decoder_state: Any) -> Function:
        return score(ops.tanh(project_decoder(decoder_state) + sequence.broadcast_as(keys, decoder_state)))

    def attend_to_sequence(encoder_hidden_state: Any, decoder_hidden_state: Any) -> Function:
        values, mask = sequence.unpack(encoder_hidden_state, 0).outputs
        keys = sequence.unpack(project_encoder(encoder_hidden_state), 0, no_mask_output=True)
        is_valid = sequence.broadcast_as(ops.reshape(mask, (1,), 1), decoder_hidden_state)
        masked = ops.element_select(is_valid, compute_logits(keys, decoder_hidden_state), EXCLUDED)
        weights = label(ops.softmax(masked, axis=0))
        return stabilize_output(ops.reshape(ops.reduce_sum(weights * values, axis=0), (), 0, 1))

    def attend_to_window(h_enc: Any, h_dec: Any) -> Function:
        assert attention_span is not None and attention_axis is not None
        values, is_valid = PastValueWindow(attention_span, attention_axis, go_backwards)(h_enc).outputs
        masked = compute_logits(project_encoder(values), h_dec) + (1 - is_valid) * _WINDOW_PADDING_LOGIT
        weights = label(ops.softmax(masked, axis=attention_axis))
        return stabilize_output(ops.reduce_sum(values * weights, axis=attention_axis))

    return _inject_name(Function(attend_to_sequence if attention_span is None else attend_to_window), name)
