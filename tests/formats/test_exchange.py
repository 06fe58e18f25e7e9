"""Files that CNTK 2.7 saved, and files that earlier versions of ours saved."""

import json
import zipfile
from collections import Counter
from pathlib import Path

import pytest

import cntk as C
from cntk_layers.compiler.ir.graph import FlatGraph
from cntk_layers.formats.models import encode_model
from tests.formats import catalogue
from tests.formats.mutations import encode_dictionary

QUICK = {"tagger", "convolutional", "sequence_reductions", "shaping", "nested_blocks", "user_function"}
SOME_QUICK = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in catalogue.MODELS]


@pytest.fixture(scope="module")
def saved_by_ours():
    with zipfile.ZipFile(Path(__file__).with_name("saved_by_0.1.0.zip")) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def save_and_load(function):
    return C.load_model(encode_dictionary(encode_model(function)))


def count_compiled_ops(function):
    instructions = set(FlatGraph(function.outputs).producer.values())
    return Counter(instruction.op.name for instruction in instructions if instruction.op.name != "ReconcileDynamicAxis")


@pytest.mark.parametrize("name", catalogue.MODELS)
def test_names_and_orders_are_cntks(name, saved_by_cntk, saved_by_ours):
    expected = json.loads(saved_by_cntk[f"{name}.json"])
    del expected["values"]
    loaded = C.load_model(saved_by_cntk[f"{name}.model"])
    for function in (loaded, save_and_load(loaded), C.load_model(saved_by_ours[f"{name}.model"])):
        assert catalogue.names(function) == expected


@pytest.mark.parametrize("name", SOME_QUICK)
def test_outputs_are_cntks(name, saved_by_cntk, saved_by_ours):
    expected = json.loads(saved_by_cntk[f"{name}.json"])["values"]
    built = catalogue.build(name)
    for parameter in built.parameters:
        parameter.value = parameter.value + 1
    built.restore(saved_by_cntk[f"{name}.model"])
    for source in (saved_by_cntk, saved_by_ours):
        catalogue.assert_equal_outputs(catalogue.evaluate(C.load_model(source[f"{name}.model"])), expected)
    catalogue.assert_equal_outputs(catalogue.evaluate(save_and_load(built)), expected)


# Their decompositions are as fast unfolded.
@pytest.mark.parametrize("name", sorted(set(catalogue.MODELS) - {"scores", "lookups", "reductions"}))
def test_a_reloaded_model_compiles_to_the_same_ops(name):
    built = catalogue.build(name)
    assert count_compiled_ops(save_and_load(built)) == count_compiled_ops(built)


@pytest.mark.parametrize("name", ["tagger", "several_outputs", "stacked_rnn", "folds", "convolutional"])
def test_cntks_blocks_fold_into_our_ops(name, saved_by_cntk):
    assert count_compiled_ops(C.load_model(saved_by_cntk[f"{name}.model"])) == count_compiled_ops(catalogue.build(name))
