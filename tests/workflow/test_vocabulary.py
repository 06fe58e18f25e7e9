import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cntk as C


def test_tokens_are_ordered_by_frequency_and_limited():
    texts = pd.Series(["c b a", "b a d", "b c e e"]).str.split()
    assert list(C.Vocabulary.build(texts, min_count=2, reserved=["<s>"])) == ["<unk>", "<s>", "b", "a", "c", "e"]
    assert C.Vocabulary.build(texts, max_size=3).encode(texts) == [[0, 1, 2], [1, 2, 0], [1, 0, 0, 0]]


@given(sentences=st.lists(st.lists(st.text(max_size=3), max_size=4), max_size=4))
def test_a_saved_vocabulary_decodes_what_was_encoded(sentences, tmp_path_factory):
    vocabulary, path = C.Vocabulary.build(sentences), tmp_path_factory.mktemp("vocabulary") / "words.json"
    vocabulary.save(path)
    assert C.Vocabulary.load(path).decode(vocabulary.encode(sentences)) == sentences


def test_scores_decode_to_their_best_token():
    assert C.Vocabulary("abc").decode([np.eye(3)[[2, 0]], np.zeros((0, 3))]) == [["c", "a"], []]


def test_invalid_input_is_explained(tmp_path):
    labels = C.Vocabulary(["a", "b"])
    with pytest.raises(ValueError, match="'c' is not in the vocabulary"):
        labels.encode(["c"])
    with pytest.raises(ValueError, match="from 0 to 1"):
        labels.decode([-1])
    with pytest.raises(TypeError, match="got nan"):
        C.Vocabulary.build([["a"], np.nan])
    (tmp_path / "words.json").write_text("[]")
    with pytest.raises(ValueError, match="words.json.*'tokens'"):
        C.Vocabulary.load(tmp_path / "words.json")
