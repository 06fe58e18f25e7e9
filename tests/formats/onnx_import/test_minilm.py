"""A BERT-like encoder from the Hugging Face hub."""

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

import cntk as C
from tests.formats.onnx_import.support import run_in_onnxruntime
from tests.formats.test_exchange import save_and_load

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model_path():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def draw_tokens(batch_size, length):
    """The end of the first sequence is masked."""
    generator = np.random.default_rng(length)
    attention_mask = np.ones((batch_size, length), np.int64)
    attention_mask[0, length - length // 4 :] = 0
    return {
        "input_ids": generator.integers(1000, 30000, (batch_size, length)),
        "attention_mask": attention_mask,
        "token_type_ids": generator.integers(0, 2, (batch_size, length)),
    }


def test_outputs_are_onnx_runtimes(model_path):
    model, reference = C.load_model(model_path), onnx.load(model_path)
    for length in (130, 33, 5):
        for batch_size in (3, 1):
            tokens = draw_tokens(batch_size, length)
            (expected,) = run_in_onnxruntime(reference, tokens)
            np.testing.assert_allclose(np.asarray(model.eval(tokens)), expected, atol=1e-4, strict=True)


def test_it_fine_tunes_on_ragged_minibatches(model_path):
    encoder, labels = C.load_model(model_path), C.input_variable(2)
    scores = C.layers.Dense(2)(C.sequence.first(encoder))
    items = [draw_tokens(1, length) for length in (3, 8, 5, 6)]
    tokens = {name: [item[name][0] for item in items] for name in items[0]}
    before = [parameter.value for parameter in encoder.parameters]
    trainer = C.Trainer(scores, C.cross_entropy_with_softmax(scores, labels), C.sgd(scores.parameters, 0.01))
    losses = []
    for _ in range(8):
        trainer.train_minibatch({**tokens, labels: np.eye(2, dtype=np.float32)[[0, 1, 1, 0]]})
        losses.append(trainer.previous_minibatch_loss_average)
    assert losses[-1] < losses[0] / 2
    # The bias of a key does not affect the softmax, so each of the 6 layers may leave one parameter unchanged.
    assert sum((p.value == old).all() for p, old in zip(encoder.parameters, before, strict=True)) <= 6
    assert save_and_load(scores).eval(tokens).argmax(-1).tolist() == [0, 1, 1, 0]
