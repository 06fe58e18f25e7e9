"""Small models and data sets for the tests of this directory."""

import numpy as np
import optax

import cntk as C

WORD_COUNT, TAGS = 7, ["O", "B-a", "I-a"]
TRAINING = {"loss": C.cross_entropy_with_softmax, "optimizer": optax.sgd(0.5), "verbose": 0}

_rng = np.random.default_rng(0)
POINTS, CLASSES = _rng.normal(size=(12, 2)).astype(np.float32), np.arange(12) % 3
WEIGHTS = _rng.normal(size=(2, 3)).astype(np.float32)
SENTENCES = [_rng.integers(0, WORD_COUNT, length).tolist() for length in (3, 1, 4, 2, 5, 3, 2, 4)]
SENTENCE_TAGS = [[word % 3 for word in sentence] for sentence in SENTENCES]
TABLE = _rng.normal(size=(WORD_COUNT, 3)).astype(np.float32)


def create_classifier():
    return C.times(C.input_variable(2, name="points"), C.parameter(init=WEIGHTS, name="W"))


def create_tagger():
    words = C.sequence.input_variable(WORD_COUNT, is_sparse=True, name="words")
    return C.times(words, C.parameter(init=TABLE, name="W"))


def compute_softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)


def compute_cross_entropy(scores, class_ids):
    return -np.log(compute_softmax(scores))[np.arange(len(scores)), class_ids]


def run_sgd(weights, batches, rate=0.5):
    """Softmax regression in NumPy. A batch is (inputs, class ids)."""
    for inputs, class_ids in batches:
        errors = compute_softmax(inputs @ weights) - np.eye(weights.shape[1])[class_ids]
        weights = weights - rate * inputs.T @ errors / len(inputs)
    return weights


def run_tagger_sgd(bounds):
    batches = [(np.concatenate(SENTENCES[a:b]), np.concatenate(SENTENCE_TAGS[a:b])) for a, b in bounds]
    return run_sgd(TABLE, [(np.eye(WORD_COUNT)[words], tags) for words, tags in batches])


def write_ctf(path, start=0, stop=None):
    pairs = enumerate(zip(SENTENCES[start:stop], SENTENCE_TAGS[start:stop], strict=True))
    path.write_text("".join(f"{n} |w {w}:1 |t {t}:1\n" for n, pair in pairs for w, t in zip(*pair, strict=True)))
    return path


def open_ctf(paths, **options):
    streams = C.io.StreamDefs(words=C.io.StreamDef("w", WORD_COUNT, True), tags=C.io.StreamDef("t", 3, True))
    return C.io.MinibatchSource(C.io.CTFDeserializer(paths, streams), **options)
