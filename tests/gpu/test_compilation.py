"""Every benchmark workload and layer family compiles for an H100, with few launches and no wait for the host."""

import functools
import importlib
import importlib.util
from pathlib import Path

import pytest

import cntk as C
from cntk_layers import layers as L
from cntk_layers.backends.gpu.backend import GpuBackend
from cntk_layers.kernels.gpu.target import GpuTarget
from tests.gpu.cells import LARGE_MODELS, MODELS
from tests.gpu.h100 import compile_for_h100, count_dynamic_loops, count_launches
from tests.support import ragged

pytestmark = [
    pytest.mark.slow,
    pytest.mark.h100,
    pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the gpu-compiler extra"),
]

KERNEL_BACKEND = GpuBackend(uses_kernels=True, target=GpuTarget())
KERNEL_CALL = 'custom_call_target="mosaic_gpu'

#: The unroll factor of each model's largest loop, and the most launches for one of its time steps.
LOOP_BOUNDS = {
    "tagger": (8, 4),
    "bitagger": (8, 4),
    "language": (8, 4),
    "gru": (8, 6),
    "normlstm": (4, 10),
    "seq2seq": (4, 18),
}
FEED_FORWARD_MODELS = ["mlp", "wide", "convnet", "resnet20", "embedding"]


@pytest.mark.parametrize("name", [*LOOP_BOUNDS, *FEED_FORWARD_MODELS])
def test_a_benchmark_workload_compiles(name, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "benchmarks")
    workloads, with_cntk = map(importlib.import_module, ["workloads", "with_cntk"])
    models = {workload.model: workload for workload in reversed(workloads.standard(gpu=True))}
    assert models.keys() == {*LOOP_BOUNDS, *FEED_FORWARD_MODELS}
    trainer, (feeds, *_) = with_cntk.make_trainer(models[name])
    unroll_factor, max_launches = LOOP_BOUNDS.get(name, (0, 0))
    for call in (trainer.train_minibatch, trainer.model.eval):
        hlo_text = compile_for_h100(functools.partial(call, feeds))
        launches = count_launches(hlo_text).per_iteration
        assert bool(launches) == (name in LOOP_BOUNDS)
        assert max(launches, default=0) <= unroll_factor * max_launches
        assert count_dynamic_loops(hlo_text) == 0


def apply_dense_layers(x):
    layers = [L.Dense(8, C.relu), L.Dropout(0.1), L.Stabilizer(), L.LayerNormalization(), L.BatchNormalization()]
    return L.ResNetBlock(L.Sequential(layers))(x)


def apply_vision_layers(x):
    image = L.Convolution2D(3, 4, pad=True, groups=2)(C.reshape(L.Dense(128)(x), (2, 8, 8)))
    image = L.MaxUnpooling((2, 2), 2)(L.MaxPooling((2, 2), 2)(image), image)
    image = L.ConvolutionTranspose2D(3, 4, strides=2)(L.AveragePooling((2, 2), 2)(image))
    volume = L.Convolution3D(2, 2)(C.reshape(L.BatchNormalization(map_rank=1)(image), (1, 4, 9, 9)))
    return L.Convolution1D(2, 2)(C.reshape(L.GlobalMaxPooling()(volume), (1, 2)))


def apply_window_layers(x):
    x = L.Delay(2)(L.SequentialConvolution(3, 8, pad=True, reduction_rank=1)(x))
    return C.reduce_sum(L.PastValueWindow(3, axis=-2)(x)[0])


def apply_recurrent_layers(x):
    x = L.Recurrence(L.LSTM(8, 12, use_peepholes=True))(x)
    x = L.Bidirectional(L.GRU(4), L.RNNStep(4))(x)
    return L.Fold(L.RNNStep(4))(x)


def apply_rnn_stack(x):
    return C.optimized_rnnstack(x, C.parameter((-1, -1), init=C.normal(0.1)), 8, 1)


def apply_ctc(x):
    scores = L.Dense(8)(x)
    return C.forward_backward(C.labels_to_graph(x), scores, 7)


def apply_crf(x):
    path = L.CRF(8, [(0, 1)])(L.Dense(8)(x))
    return L.crf_marginals(path) * path


def apply_minimal_gru(x):
    gate, candidate = L.Dense(8, C.sigmoid), L.Dense(8)
    return L.Recurrence(lambda h, item: h + gate(item) * (candidate(item) - h))(x)


FAMILIES = {
    "dense": apply_dense_layers,
    "vision": apply_vision_layers,
    "windows": apply_window_layers,
    "recurrent": apply_recurrent_layers,
    "rnn_stack": apply_rnn_stack,
    "ctc": apply_ctc,
    "crf": apply_crf,
    "affine_recurrence": apply_minimal_gru,
    "transformer": lambda x: L.TransformerBlock(8, 2, causal=True)(L.PositionalEncoding(8)(L.Embedding(8)(x))),
    "tiled_attention": lambda x: L.MultiHeadAttention(8, 2)(x),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_layer_family_compiles(name):
    x = C.sequence.input_variable(8)
    model = FAMILIES[name](x)
    trainer = C.Trainer(model, C.reduce_sum(model), C.adam(model.parameters, 0.1, 0.9))
    feeds = {x: ragged([1000, *[3] * 50] if name == "tiled_attention" else [5, 9, 3], 8)}
    for call in (trainer.train_minibatch, model.eval):
        hlo_text = compile_for_h100(functools.partial(call, feeds))
        launches = count_launches(hlo_text)
        assert launches.outside_loops > 0 and count_dynamic_loops(hlo_text) == 0
        assert ("transpose(jvp" in hlo_text) == (call == trainer.train_minibatch)
        if name in ("affine_recurrence", "transformer"):
            assert not launches.per_iteration


@pytest.mark.parametrize("family", ["lstm", "transformer"])
def test_a_decoder_compiles(family):
    history = C.sequence.input_variable(8, is_sparse=True)
    body = L.Recurrence(L.LSTM(8)) if family == "lstm" else L.TransformerBlock(8, 2, causal=True, rotary=True)
    decoder = C.decoding.Decoder(L.Sequential([L.Embedding(8), body, L.Dense(8)])(history), history, start=0, end=1)
    hlo_text = compile_for_h100(lambda: decoder.beam_search(prompts=[[2, 3], []], width=2))
    assert count_launches(hlo_text).per_iteration


@pytest.mark.parametrize("name", MODELS | LARGE_MODELS)
def test_each_pass_of_a_loop_compiles_to_one_kernel(name):
    model, feeds = (MODELS | LARGE_MODELS)[name]()
    leaves = [variable for variable in model.inputs if variable.needs_gradient]
    hlo_text = compile_for_h100(lambda: model.grad(feeds, leaves, [model.output]), KERNEL_BACKEND)
    assert hlo_text.count(KERNEL_CALL) >= 2 and " while(" not in hlo_text


@pytest.mark.parametrize("name, loop_count", [("bitagger", 2), ("normlstm", 1)])
def test_a_training_step_and_an_evaluation_compile_with_kernels(name, loop_count, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "benchmarks")
    workloads, with_cntk = map(importlib.import_module, ["workloads", "with_cntk"])
    trainer, (feeds, *_) = with_cntk.make_trainer(workloads.Workload(name, 256, (943, 150, 300, 129)))
    for call, pass_count in [(trainer.train_minibatch, 2), (trainer.model.eval, 1)]:
        hlo_text = compile_for_h100(functools.partial(call, feeds), KERNEL_BACKEND)
        assert hlo_text.count(KERNEL_CALL) == loop_count * pass_count and " while(" not in hlo_text
