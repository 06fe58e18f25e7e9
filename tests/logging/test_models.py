import pickle
import re
import sys
from xml.etree import ElementTree

import pytest

import cntk as C
from cntk_layers.logging.drawing import MAX_BOX_COUNT

AWKWARD_NAME = '<b>"a" &amp; \\N {x|y}</b>"];\n'
AS_SHOWN = AWKWARD_NAME.replace("\n", "\\n")


def two_layers(name="hidden"):
    hidden = C.layers.Dense(4, activation=C.relu, name=name)(C.input_variable(3, name="x"))
    return C.plus(C.layers.Dense(2)(hidden), 1, name="out")


def chain(length):
    model = C.input_variable(1)
    for _ in range(length):
        model = C.tanh(model)
    return model


def test_search():
    model = two_layers()
    hidden = C.logging.find_by_name(model, "hidden")
    assert C.logging.find_by_uid(model, hidden.uid) is hidden
    assert C.logging.find_by_uid(model, "missing") is None
    assert [output.name for output in C.logging.get_node_outputs(model)] == ["out", "", "hidden"]
    assert [output.shape for output in C.logging.get_node_outputs(model, depth=-1)[3:]] == [(2,)] * 2 + [(4,)] * 3
    assert len(C.logging.find_all_with_name(model, "W")) == 2


def test_the_table_folds_recurrences_and_counts_shared_parameters_once():
    words = C.sequence.input_variable(30, is_sparse=True, name="words")
    dense = C.layers.Dense(5, name="twice")
    backwards = C.layers.Recurrence(C.layers.GRU(5), go_backwards=True)
    model = C.layers.Sequential([C.layers.Embedding(4), backwards, dense, dense])(words)
    table = C.logging.summary(model)
    assert [(row[1], *row[3:]) for row in table.rows] == [
        ("Input", "", "[#, *] (30) sparse", ""),
        ("Embedding", "1", "[#, *] (4)", "120"),
        ("GRU, recurrent backwards", "2", "[#, *] (5)", "150"),
        ("Dense", "3", "[#, *] (5)", "30"),
        ("Dense", "4", "[#, *] (5)", "shared"),
    ]
    assert "300 parameters in 7 tensors" in str(table)


def test_a_loop_whose_delay_is_read_outside_stays_open():
    x = C.sequence.input_variable(1)
    state = C.placeholder(1, x.dynamic_axes)
    before = C.sequence.past_value(state)
    total = before + x
    total.replace_placeholders({state: total})
    rows = C.logging.summary(C.splice(total, before)).rows
    assert sorted(row[1] for row in rows) == ["Input", "PastValue", "Plus", "Splice"]


def test_depth_opens_blocks():
    rows = C.logging.summary(two_layers(), depth=-1).rows
    assert [row[1:4] for row in rows[1:4]] == [
        ("Times", "hidden", "1"),
        ("Plus", "hidden", "2"),
        ("ReLU", "hidden", "3"),
    ]


def test_an_unapplied_layer_has_a_table():
    assert "to be sized" in C.layers.Dense(3)._repr_html_()


def test_names_stay_text_in_the_table():
    page = ElementTree.fromstring(two_layers(AWKWARD_NAME)._repr_html_())
    assert AS_SHOWN in [cell.text for cell in page.iter("td")]


def test_names_stay_text_in_the_picture():
    pytest.importorskip("pygraphviz")
    svg = C.logging.plot(two_layers(AWKWARD_NAME))._repr_mimebundle_()["image/svg+xml"]
    texts = [text.text for text in ElementTree.fromstring(svg).findall(".//{*}text")]
    assert f"{AS_SHOWN}: Dense" in texts and "16 parameters" in texts


def test_plot_returns_cntks_text():
    text = C.logging.plot(two_layers())
    lines = re.sub(r"\d+", "", text).split("\n\n")
    assert lines[0] == "Dense(Parameter, Parameter, Input) -> Block_Output_;"
    assert lines[2] == "Plus(Block_Output_, Constant) -> Plus_Output_;\n"
    assert pickle.loads(pickle.dumps(text)) == text


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("pdf", b"%PDF"), ("SVG", b"<?xml")])
def test_plot_writes_pictures(tmp_path, suffix, start):
    pytest.importorskip("pygraphviz")
    C.logging.plot(two_layers(), tmp_path / f"model.{suffix}")
    assert (tmp_path / f"model.{suffix}").read_bytes().startswith(start)


def test_without_graphviz_plot_writes_dot_and_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    drawing = C.logging.plot(two_layers(), tmp_path / "model.dot")
    assert (tmp_path / "model.dot").read_text().count("->") == 3
    assert "[plots]" in drawing._repr_mimebundle_()["text/plain"]
    with pytest.raises(ImportError, match="plots"):
        C.logging.plot(two_layers(), tmp_path / "model.png")
    with pytest.raises(ValueError, match=r"\.svg"):
        C.logging.plot(two_layers(), tmp_path / "model.txt")
    assert [path.name for path in tmp_path.iterdir()] == ["model.dot"]


def test_a_very_deep_model_gets_a_short_table_and_no_picture(tmp_path):
    model = chain(MAX_BOX_COUNT + 1)
    assert model._repr_html_().count("<tr>") < 500
    with pytest.raises(ValueError, match="limit"):
        C.logging.plot(model, tmp_path / "deep.svg")
