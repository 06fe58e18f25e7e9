"""Models that CNTK 2.7 saves with `save_as_legacy_model`. This file keeps to Python 3.6."""

import numpy as np

import cntk as C
from tests.formats import catalogue
from tests.formats.catalogue import S, static, steps, weights


def create_unary_ops():
    names = "negate exp log sqrt floor abs reciprocal softmax hardmax sin cos stop_gradient sigmoid sinh cosh asin acos"
    x = static((2, 3), "positive")
    return [getattr(C, name)(x) for name in names.split()]


def create_binary_ops():
    x, y = static((2, 3)), static(3, "y")
    names = "minus log_add_exp equal not_equal less less_equal greater greater_equal"
    return [getattr(C, name)(x, y) for name in names.split()] + [
        C.clip(x, -0.5, 0.3),
        C.element_select(C.less(x, 0), y, 2),
        C.times_transpose(y, weights(5, 3)),
        C.times(x, weights(2, 3, 2, 2, name="outer"), 2),
        C.cosine_distance_with_negative_samples(y, y * y, 1, 2),
    ]


def create_shaping_ops():
    x = static((2, 3, 4))
    return [
        C.reshape(x, (-1, 2)),
        C.reshape(x, (12,), 1, 3),
        C.transpose(x, (1, 2, 0)),
        C.swapaxes(x, 0, -1),
        C.slice(x, [0, -1], [0, 1], [1, 4], [1, 2]),
        C.splice(x, x, axis=-4),
        C.crop_manual(x, x[:, :2, :3], 1, 0),
    ]


def create_reductions():
    x = static((2, 3, 4))
    outputs = [getattr(C, "reduce_" + name)(x, 1) for name in "sum mean max min prod log_sum_exp".split()]
    axes = ([0, 2], C.Axis.default_batch_axis(), C.Axis.all_axes())
    return outputs + [C.reduce_mean(x, axis) for axis in axes] + [C.argmax(x, 0), C.reduce_sum(x, 0, keepdims=False)]


def create_convolutions():
    x = static((4, 5, 5))
    pooled = C.pooling(x, C.MAX_POOLING, (2, 2), (2, 2))
    return [
        C.convolution(weights(2, 3, 3), static((4, 4), "gray"), reduction_rank=0),
        C.unpooling(pooled, x, C.MAX_UNPOOLING, (2, 2), (2, 2)),
        C.pooling(x, C.AVG_POOLING, (3, 3), (2, 2), [True], include_pad=True),
        C.pooling(x, C.MAX_POOLING, (2, 2), (2, 2), ceil_out_dim=True),
        C.roipooling(x, static((1, 4), "region"), C.MAX_POOLING, (2, 1), 1.0),
    ]


def create_sequence_ops():
    x, start = steps(2), static(2, "start")
    return [S.future_value(x, start), S.first(x), S.last(x), S.slice(x, 1, 0), x - S.broadcast_as(start, x)]


def create_attribute_ops():
    """Ops whose values CNTK computes only on a GPU, in training or at random. Only their attributes are compared."""
    x = steps(3)
    return [
        C.optimized_rnnstack(x, C.parameter((-1, 2)), 2, 1, True, "gru", name="stack"),
        C.forward_backward(C.labels_to_graph(x), x, 2, 4, name="loss"),
        C.random_sample(C.parameter(3), 2, False, seed=5, name="sample"),
    ]


MODELS = {
    name: catalogue.MODELS[name]
    for name in """
        perceptron double_precision shared_layer tagger lstm_with_all_options bidirectional_gru stacked_rnn
        encoder_decoder handwritten_loop sequence_selection summed_product convolutional convolution_ranks
        transposed_convolutions structured_losses
    """.split()
}
for _create in (
    create_unary_ops,
    create_binary_ops,
    create_shaping_ops,
    create_reductions,
    create_convolutions,
    create_sequence_ops,
):
    MODELS[_create.__name__.replace("create_", "")] = _create


def build_model(create_outputs):
    """Loading sorts the outputs, so each gets a node with a unique name."""
    outputs = C.combine(create_outputs()).outputs
    model = C.combine([C.negate(output, name=f"output{index:02}") for index, output in enumerate(outputs)])
    catalogue.randomize_values(model)
    return model


def evaluate_outputs(model):
    """The value of each output, by its name."""
    computed = C.combine([output for output in model.outputs if output.is_output])
    values = dict(zip([output.name for output in computed.outputs], catalogue.evaluate(computed)))  # noqa: B905
    values.update({output.name: output.as_constant().value.tolist() for output in model.outputs if output.is_constant})
    return values


def train_classifier(model):
    """The loss, the metric and the sample count of three training steps on a loaded model's own criteria."""
    scores, loss, metric = (C.combine([model.find_by_name(name)]) for name in ("z", "ce", "errs"))
    trainer = C.Trainer(scores, (loss, metric), [C.sgd(scores.parameters, C.learning_parameter_schedule(0.01))])
    history = []
    for _ in range(3):
        trainer.train_minibatch({argument: [np.concatenate(catalogue.feed(argument))] for argument in loss.arguments})
        history.append(
            [
                trainer.previous_minibatch_loss_average,
                trainer.previous_minibatch_evaluation_average,
                trainer.previous_minibatch_sample_count,
            ]
        )
    return history
