"""A loaded version 1 network trains and compiles as one built from layers does."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cntk as C
from cntk_layers.compiler.program import Program
from cntk_layers.runtime.compile_options import get_compile_options
from tests.formats.catalogue import L
from tests.formats.v1 import networks
from tests.formats.v1.legacy_models import train_classifier
from tests.formats.v1.writer import NetworkWriter

IMAGE_SHAPE = (3, 16, 16)


def load_resnet():
    """The structure and the encodings of the published ResNets, with one residual block."""
    writer = NetworkWriter(10)

    def add_convolution(name, x, channel_count, size, stride):
        kernel_shape = [size, size, channel_count]
        weights = writer.add_parameter(f"{name}.W", [16, np.prod(kernel_shape)])
        strides, padding = [stride, stride, channel_count], [True, True, False]
        maps = writer.add_convolution(f"{name}.c", weights, x, kernel_shape, strides, padding, 16)
        return writer.add_batch_normalization(name, maps, 16)

    stem = add_convolution("stem", writer.add_input("features", IMAGE_SHAPE[::-1]), 3, 3, 1)
    stem = writer.add_node("RectifiedLinear", "stem.r", stem)
    total = writer.add_node("Plus", "p", add_convolution("b", stem, 16, 3, 2), add_convolution("s", stem, 16, 3, 2))
    window = writer.pack_window([8, 8, 1], [1], [False], pool_kind=2)
    pooled = writer.add_node("Pooling", "z.x", writer.add_node("RectifiedLinear", "r", total), payload=window)
    writer.add_times("z", writer.add_parameter("W", [10, 16]), pooled)
    return C.load_model(writer.serialize())


def create_resnet():
    def create_convolution(stride):
        return L.Convolution2D(3, 16, pad=True, strides=stride, bias=False) >> L.BatchNormalization(map_rank=1)

    stem = C.relu(create_convolution(1)(C.input_variable(IMAGE_SHAPE, name="features")))
    maps = C.relu(create_convolution(2)(stem) + create_convolution(2)(stem))
    return L.Dense(10, bias=False)(L.AveragePooling((8, 8), name="z.x")(maps))


def replace_classifier(base, clone_method):
    """As CNTK's transfer learning tutorial does."""
    features, pooled = (C.logging.find_by_name(base, name) for name in ("features", "z.x"))
    backbone = C.combine([pooled.owner]).clone(clone_method, {features: C.placeholder(name="features")})
    return L.Dense(2)(backbone(C.input_variable(IMAGE_SHAPE)))


def describe_instructions(model):
    instructions = Program(model.outputs, training=True, options=get_compile_options()).instructions
    return [(item.op.name, item.outputs[0].shape, item.attributes.get("rectify")) for item in instructions]


@pytest.mark.parametrize("clone_method", ["freeze", "clone"])
def test_a_loaded_resnet_compiles_to_the_instructions_of_one_built_from_layers(clone_method):
    loaded, built = (replace_classifier(base, clone_method) for base in (load_resnet(), create_resnet()))
    assert describe_instructions(loaded) == describe_instructions(built)


@pytest.mark.slow
def test_fine_tuning_trains_the_new_classifier_and_leaves_the_frozen_layers():
    model, label = replace_classifier(load_resnet(), "freeze"), C.input_variable(2)
    frozen_values = [constant.value for constant in model.constants]
    labels = np.eye(2, dtype=np.float32)[np.arange(8) % 2]
    images = np.random.default_rng(0).random((8, *IMAGE_SHAPE), np.float32) * labels[:, :1, None, None]
    trainer = C.Trainer(model, C.cross_entropy_with_softmax(model, label), C.adam(model.parameters, 0.02, 0.9))
    for _ in range(100):
        trainer.train_minibatch({model.arguments[0]: images, label: labels})
    assert [parameter.shape for parameter in model.parameters] == [(16, 1, 1, 2), (2,)]
    assert_array_equal(model.eval(images).argmax(1), labels.argmax(1))
    np.testing.assert_equal([constant.value for constant in model.constants], frozen_values)


@pytest.mark.slow
def test_training_on_the_files_own_criterion_matches_cntk(recorded_results):
    actual = train_classifier(C.load_model(networks.FILES["image_classifier_float32_18"]))
    assert_allclose(actual, recorded_results["training"], rtol=1e-3)
