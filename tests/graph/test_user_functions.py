"""Ops written in Python and in JAX."""

import contextlib
import copy
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cntk_layers as C
from cntk_layers.ops.user import callbacks
from tests.support import assert_sequences_close, ragged

A = np.arange(6, dtype=np.float32).reshape(2, 3)


def like(x, **changes):
    return C.output_variable(**{"shape": x.shape, "dtype": x.dtype, "dynamic_axes": x.dynamic_axes, **changes})


class Scale(C.UserFunction):
    """tanh(x * w), for sequences x."""

    def __init__(self, x, w, name=""):
        super().__init__([x, w], name=name)
        self.seen = []

    def infer_outputs(self):
        return [like(self.inputs[0])]

    def forward(self, arguments, device=None, outputs_to_retain=None):
        xs, w = arguments
        self.seen.append([len(x) for x in xs])
        ys = [np.tanh(x * w) for x in xs]
        return (xs, w, ys), ys

    def backward(self, state, root_gradients, variables):
        xs, w, ys = state
        inner = [g * (1 - y * y) for g, y in zip(root_gradients, ys, strict=True)]
        variables[self.inputs[0]] = [g * w for g in inner]
        variables[self.inputs[1]] = (np.concatenate(inner) * np.concatenate(xs)).sum(0)

    @staticmethod
    def deserialize(inputs, name, state):
        return Scale(*inputs, name=name)


class Simple(C.UserFunction):
    def __init__(self, x, forward, backward=None, as_numpy=True, **changes):
        super().__init__([x], as_numpy)
        self.forward = lambda x, *_: (None, forward(x))
        self.backward = lambda _, gradient: backward(gradient)
        self.changes = changes

    def infer_outputs(self):
        return [like(self.inputs[0], **self.changes)]


@pytest.mark.parametrize(("in_loop", "dtype", "tolerance"), [(False, np.float32, 1e-5), (True, np.float64, 1e-12)])
def test_values_and_gradients_match_built_in_ops(in_loop, dtype, tolerance):
    x, w = C.sequence.input_variable(2, dtype, needs_gradient=True), C.parameter(init=np.array([0.5, -1], dtype))
    data, results = ragged([3, 1, 4], 2, dtype=dtype), []
    for op in (lambda x: C.user_function(Scale(x, w, name="op")), lambda x: C.tanh(x * w)):
        model = C.layers.Recurrence(lambda h, x, op=op: op(h + x))(x) if in_loop else op(x)
        gradients, values = C.square(model).grad(data, [x, w], [model])
        results.append(np.concatenate([*values, *gradients[x], [gradients[w]]]))
        if user := model.find_by_name("op"):
            seen = user._root.attributes["user"].seen
            assert sum(map(sum, seen)) == 8 and (in_loop or seen == [[3, 1, 4]])
    assert_allclose(*results, atol=tolerance, rtol=tolerance)
    assert results[0].dtype == dtype


def test_several_outputs_on_different_axes():
    class Summary(C.UserFunction):
        def infer_outputs(self):
            (x,) = self.inputs
            return [like(x, name="twice"), like(x, dynamic_axes=x.dynamic_axes[:1], name="sum")]

        def forward(self, xs, outputs, device=None, outputs_to_retain=None):
            outputs.update(zip(self.outputs, ([2 * x for x in xs], np.array([x.sum(0) for x in xs])), strict=True))

        def backward(self, state, root_gradients):
            return [2 * a + b for a, b in zip(*(root_gradients[v] for v in self.outputs), strict=True)]

    x = C.sequence.input_variable(3, needs_gradient=True)
    twice, total = C.user_function(Summary([x])).outputs
    gradient, values = (twice + total).grad([A, A[:1]], [x], [twice + total])
    assert total.name == "sum"
    assert_sequences_close(values, [2 * A + A.sum(0), 3 * A[:1]])
    assert_sequences_close(gradient, [np.full((2, 3), 4), np.full((1, 3), 3)])


