"""Expected values were recorded from `transformers` by scripts/record_transformers.py."""

import json
import selectors
import shutil
import socket
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import optax
import pytest
import safetensors.numpy

import cntk as C
from cntk.pretrained import load_transformer
from cntk_layers.formats.errors import FileFormatError
from tests.formats.onnx_runtime import assert_export_matches_eval
from tests.support import mark_slow_except

RECORDED = Path(__file__).parent / "recorded"
OUTPUTS = json.loads((RECORDED / "outputs.json").read_text(encoding="utf-8"))
TINY_MODELS = [name for name in OUTPUTS if "/" not in name]


def assert_matches_record(model, name, tolerance=2e-5):
    record = OUTPUTS[name]
    outputs = np.concatenate(model.eval(record["token_ids"]))
    np.testing.assert_allclose(outputs[:, :: record.get("stride")], record["outputs"], atol=tolerance, rtol=0)


def copy_model(name, directory, edit_tensors=dict, **options):
    """Copy a tiny model, with changes to its tensors and its configuration."""
    tensors = safetensors.numpy.load_file(RECORDED / name / "model.safetensors")
    safetensors.numpy.save_file(edit_tensors(tensors), directory / "model.safetensors")
    config = json.loads((RECORDED / name / "config.json").read_bytes())
    (directory / "config.json").write_text(json.dumps(config | options, indent=2), encoding="utf-8")
    return directory


@pytest.mark.parametrize("name", mark_slow_except(TINY_MODELS, "bert-with-head", "gpt2"))
def test_tiny_models_match_transformers(name):
    assert_matches_record(load_transformer(RECORDED / name), name)


@pytest.mark.slow
def test_minilm_matches_transformers():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert_matches_record(load_transformer(name), name, 1e-3)


