"""Graphs whose values and gradients are recorded from CNTK 2.7. This file must also run on its Python 3.6."""

import numpy as np

import cntk as C
from cntk import layers as L

S = C.sequence
LENGTHS, SOURCE_LENGTHS = (4, 3, 6), (2, 5, 3)


class Inputs:
    """Inputs with their data. Each use of a dense one is scaled by a new parameter, which shows its gradient."""

    def __init__(self, sparse=True):
        rng = np.random.RandomState(0)
        self.feeds = {}

        def sequences(name, arrays, axis=C.Axis.default_dynamic_axis()):
            variable = S.input_variable(arrays[0].shape[1:], sequence_axis=axis, name=name)
            self.feeds[variable] = [array.astype(np.float32) for array in arrays]
            return variable

        def items(name, array):
            variable = C.input_variable(np.shape(array)[1:], name=name)
            self.feeds[variable] = np.array(array, np.float32)
            return variable

        def one_hot(name, ids):
            variable = S.input_variable(4, is_sparse=sparse, name=name)
            dense = [np.eye(4, dtype=np.float32)[own] for own in ids]
            self.feeds[variable] = C.Value.one_hot(ids, 4) if sparse else dense
            return variable

        def marked(*texts):
            """A capital letter starts a label, and a small one goes on with it."""
            return [np.array([np.eye(4)["abcd".index(c.lower())] * (1 + c.isupper()) for c in text]) for text in texts]

        self._x = sequences("x", [rng.randn(n, 3) for n in LENGTHS])
        self._matrices = sequences("matrices", [rng.randn(n, 2, 3) for n in LENGTHS])
        self._source = sequences("source", [rng.randn(n, 3) for n in SOURCE_LENGTHS], C.Axis("source"))
        self._logits = sequences("logits", [rng.randn(n, 4) for n in LENGTHS])
        self._item = items("item", rng.randn(3, 3))
        self._table = items("table", rng.randn(3, 4, 2))
        self.sizes = items("sizes", [4, 1, 2])
        self.flags = sequences("flags", [np.array(c) for c in ([1, 0, 0, 1], [0, 2, 0], [0, 1, 1, 0, 3, 0])])
        self.tokens = one_hot("tokens", [[0, 1, 1, 3], [2, 2, 0], [3, 0, 1, 2, 2, 1]])
        self.marks = sequences("marks", marked("AaBb", "CCc", "BbAaaB"))
        self.guesses = sequences("guesses", marked("adab", "cdc", "dbcdaa"))
        self.gains = items("gains", [[7], [3], [3]])
        self.groups = items("groups", [[1], [1], [1]])

    def __getattr__(self, name):
        variable = self.__dict__["_" + name]
        return variable * C.parameter(variable.shape, name=name)


def hand_written_loop(v):
    declared = L.ForwardDeclaration()
    state = C.tanh(L.Dense(3)(S.past_value(declared, 0.5, 2)) + v.x)
    declared.resolve_to(state)
    return state


def three_states(a, b, c, x):
    return C.tanh(b + x), c * 0.5, C.sigmoid(a) - x


def with_defaults(v):
    with C.default_options(activation=C.softsign, bias=False, initial_state=0.3, go_backwards=True, use_peepholes=True):
        return L.Sequential([L.Dense(2), L.Recurrence(L.LSTM(2)), L.Delay(), L.Activation()])(v.x)


def seq2seq(span=None):
    """An encoder, and a decoder whose step attends to it, with nested `Function`s as CNTK programs write them."""
    embed, encode = L.Embedding(3), L.Recurrence(L.LSTM(2), return_full_state=True)
    attend = L.AttentionModel(3, span, span and -3, name="attention_model")
    cell, project = L.LSTM(2), L.Dense(4, input_rank=1)

    @C.Function
    def decode(history, source):
        encoded = encode(source)

        @C.Function
        def step(dh, dc, x):
            return cell(dh, dc, C.splice(x, attend(encoded.outputs[0], dh)))

        if span:
            return project(L.Recurrence(step)(embed(history)))
        return project(L.RecurrenceFrom(step)(*([S.last(state) for state in encoded.outputs] + [embed(history)])))

    return decode