def test_raw_values_may_change_the_batch_size():
    def reshaped(size):
        return lambda value: C.cntk_py.Value(value.data().as_shape((value.shape().total_size() // size, size)))

    x = C.input_variable(3, needs_gradient=True)
    pairs = C.user_function(Simple(x, reshaped(2), reshaped(3), as_numpy=False, shape=2))
    gradient, value = (pairs * [1, 10]).grad(A, [x], [pairs])
    assert_array_equal(value, A.reshape(3, 2))
    assert_array_equal(gradient, [[1, 10, 1], [10, 1, 10]])


def test_a_free_dimension_is_sized_by_one_call():
    sizes = iter([1, 3])
    first = Simple(C.input_variable(3), lambda x: x[:, : next(sizes)], shape=C.FreeDimension)
    model = C.user_function(Simple(first, lambda x: x + 1)) * 2
    assert_array_equal(model.eval(A), 2 * A[:, :1] + 2)
    assert_array_equal(model.eval(A), 2 * A + 2)


@pytest.mark.parametrize(("is_declared", "call_count"), [(True, 2), (False, 3)])
def test_forward_may_change_lengths(is_declared, call_count):
    calls = []
    first_steps = Simple(C.sequence.input_variable(3), lambda xs: calls.append(xs) or [x[:1] for x in xs])
    first_steps.changes_lengths = is_declared
    model = 2 * first_steps
    for _ in range(2):
        assert_sequences_close(model.eval([A, A]), [2 * A[:1]] * 2)
    assert len(calls) == call_count


def test_forward_cannot_change_the_batch_size_inside_a_loop():
    model = C.layers.Recurrence(lambda h, x: x + Simple(h, lambda states: states[:1]))(C.sequence.input_variable(3))
    with pytest.raises(ValueError, match="Simple gave lengths"):
        model.eval([A, A])


def test_the_users_exception_arrives_and_nothing_is_learned():
    failures = [KeyError("mine")]

    def backward(gradient):
        if failures:
            raise failures.pop()
        return gradient

    x, w = C.input_variable(3), C.parameter(3, 1)
    loss = C.reduce_sum(C.user_function(Simple(x * w, lambda x: x, backward)) + w)
    trainer = C.Trainer(loss, loss, C.sgd([w], C.learning_parameter_schedule_per_sample(1)))
    with pytest.raises(KeyError, match="mine"):
        trainer.train_minibatch(A)
    assert_array_equal(w.value, [1, 1, 1])
    trainer.train_minibatch(A)
    assert_array_equal(w.value, -1 - A.sum(0))


def test_a_user_function_may_evaluate_other_graphs():
    inner = C.user_function(Simple(C.input_variable(3), np.square)) + 1
    assert_array_equal(Simple(C.input_variable(3), inner.eval).eval(A), A * A + 1)


def test_states_live_as_long_as_the_forward_state():
    x, w = C.sequence.input_variable(3, needs_gradient=True), C.parameter(3, 0)
    model = C.user_function(Scale(x, w))
    state, _ = model.forward([A], keep_for_backward=[model.output])
    assert_array_equal(model.backward(state, [np.ones((2, 3))], [w])[w], A.sum(0))
    assert len(callbacks._states) == 1
    del state
    assert not callbacks._states


def test_copies_and_files(tmp_path):
    model = C.user_function(Scale(C.sequence.input_variable(3) + 0, C.parameter(3, 0.1), name="op"))
    model.save(tmp_path / "model")
    replicas = [model.clone("clone"), copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.parameters[0].value = np.zeros(3)
    for replica in (*replicas, C.load_model(tmp_path / "model")):
        assert_sequences_close(replica.eval([A]), [np.tanh(0.1 * A)])


def test_loading_takes_only_known_classes_and_callbacks():
    from cntk_layers.ops.user.function import deserialize_user_function

    x, stored = C.input_variable(3), {"module": "antigravity", "class": "Up", "op_name": "up", "state": {"by": 2}}
    with pytest.raises(ValueError, match="import or define that class"):
        deserialize_user_function([x], "", stored)
    C.Function.register_udf_deserialize_callback("up", lambda inputs, name, state: inputs[0] + state["by"])
    assert_array_equal(deserialize_user_function([x], "", stored).eval(A), A + 2)


@C.jax_op(outputs=2, shape=1)
def running_extremes(low, high, x):
    return jnp.minimum(low, x.min()), jnp.maximum(high, x.max())


def test_a_jax_function_is_a_step_function():
    x = C.sequence.input_variable(3, needs_gradient=True)
    model = C.layers.Fold(running_extremes, initial_state=(9, -9), return_full_state=True)(x)
    span = pickle.loads(pickle.dumps(model.outputs[1] - model.outputs[0]))
    gradient, value = span.grad([A, A[1:]], outputs=[span])
    assert_array_equal(value, [[5], [2]])
    assert_sequences_close(gradient, [np.array([[-1, 0, 0], [0, 0, 1]]), np.array([[-1, 0, 1]])])


def test_a_jax_function_infers_shapes():
    x = C.input_variable((C.FreeDimension, 3))
    assert C.jax_op(lambda x: jnp.tile(x, (2, 2)))(x).shape == (C.FreeDimension, 6)
    with pytest.raises(ValueError, match="outputs=2"):
        C.jax_op(lambda x: (x, x))(x)


class RecordingIdentity(C.UserFunction):
    """Identity that records the argument of each `forward` and `backward` call."""

    def __init__(self, operand, name="recorder"):
        super().__init__([operand], name=name)
        self.activations, self.gradients = [], []

    def infer_outputs(self):
        operand = self.inputs[0]
        return [C.output_variable(operand.shape, operand.dtype, operand.dynamic_axes)]

    def forward(self, argument, device=None, outputs_to_retain=None):
        self.activations.append(np.array(argument))
        return None, argument

    def backward(self, state, root_gradients):
        self.gradients.append(np.array(root_gradients))
        return root_gradients


class StatelessIdentity(RecordingIdentity):
    def serialize(self):
        return None

    @staticmethod
    def deserialize(inputs, name, state):
        return StatelessIdentity(inputs[0], name)


class VersionedIdentity(RecordingIdentity):
    def serialize(self):
        return {"schema_version": 7}

    @staticmethod
    def deserialize(inputs, name, state):
        return VersionedIdentity(inputs[0], name)


class RetypingIdentity(C.UserFunction):
    def __init__(self, operand):
        super().__init__([operand])

    def infer_outputs(self):
        operand = self.inputs[0]
        return [C.output_variable(operand.shape, operand.dtype, operand.dynamic_axes)]

    def forward(self, argument, device=None, outputs_to_retain=None):
        return None, argument

    def clone(self, cloned_inputs):
        cloned_inputs[0].__class__ = C.Variable  # In CNTK 2.7 this retypes only a temporary SWIG proxy.
        return RetypingIdentity(cloned_inputs[0])


def test_model_loads_when_user_serialize_returns_none(tmpdir):
    path = str(tmpdir.join("stateless.model"))
    C.negate(C.user_function(StatelessIdentity(C.input_variable(2)))).save(path)
    np.testing.assert_array_equal(C.load_model(path).eval(np.float32([[9, -4]])), [[-9, 4]])


def test_user_function_found_by_name_exposes_serialized_state():
    model = C.tanh(C.user_function(VersionedIdentity(C.input_variable(2), "versioned")))
    assert model.find_by_name("versioned").serialize()["state"]["schema_version"] == 7


def test_assigning_class_in_user_function_clone_leaves_the_parameter_intact():
    weight = C.parameter(2, init=3)
    clone = C.negate(C.user_function(RetypingIdentity(weight))).clone("share")
    assert isinstance(weight, C.Parameter)
    assert [parameter.uid for parameter in clone.parameters] == [weight.uid]


@contextlib.contextmanager
def enable_checked_mode():
    C.debugging.set_checked_mode(True)
    try:
        yield
    finally:
        C.debugging.set_checked_mode(False)


def test_checked_mode_calls_user_forward_once_per_evaluation():
    prices = C.input_variable(3)
    recorder = RecordingIdentity(prices * 2)
    model = C.user_function(recorder)
    with enable_checked_mode():
        model.eval({prices: np.float32([[4, 5, 6]])})
    assert len(recorder.activations) == 1


def test_trainer_calls_user_backward_for_input_that_needs_gradient():
    pixels = C.input_variable(2, needs_gradient=True)
    recorder = RecordingIdentity(pixels)
    weights = C.parameter(init=np.float32([3, -5]))
    loss = C.reduce_sum(C.user_function(recorder) * weights)
    trainer = C.Trainer(loss, (loss, None), [C.sgd([weights], C.learning_parameter_schedule(0.1))])
    trainer.train_minibatch({pixels: np.float32([[1, 1]])})
    assert trainer.previous_minibatch_loss_average == -2
    assert [gradient.ravel().tolist() for gradient in recorder.gradients] == [[3, -5]]


def test_a_stage_and_the_main_program_share_one_call_of_forward():
    x = C.sequence.input_variable(1)
    recorder = RecordingIdentity(x)
    selected = C.sequence.gather(recorder, C.greater(recorder, 1)).eval([[1, 2, 3]])
    assert (selected[0].ravel().tolist(), len(recorder.activations)) == ([2, 3], 1)


def test_grad_calls_backward_for_a_leaf_that_was_not_requested():
    recorder, weight = RecordingIdentity(C.input_variable(1, needs_gradient=True)), C.parameter(1, init=3)
    assert (recorder * weight).grad([[2]], [weight]) == 2
    assert recorder.gradients == [3]


def test_checked_mode_calls_forward_and_backward_once_for_each_step_of_a_loop():
    x, state, weight = C.sequence.input_variable(1), C.placeholder(1), C.parameter(1, init=2)
    recorder = RecordingIdentity(weight * C.sequence.past_value(state) + x)
    total = C.user_function(recorder)
    total.replace_placeholders({state: total.output})
    trainer = C.Trainer(total, total, C.sgd([weight], 1))
    with enable_checked_mode():
        trainer.train_minibatch({x: [[1, 1, 1]]})
    assert (len(recorder.activations), len(recorder.gradients), weight.value) == (3, 3, pytest.approx(0, abs=1e-6))


def test_trainer_takes_a_forward_that_changes_lengths():
    x, weight = C.sequence.input_variable(3), C.parameter(3, init=1)
    loss = C.reduce_sum(Simple(x, lambda xs: [x[:1] for x in xs]) * weight)
    trainer = C.Trainer(None, loss, C.sgd([weight], 1))
    trainer.train_minibatch({x: [A, A]})
    assert trainer.total_number_of_samples_seen == 2
    assert_array_equal(weight.value, 1 - A[0])
