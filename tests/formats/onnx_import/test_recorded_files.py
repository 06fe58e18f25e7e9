"""Files that scripts/record_onnx_files.py and scripts/record_pytorch_onnx_files.py recorded from other exporters."""

import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import cntk as C
from cntk_layers.formats.errors import FileFormatError
from tests.formats import catalogue
from tests.formats.onnx_runtime import assert_outputs_close, evaluate_outputs
from tests.formats.test_exchange import save_and_load

ONNX = C.ModelFormat.ONNX
FILES = {}
for source in ("cntk", "pytorch", "pytorch_dynamic"):
    with zipfile.ZipFile(Path(__file__).with_name(f"onnx_by_{source}.zip")) as archive:
        FILES.update({f"{source}/{name}": archive.read(name) for name in archive.namelist()})
NAMES = [name.removesuffix(".onnx") for name in FILES if name.endswith(".onnx")]
QUICK_NAMES = {"cntk/convolutional", "cntk/own_cell", "cntk/shifted", "pytorch/convolutional_dynamo", "pytorch/lstm"}
QUICK_NAMES |= {f"pytorch_dynamic/{name}" for name in ("transformer", "packed_unsorted", "first_half")}


def mark_slow(*names):
    return [pytest.param(name, marks=[] if name in QUICK_NAMES else [pytest.mark.slow]) for name in names]


def load_case(name):
    model, case = C.load_model(FILES[f"{name}.onnx"], format=ONNX), json.loads(FILES[f"{name}.json"])
    feeds = {argument: [np.float32(item) for item in case["feeds"][argument.name]] for argument in model.arguments}
    return model, feeds, case["outputs"]


def evaluate_items(model, feeds):
    """Each output as a list, which has a sample or a sequence for each item of the minibatch."""
    return list(map(list, evaluate_outputs(model, dict(zip(model.arguments, feeds.values(), strict=True)))))


@pytest.mark.parametrize("name", mark_slow(*NAMES))
def test_outputs_are_the_exporters(name):
    model, feeds, expected = load_case(name)
    assert_outputs_close(evaluate_items(model, feeds), expected, tolerance=2e-5)
    assert_outputs_close(evaluate_items(save_and_load(model), feeds), expected, tolerance=2e-5)


@pytest.mark.parametrize(
    "name",
    mark_slow(
        "pytorch/convolutional_dynamo",
        "pytorch/lstm_dynamo",
        "pytorch_dynamic/causal_language_model",
        "pytorch_dynamic/encoder_decoder_dynamo",
        "pytorch_dynamic/packed_sorted",
        "pytorch_dynamic/strided_convolution",
    ),
)
def test_an_imported_model_fine_tunes(name):
    model, feeds, _ = load_case(name)
    output = C.as_composite(model.outputs[0].owner)
    before = [parameter.value for parameter in output.parameters]
    trainer = C.Trainer(output, C.reduce_sum(C.square(output + 0.5)), C.sgd(output.parameters, 0.002))
    losses = [trainer.train_minibatch(feeds) and trainer.previous_minibatch_loss_average for _ in range(10)]
    assert losses[-1] < losses[0]
    assert len(before) > 3
    assert all((parameter.value != old).any() for parameter, old in zip(output.parameters, before, strict=True))


@pytest.mark.slow
def test_padding_does_not_reach_the_gradients_of_attention():
    model, feeds, _ = load_case("pytorch_dynamic/transformer_dynamo")
    loss, (sequences,) = C.reduce_sum(C.sin(model)), feeds.values()
    together = loss.grad(sequences, loss.parameters)
    apart = [loss.grad([sequence], loss.parameters) for sequence in sequences]
    for parameter, gradient in together.items():
        np.testing.assert_allclose(gradient, sum(gradients[parameter] for gradients in apart), atol=1e-4)


def test_nodes_and_weights_keep_their_names():
    model = load_case("pytorch/convolutional")[0]
    assert model.find_by_name("/3/MaxPool").shape == (4, 4, 4)
    assert model.find_by_name("10.weight").is_parameter


def test_a_file_of_ours_that_was_edited_is_read_from_its_nodes(tmp_path):
    model = catalogue.build("convolutional")
    model.save(tmp_path / "model.onnx", ONNX)
    edited = onnx.load(tmp_path / "model.onnx")
    edited.graph.node[-1].op_type = "Neg"
    loaded = C.load_model(edited.SerializeToString(), format=ONNX)
    catalogue.assert_equal_outputs(catalogue.evaluate(loaded), catalogue.evaluate(-model))


def test_faults_are_named():
    data = FILES["pytorch/convolutional.onnx"]
    model = onnx.load_model_from_string(data)
    model.graph.node[1].op_type, model.graph.node[1].name = "Det", "mine"
    with pytest.raises(FileFormatError, match="Det node 'mine' cannot be converted"):
        C.load_model(model.SerializeToString(), format=ONNX)
    with pytest.raises(FileFormatError, match="cut short"):
        C.load_model(data[:-500], format=ONNX)
    with pytest.raises(FileFormatError, match="format=ModelFormat.ONNX"):
        C.load_model(data, format=C.ModelFormat.CNTKv2)
