"""The mistakes that new users make most: each gets a short error that says where it is and how to fix it."""

import numpy as np
import pytest

import cntk as C
from cntk.layers import LSTM, Convolution2D, Dense, Recurrence

pixels, label = C.input_variable(3, name="pixels"), C.input_variable(2, name="label")
words = C.sequence.input_variable(3, name="words")
model = Dense(2, name="scores")(pixels)


def zeros(*shape):
    return np.zeros(shape, np.float32)


def train(feed):
    C.Trainer(model, C.cross_entropy_with_softmax(model, label), C.sgd(model.parameters, 0.1)).train_minibatch(feed)


def read(**streams):
    with open("digits.ctf", "w") as file:
        file.write("|pixels 1 2 3 |label 0:1\n" * 3)
    C.io.MinibatchSource(C.io.CTFDeserializer("digits.ctf", C.io.StreamDefs(**streams))).next_minibatch(2)


def reuse_a_layer_on_another_size():
    layer = Dense(2, name="shared")
    layer(pixels), layer(label)


def feed_unequal_lengths():
    replies = C.sequence.input_variable(3, name="replies")
    C.combine(words + 1, replies + 1).eval({words: [zeros(2, 3)], replies: [zeros(5, 3)]})


#: The mistake -> (a program that makes it, the words that locate it and that give the fix).
MISTAKES = {
    "channels last": (
        lambda: C.relu(C.input_variable((3, 8, 8), name="image")).eval(zeros(2, 8, 8, 3)),
        ["'image'", "(3, 8, 8)", "(2, 8, 8, 3)"],
    ),
    "no channel axis": (
        lambda: Convolution2D((3, 3), 4, name="edges")(C.input_variable((28, 28))),
        ["'edges'", "channel axis", "reduction_rank=0"],
    ),
    "recurrence without a sequence axis": (lambda: Recurrence(LSTM(4))(pixels), ["sequence.input_variable"]),
    "last step without a sequence axis": (lambda: C.sequence.last(pixels), ["'pixels'", "sequence.input_variable"]),
    "a cell without a loop": (lambda: LSTM(4)(words), ["LSTM", "Recurrence"]),
    "unequal lengths on one axis": (feed_unequal_lengths, ["'words'", "'replies'", "sequence_axis="]),
    "an unfed input": (lambda: train({pixels: zeros(4, 3)}), ["'label'", "add it to the dict"]),
    "class numbers as labels": (
        lambda: train({pixels: zeros(4, 3), label: np.array([0, 1, 1, 0])}),
        ["'label'", "one_hot"],
    ),
    "too few classes": (
        lambda: C.cross_entropy_with_softmax(model, C.input_variable(5)),
        ["'scores'", "(2,)", "(5,)", "one entry a class"],
    ),
    "a wrong stream name": (lambda: read(x=C.io.StreamDef("pixel", 3)), ["digits.ctf", "'pixel'", "pixels", "field"]),
    "a wrong stream size": (lambda: read(x=C.io.StreamDef("pixels", 4)), ["digits.ctf, line 1", "correct its shape"]),
    "a sparse stream read as dense": (lambda: read(y=C.io.StreamDef("label", 2)), ["line 1", "is_sparse=True"]),
    "a layer never applied": (lambda: Dense(2)(zeros(4, 3)), ["apply", "input_variable"]),
    "a layer reused on another size": (reuse_a_layer_on_another_size, ["'shared'", "make a new one"]),
    "an activation by name": (lambda: Dense(2, activation="relu"), ["'relu'", "C.relu"]),
    "a learner given the model": (lambda: C.sgd(model, 0.1), [".parameters"]),
    "a clone fed through the old inputs": (
        lambda: model.clone("share").eval({pixels: zeros(4, 3)}),
        ["'pixels'", ".arguments"],
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_error_is_short_and_names_the_fix(mistake, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program, phrases = MISTAKES[mistake]
    with pytest.raises((ValueError, TypeError, RuntimeError)) as raised:
        program()
    message = str(raised.value)
    assert [phrase for phrase in phrases if phrase not in message] == [], message
    assert len(message.splitlines()) <= 4 and len(message) < 500


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("Embedding", (890, 16)), ("Dense", (784, 10)), ("LayerNormalization", (512,)), ("BatchNormalization", (64,))],
)
def test_an_input_size_is_refused(kind, sizes):
    with pytest.raises(TypeError, match=f"{kind} takes no input size: it is inferred"):
        getattr(C.layers, kind)(*sizes)


def test_an_integer_initial_value_may_be_passed_by_keyword():
    assert C.layers.Embedding(2, init=16)(C.input_variable(1)).E.value.tolist() == [[16, 16]]