@pytest.mark.slow
def test_distilgpt2_matches_transformers_and_generates_the_same_text():
    name = "distilbert/distilgpt2"
    model, record = load_transformer(name), OUTPUTS[name]
    assert_matches_record(model, name, 1e-3)
    decoder = C.decoding.Decoder(model, model.arguments[0], max_length=len(record["greedy"][0]))
    assert decoder.greedy(prompts=record["token_ids"]) == record["greedy"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_saved_and_exported_models_match_transformers(name, tmp_path):
    model, record = load_transformer(RECORDED / name), OUTPUTS[name]
    model.save(tmp_path / "saved.model")
    assert_matches_record(C.load_model(tmp_path / "saved.model"), name)
    feeds = {model.arguments[0]: [np.eye(11, dtype=np.float32)[ids] for ids in record["token_ids"]]}
    assert_export_matches_eval(model, feeds, tmp_path / "exported.onnx", token_ids=True)


@pytest.mark.slow
def test_fine_tuning_changes_only_the_trainable_blocks():
    encoder = load_transformer(RECORDED / "bert", dropout_rate=0)
    before = {key: variable.value for key, variable in encoder.named_weights().items()}
    encoder.block_0.trainable = False
    model, x, y = (
        C.layers.Dense(2)(C.sequence.first(encoder)),
        [[1, 2, 3], [1, 4], [1, 5, 2, 2], [1, 4, 6]],
        [0, 1, 0, 1],
    )
    model.fit(x, y, loss=C.cross_entropy_with_softmax, optimizer=optax.adam(0.02), epochs=80, verbose=0)
    assert model.predict(x).argmax(-1).tolist() == y
    changed = {key.split(".")[0] for key, v in encoder.named_weights().items() if (v.value != before[key]).any()}
    assert changed == {"tokens", "positions", "embedding_norm", "block_1"}


def test_the_output_layer_shares_the_token_table():
    tied, untied = (load_transformer(RECORDED / name).named_weights() for name in ("gpt2", "gpt2-untied"))
    assert set(untied) - set(tied) == {"logits.W"}


def test_the_callers_default_options_do_not_change_the_model():
    with C.default_options(bias=False, activation=C.tanh, init=1, epsilon=0.5, dtype=np.float64):
        model = load_transformer(RECORDED / "gpt2-untied")
    assert_matches_record(model, "gpt2-untied")


def test_the_first_checkpoints_names_and_half_precision_are_read(tmp_path):
    def convert_tensors(tensors):
        renamed = {
            k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x for k, x in tensors.items()
        }
        return {key: tensor.astype(np.float16) for key, tensor in renamed.items()}

    actual = load_transformer(copy_model("bert", tmp_path, convert_tensors)).named_weights()
    for key, expected in load_transformer(RECORDED / "bert").named_weights().items():
        np.testing.assert_allclose(actual[key].value, expected.value, atol=2e-3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(encoding, tmp_path):
    path = copy_model("bert", tmp_path, hidden_size=8.0) / "config.json"
    path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert load_transformer(str(tmp_path)).shape == (8,)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("bert", {"model_type": "roberta"}, "config.json.*architecture 'roberta' is not supported"),
        ("bert", {"model_type": None}, "config.json.*no model_type"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type='relative_key'"),
        ("bert", {"auto_map": {"AutoModel": "custom.Model"}}, "auto_map=.*not supported"),
        ("bert", {"is_decoder": True}, "is_decoder=True"),
        ("bert", {"hidden_act": "mish"}, "hidden_act 'mish'"),
        ("bert", {"hidden_size": "8"}, "hidden_size must be a positive integer, got '8'"),
        ("bert", {"layer_norm_eps": -1}, "layer_norm_eps must be a number"),
        ("bert", {"num_attention_heads": 3}, "3 attention heads do not divide"),
        ("bert", {"num_hidden_layers": 10**9}, "the limit is 1000"),
        ("bert", {"num_hidden_layers": 3}, "model.safetensors.*lacks the tensor 'encoder.layer.2"),
        ("bert", {"vocab_size": 10**12}, r"word_embeddings.weight' has shape \(11, 8\)"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
        ("gpt2", {"tie_word_embeddings": False}, "lacks the tensor 'lm_head.weight'"),
    ],
)
def test_unsupported_configurations_are_refused_by_name(name, options, message, tmp_path):
    with pytest.raises(FileFormatError, match=message):
        load_transformer(copy_model(name, tmp_path, **options))


@pytest.mark.parametrize("contents", [b"", b'{"model_type": "bert"', b"[]", b"\xff\x00\xfe", b"[" * 100_000])
def test_a_corrupt_config_is_named(contents, tmp_path):
    (copy_model("bert", tmp_path) / "config.json").write_bytes(contents)
    with pytest.raises(FileFormatError, match="config.json"):
        load_transformer(tmp_path)


def test_missing_files_are_named(tmp_path):
    shutil.copy(RECORDED / "bert" / "config.json", tmp_path)
    with pytest.raises(FileNotFoundError, match="has no model.safetensors"):
        load_transformer(tmp_path)
    with pytest.raises(FileNotFoundError, match="is not a directory"):
        load_transformer(str(tmp_path / "config.json"))
    with pytest.raises(FileNotFoundError, match="neither a directory nor a name on the hub"):
        load_transformer(str(tmp_path / "missing"))


def test_a_huge_hub_timeout_is_reduced_to_one_that_a_selector_accepts(monkeypatch):
    def download_file(repository, filename, revision):
        with selectors.DefaultSelector() as selector, socket.socket() as unconnected:
            selector.register(unconnected, selectors.EVENT_WRITE)
            selector.select(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
        return RECORDED / "bert" / filename

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10**10)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    assert load_transformer("publisher/model").shape == (8,)


def test_a_sequence_longer_than_the_position_table_is_an_error():
    with pytest.raises((ValueError, RuntimeError), match="max_length=16"):
        load_transformer(RECORDED / "bert").eval([[1] * 17])
