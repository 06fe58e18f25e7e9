import gzip
import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cntk_layers as C
from cntk_layers import debugging
from cntk_layers.runtime.compile_options import override_settings
from tests.support import assert_sequences_close, ragged

A = np.float32([[1, 2, 3]])


@pytest.fixture(autouse=True)
def switch_everything_off():
    yield
    debugging.set_checked_mode(False)
    debugging.set_node_timing(False)
    debugging.set_computation_network_trace_level(0)
    debugging.stop_profiler()


def test_the_debugger_steps_prints_and_quits():
    x, w = C.input_variable(3, name="x"), C.parameter(3, 2, name="w")
    commands = ["u doubled", "p", "help", "u lambda arg, node: np.max(arg) > 30", "u b", "n 1", "p", "q"]
    shown, exits = io.StringIO(), []
    model = C.square(C.element_times(x, w, name="doubled"))
    debugged = debugging.debug_model(model, io.StringIO("\n".join(commands)), shown, exits.append)
    assert_array_equal(debugged.grad({x: A}, [w]), 4 * A[0] ** 2)
    answers = shown.getvalue().split(">>> ")[1:]
    assert len(answers) == len(commands) and exits == [0]
    assert "doubled: ElementTimes" in answers[0] and "[[2. 4. 6.]]" in answers[1] and "enter pdb" in answers[2]
    assert "ElementTimes(doubled:" in answers[3] and " backward " in answers[4] and "[[ 4.  8. 12.]]" in answers[6]


def test_a_debugged_recurrence_computes_the_same():
    model, data = C.layers.Recurrence(C.layers.RNNStep(2))(C.sequence.input_variable(3)), ragged([3, 2], 3)
    debugged = debugging.debug_model(model, io.StringIO(), io.StringIO())
    got, expected = (f.grad(data, [model.H], [f]) for f in (debugged, model))
    assert_allclose(got[0], expected[0], rtol=1e-5)
    assert_sequences_close(got[1], expected[1])


def test_checked_mode_names_the_origin_of_a_nan_in_a_loop():
    x, w = C.sequence.input_variable(1, name="x"), C.parameter(1, 1)
    loss = C.layers.Recurrence(lambda h, x: C.tanh(C.asin(x * w + 0 * h, name="culprit")))(x)
    trainer = C.Trainer(loss, loss, C.sgd([w], 0.0))
    debugging.set_checked_mode(True)
    trainer.train_minibatch([[0.5], [0.5, 0.1, 0.5]])
    with pytest.raises(RuntimeError, match="Asin 'culprit' gives NaN at step 1 of sequence 1\n.*from 0.5 to 2"):
        trainer.train_minibatch([[0.5], [0.5, 2, 0.5]])
    with pytest.raises(RuntimeError, match="Input.'x'.* holds NaN at step 0 of sequence 0"):
        trainer.train_minibatch([[np.nan], [0.5, 0.1, 0.5]])
    assert w.value == 1


def test_traces_show_types_then_sums(capsys):
    model = C.negate(C.input_variable(3), name="minus")
    for level in (1, 1, 1000, 0):
        debugging.set_computation_network_trace_level(level)
        model.eval(A)
    line = "Negate 'minus': Tensor[3]"
    assert capsys.readouterr().err.splitlines() == [line, f"{line}, sum of absolute values 6"]


def test_node_timing_lists_nodes_and_loops_once(capsys):
    x = C.sequence.input_variable(3)
    loss = C.layers.Recurrence(C.plus)(C.layers.Dense(1, bias=False, name="first")(x))
    trainer = C.Trainer(loss, loss, C.sgd(loss.parameters, 0.1))
    debugging.set_node_timing(True)
    trainer.train_minibatch(ragged([2, 3], 3))
    trainer.print_node_timing()
    loss.print_node_timing()
    rows = [line.split(maxsplit=2) for line in capsys.readouterr().out.splitlines()[1:]]
    assert sorted(label for _, _, label in rows) == ["Dense 'first' > Times", "the loop through Plus"]
    assert all(float(forward) > 0 and float(backward) > 0 for forward, backward, _ in rows)


def test_the_profile_names_layers(tmp_path):
    model = C.layers.Dense(64, C.tanh, name="profiled_layer")(C.input_variable(3))
    debugging.enable_profiler()
    debugging.start_profiler(tmp_path)
    model.eval(A)
    assert not any(tmp_path.iterdir())
    debugging.enable_profiler()
    debugging.enable_profiler()
    model.eval(A)
    debugging.stop_profiler()
    (profile,) = tmp_path.rglob("*.xplane.pb")
    assert b"profiled_layer" in profile.read_bytes()
    (trace,) = tmp_path.rglob("*.trace.json.gz")
    assert b"traceEvents" in gzip.decompress(trace.read_bytes())


@override_settings()
def test_force_deterministic_repeats_weights_and_masks():
    def run(seed):
        debugging.force_deterministic(seed)
        model = C.dropout(C.layers.Dense(32)(C.input_variable(3, needs_gradient=True)), 0.5)
        return model.grad(A).tolist()

    assert run(1) == run(1) != run(2)


def test_dumps_reach_inside_blocks(capsys):
    debugging.dump_function(C.layers.Dense(2)(C.input_variable(3, name="features")), "model")
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "model: Dense(features: Tensor[3]) -> Tensor[2]"
    assert any("Times" in line and "features: Tensor[3], W: ParameterTensor[3,2]" in line for line in lines)
