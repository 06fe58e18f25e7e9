"""A trainer whose checkpoints are kept as fixtures. This runs on CNTK 2.7 (Python 3.6) too."""

import numpy as np

import cntk as C


def make_trainer():
    x, y = C.sequence.input_variable(3, name="x"), C.input_variable(2, name="y")
    encoder, output = C.layers.Fold(C.layers.LSTM(2), name="encoder"), C.layers.Dense(2, name="output")
    normalize = C.layers.BatchNormalization(name="normalize")
    z = output(normalize(encoder(x)))
    rates = C.learning_parameter_schedule([0.2, 0.1, 0.05], epoch_size=8)
    learners = [
        C.adam(encoder.parameters, rates, 0.9),
        C.rmsprop(normalize.parameters, rates, 0.9, 1.2, 0.7, 10, 0.01),
        C.momentum_sgd(output.parameters, rates, 0.9),
    ]
    return C.Trainer(z, (C.cross_entropy_with_softmax(z, y), C.classification_error(z, y)), learners)


def train(trainer, steps):
    """Returns the weights and statistics afterwards."""
    x, y = trainer.loss_function.arguments
    for step in steps:
        random = np.random.RandomState(step)
        sequences = [random.randn(length, 3).astype(np.float32) for length in (3, 1, 2, 2)]
        trainer.train_minibatch({x: sequences, y: np.eye(2, dtype=np.float32)[[0, 1, 1, 0]]})
    cells = [*trainer.model.parameters, trainer.model.find_by_name("aggregate_mean", -1)]
    return np.concatenate([cell.value.ravel() for cell in cells])
