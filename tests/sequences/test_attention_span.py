"""The shapes of decoders that use `attention_span`, as CNTK 2.7 infers them."""

import numpy as np
import pytest

import cntk_layers as C


def test_windowed_attention_decoder_keeps_leading_unit_axes():
    """Programs that pass `attention_span` index the decoder's output as [step, 0, 0, token]."""
    layers, token_count = C.layers, 5
    attention, cell, projection = layers.AttentionModel(3, 4, -3), layers.LSTM(6), layers.Dense(token_count)
    encoder = layers.Recurrence(layers.LSTM(6))

    @C.Function
    def decode(history, source):
        encoded = encoder(source)

        @C.Function
        def attend_and_step(h, c, x):
            return cell(h, c, C.splice(x, attention(encoded.outputs[0], h)))

        return projection(layers.Recurrence(attend_and_step)(history))

    @C.Function
    @layers.Signature(layers.SequenceOver[C.Axis("source")][layers.Tensor[token_count]])
    def decode_greedily(source):
        unfold = layers.UnfoldFrom(lambda history: decode(history, source) >> C.hardmax)
        return unfold(initial_state=C.constant(np.eye(token_count, dtype=np.float32)[0]), dynamic_axes_like=source)

    @C.Function
    @layers.Signature(
        layers.SequenceOver[C.Axis("source")][layers.Tensor[token_count]],
        layers.SequenceOver[C.Axis("target")][layers.Tensor[token_count]],
    )
    def decode_with_targets(source, target):
        return decode(target, source)

    assert (decode_with_targets.shape, decode_greedily.shape) == ((1, 1, token_count), (1, 1, token_count))


@pytest.mark.parametrize(("input_rank", "shape", "weight_shape"), [(None, (1, 1, 5), (6, 5)), (3, (5,), (1, 1, 6, 5))])
def test_input_rank_makes_dense_contract_the_unit_axes(input_rank, shape, weight_shape):
    attention, cell, projection = (
        C.layers.AttentionModel(3, 4, -3),
        C.layers.GRU(6),
        C.layers.Dense(5, input_rank=input_rank),
    )

    @C.Function
    def decode(history, source):
        return projection(C.layers.Recurrence(lambda h, x: cell(h, C.splice(x, attention(source, h))))(history))

    model = decode(C.sequence.input_variable(2), C.sequence.input_variable(2, sequence_axis=C.Axis("source")))
    assert (model.shape, projection.W.shape) == (shape, weight_shape)


def test_dense_contracts_unit_axes_that_a_recurrence_gets_from_its_input():
    projection = C.layers.Dense(5)
    model = (C.layers.Recurrence(C.layers.LSTM(4)) >> projection)(C.sequence.input_variable((1, 3)))
    assert (model.shape, projection.W.shape) == ((5,), (1, 4, 5))