def greedy_decoding(v):
    decode = seq2seq()

    @C.Function
    def translate(start, source):
        unfold = L.UnfoldFrom(
            lambda history: decode(history, source) >> C.softmax,
            until_predicate=lambda word: C.less(word[..., 3], 0.2),
            length_increase=1.5,
        )
        return unfold(initial_state=start, dynamic_axes_like=source)

    return translate(S.first(v.marks), v.source)


def ctc(delay):
    return lambda v: C.forward_backward(C.labels_to_graph(v.marks), v.logits, 3, delay)


def nce(v):
    weights, biases = C.parameter((4, C.InferredDimension), name="W"), C.parameter((4, 1), name="b")
    return C.nce_loss(weights, biases, v.x, v.tokens, np.array([1e-9, 1, 1e-9, 1e-9], np.float32), 3)


def hierarchical(v):
    label, groups, members = C.hierarchical_softmax_layer(v.item, v.gains, 8)
    return C.combine([label, groups, members[1]])


GROUPS = {
    "dense": {
        "dense": lambda v: L.Dense((2, 2), C.tanh, name="d")(v.matrices),
        "input_rank": lambda v: L.Dense(2, input_rank=1, bias=False)(v.matrices),
        "map_rank": lambda v: L.Dense(2, map_rank=1)(v.matrices),
        "embedding": lambda v: L.Embedding(2)(v.tokens),
        "fixed_embedding": lambda v: (
            L.Embedding(weights=np.arange(8, dtype=np.float32).reshape(4, 2))(v.tokens) * v.x[0]
        ),
        "stabilizer": lambda v: L.Stabilizer(2, name="s")(v.item),
        "tuples": lambda v: L.Sequential([L.Dense(2), (L.Dense(2), L.identity), (C.tanh, L.Dense(1)), C.splice])(
            v.item
        ),
        "for": lambda v: L.For(range(2), lambda n: [L.Dense(n + 1), L.Label("l"), C.tanh], name="f")(v.item),
        "clique": lambda v: L.SequentialClique([L.Dense(3), C.tanh, L.Dense(3)])(v.item),
        "resnet": lambda v: L.ResNetBlock(L.Dense(3), name="r")(v.item),
    },
    "cells": {
        "lstm": lambda v: L.Recurrence(L.LSTM(2), return_full_state=True)(v.x),
        "gru": lambda v: L.Fold(L.GRU(2), go_backwards=True, initial_state=0.5, name="fold")(v.x),
        "rnn": lambda v: L.RecurrenceFrom(L.RNNStep(3))(v.item, v.x),
    },
    "cell_options": {
        "lstm": lambda v: L.Recurrence(L.LSTM(2, 3, use_peepholes=True, enable_self_stabilization=True))(v.x),
        "gru": lambda v: L.Recurrence(L.GRU(2, 2, C.relu, enable_self_stabilization=True))(v.x),
        "rnn": lambda v: L.Recurrence(L.RNNStep(2, 3, C.tanh, enable_self_stabilization=True))(v.x),
        "mapped": lambda v: L.Recurrence(L.LSTM(2))(v.matrices),
        "defaults": with_defaults,
    },
    "loops": {
        "by_hand": hand_written_loop,
        "three_states": lambda v: L.Fold(three_states, initial_state=(1, 2, C.parameter(3)), return_full_state=True)(
            v.x
        ),
        "scalars": lambda v: L.Recurrence(C.element_max)(C.reduce_sum(v.x)),
        "from_items": lambda v: L.RecurrenceFrom(lambda h, x: x - h, go_backwards=True)(v.item, v.x),
        "unfold": lambda v: L.UnfoldFrom(lambda s: (s * 2, C.tanh(s + 1)), length_increase=0.6)(v.item, v.flags),
    },
    "windows": {
        "delay": lambda v: L.Delay(-2, 0.5)(v.x),
        "prefix": lambda v: S.past_value(v.x, v.source, 2) + S.future_value(v.x, v.source, 2),
        "widened": lambda v: S.past_value(v.x[0], v.item),
        "window": lambda v: L.PastValueWindow(4, -3)(v.x),
        "backwards": lambda v: L.PastValueWindow(4, -2, go_backwards=True)(v.x),
        "edges": lambda v: S.is_first(v.x) * v.x + S.is_last(v.flags),
    },
    "selection": {
        "reductions": lambda v: C.splice(S.first(v.x), S.last(v.x), S.reduce_sum(v.x), S.reduce_max(v.x)),
        "tied_maxima": lambda v: S.reduce_max(v.marks * C.parameter(4)),
        "softmax": lambda v: S.softmax(v.matrices),
        "slices": lambda v: S.slice(v.x, 1, 0) * S.slice(v.x, 0, -1),
        "fixed_slices": lambda v: S.slice(v.x, -9, -1),
        "single_steps": lambda v: S.slice(v.x, 1, 2) * S.slice(v.x, -2, -1),
        "sparse_slice": lambda v: L.Embedding(2)(S.slice(v.tokens, 1, -1)),
        "gather": lambda v: S.gather(v.x, v.flags) + S.where(v.flags),
        "fractions": lambda v: S.gather(v.x, v.flags * 0.4 + 0.3),
        "typeinfo": lambda v: S.gather(v.x, 1 - S.is_first(v.flags), (1, -1)) + S.slice(v.x, 0, -1),
        "scatter": lambda v: S.scatter(S.gather(v.x, v.flags), v.flags) + v.x,
        "scatter_items": lambda v: S.scatter(v.item, S.is_last(v.flags)),
    },
    "conversions": {
        "broadcast": lambda v: S.broadcast_as(S.last(v.source), v.flags) * v.x,
        "unpack": lambda v: C.reduce_mean(S.unpack(v.x, -1, True), axis=0),
        "to_sequence": lambda v: C.to_sequence(v.table, v.sizes),
        "whole": lambda v: S.last(C.to_sequence(v.table)),
        "like": lambda v: C.to_sequence_like(C.tanh(S.unpack(v.x, 0, True)), v.flags),
        "to_batch": lambda v: C.to_batch(C.parameter((3, 3))) * v.item,
        "unpack_batch": lambda v: C.to_batch(C.softmax(C.unpack_batch(v.item), axis=0)),
    },
    "attention": {"seq2seq": lambda v: seq2seq()(v.tokens, v.source)},
    "attention_options": {
        "span": lambda v: seq2seq(4)(v.tokens, v.source),
        "plain": lambda v: L.AttentionModel(2, enable_self_stabilization=False)(v.source, v.x),
        "greedy": greedy_decoding,
    },
    "structured": {
        "ctc": ctc(-1),
        "nce": nce,
        "hierarchical": hierarchical,
        "negatives": lambda v: C.cosine_distance_with_negative_samples(v.item, v.item, 1, 2),
        "lambda_rank": lambda v: C.lambda_rank(v.item[0], v.gains, v.groups),
        "ndcg": lambda v: C.ndcg_at_1(v._item[1], v.gains, v.groups),
        "edits": lambda v: C.edit_distance_error(v.guesses, v.marks, squashInputs=True, tokensToIgnore=[3]),
    },
    "structured_options": {
        "no_delay": ctc(0),
        "delay": lambda v: C.forward_backward(C.labels_to_graph(v.marks), v._logits, 3, 1),
        "penalties": lambda v: C.edit_distance_error(v.guesses, v.marks, 3, 1, 0.5),
        "items": lambda v: C.edit_distance_error(v._item, -v._item, tokensToIgnore=[0]),
    },
}


def build(case, inputs):
    """The case's graph, with parameters that depend only on their order and shapes."""
    graph = case(inputs)
    rng = np.random.RandomState(1)
    for parameter in graph.parameters:
        parameter.value = np.asarray(rng.uniform(-1, 1, parameter.shape), np.float32)
    return graph


def objective(graph):
    """A scalar that every output element affects in its own way. Criteria for a whole minibatch stay as they are."""
    terms = [C.reduce_sum(C.sin(y), C.Axis.all_axes()) if y.dynamic_axes else y + 0 for y in graph.outputs]
    return sum(terms[1:], terms[0])


def describe(graph):
    return {
        "name": graph.name,
        "arguments": [argument.name for argument in graph.arguments],
        "parameters": [[parameter.name, list(parameter.shape)] for parameter in graph.parameters],
        "outputs": [[list(output.shape), len(output.dynamic_axes)] for output in graph.outputs],
    }


def flat(value):
    """The lengths of a result's sequences, if it has any, and then its elements."""
    if isinstance(value, list):
        return np.concatenate([[len(part) for part in value]] + [np.ravel(part) for part in value])
    return np.ravel(value)
