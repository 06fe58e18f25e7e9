"""A user's program that passes `mypy --strict`. A name that resolves to `Any` fails its `assert_type`."""

from typing import assert_type

import numpy as np
from cntk_layers.io import MinibatchSource

import cntk as C
import cntk_layers
from cntk.layers import LSTM, Dense, Embedding, Recurrence, Sequential
from cntk.ops.functions import load_model


def create_model(tag_count: int) -> C.Function:
    with cntk_layers.layers.default_options(init=C.he_normal(), initial_state=0.1):
        return Sequential([Embedding(8), Recurrence(LSTM(8)), C.relu, Dense(tag_count, activation=None, name="tagger")])


def get_stream_count(source: MinibatchSource) -> int:
    return len(source.stream_infos())


words = assert_type(C.sequence.input_variable(5), C.Variable)
tags = assert_type(cntk_layers.sequence.input_variable(3), C.Variable)
model = assert_type(create_model(3)(words), C.Function)
assert_type(model.shape, tuple[int, ...])
assert_type(model.parameters[0], C.Parameter)
assert_type(C.tanh(2 * model - 1), C.Function)
assert_type(cntk_layers.layers.Convolution2D((3, 3), 4, pad=True), C.Function)

x = [np.eye(5, dtype=np.float32)[[0, 1, 2]], np.eye(5, dtype=np.float32)[[3, 4]]]
y = [np.eye(3, dtype=np.float32)[[0, 1, 2]], np.eye(3, dtype=np.float32)[[1, 0]]]
loss = assert_type(C.losses.cross_entropy_with_softmax(model, tags), C.Function)
learner = C.sgd(model.parameters, 0.1)
trainer = C.Trainer(model, (loss, C.classification_error(model, tags)), [learner])
assert_type(trainer.train_minibatch({words: x, tags: y}), bool)
assert_type(trainer.train_minibatch({words: x, tags: y}, outputs=[model])[0], bool)
assert_type(trainer.test_minibatch({words: C.Value.one_hot([[0, 1, 2], [3, 4]], 5), tags: y}), float)
assert_type(model.clone("freeze", {words: C.sequence.input_variable(5)}), C.Function)
assert_type(C.as_composite(model.find_by_name("tagger")), C.Function)

history = model.fit(x, y, loss=C.cross_entropy_with_softmax, optimizer=learner, epochs=2, verbose=0)
assert_type(history, C.FitHistory)
assert_type(model.evaluate(x, y, metrics=["accuracy"]), dict[str, float])
assert_type(model.eval_chunk(x)[1], C.StreamState)
model.save("tagger.model")
assert_type(C.Function.load("tagger.model"), C.Function)
print(len(load_model("tagger.model").predict(x)), len(model.eval({words: x})))
