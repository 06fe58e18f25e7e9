"""What `help` shows of the public API."""

import inspect
import pydoc
import re

import pytest

import cntk as C

#: The packages whose public functions and classes must be documented in full.
DOCUMENTED_PACKAGES = ("cntk_layers.layers", "cntk_layers.ops", "cntk_layers.learners", "cntk_layers.readers")
PUBLIC_MODULES = (C, C.layers, C.ops, C.sequence, C.random, C.losses, C.learners, C.io, C.io.transforms)

#: The classes whose constructors and public methods must be documented in full.
CONSTRUCTED_CLASSES = (
    *(C.Axis, C.Variable, C.Parameter, C.Constant, C.Value, C.NDArrayView, C.UserFunction),
    *(C.Trainer, C.Evaluator, C.TrainingSession, C.CheckpointConfig, C.CrossValidationConfig, C.TestConfig),
    *(C.Vocabulary, C.callbacks.Callback, C.decoding.Decoder, C.io.MinibatchSource, C.io.MinibatchData),
)
#: Users get instances of these from other calls, so only their methods are checked.
RETURNED_CLASSES = (C.Function, C.FitHistory)
OTHER_CALLABLES = (
    *(C.training_session, C.minibatch_size_schedule, C.logging.History.plot),
    *(C.Learner.update, C.Learner.reset_learning_rate, C.Learner.restore_from_checkpoint),
)


def list_public_methods(owner):
    members = (getattr(owner, name) for name in dir(owner) if not name.startswith("_"))
    return [inspect.unwrap(getattr(each, "__func__", each)) for each in members if inspect.isroutine(each)]


def list_public_callables():
    members = {getattr(module, name) for module in PUBLIC_MODULES for name in module.__all__ if is_own(module, name)}
    methods = [method for owner in (*CONSTRUCTED_CLASSES, *RETURNED_CLASSES) for method in list_public_methods(owner)]
    own_methods = [method for method in methods if inspect.isfunction(method)]
    return sorted({*members, *CONSTRUCTED_CLASSES, *OTHER_CALLABLES, *own_methods}, key=get_full_name)


def is_own(module, name):
    member = getattr(module, name)
    is_callable = inspect.isfunction(member) or inspect.isclass(member)
    return is_callable and member.__module__.startswith(DOCUMENTED_PACKAGES)


def get_full_name(member):
    return f"{member.__module__}.{member.__qualname__}"


def get_section(docstring, title):
    match = re.search(rf"^{title}:\n((?: +.*\n?)+)", docstring, re.MULTILINE)
    return match[1] if match else ""


def list_parameters(member):
    function = member.__init__ if inspect.isclass(member) else member
    if not inspect.isfunction(function) or not function.__module__.startswith("cntk_layers"):
        return []
    return [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]


def is_method(member):
    return "." in member.__qualname__ or "self" in inspect.signature(member).parameters


def list_documentation_gaps(member):
    docstring = inspect.getdoc(member) or ""
    sections = get_section(docstring, "Args") + get_section(docstring, "Attributes")
    documented = re.findall(r"^    \**(\w+): \S", sections, re.MULTILINE)
    gaps = [parameter.name for parameter in list_parameters(member) if parameter.name not in documented]
    has_result = inspect.isfunction(member) and inspect.signature(member).return_annotation not in ("None", None)
    # The summary line of an accessor describes its result.
    is_accessor = has_result and is_method(member) and docstring and not list_parameters(member)
    return [*gaps, "Returns"] if has_result and not is_accessor and not get_section(docstring, "Returns") else gaps


def test_every_public_parameter_and_result_is_documented():
    gaps = {get_full_name(member): list_documentation_gaps(member) for member in list_public_callables()}
    assert len(gaps) > 350
    assert {name: missing for name, missing in gaps.items() if missing} == {}


def test_methods_of_every_kind_are_checked():
    methods = [C.Function.clone, C.Function.load, C.Function.fit, C.Vocabulary.build, C.Trainer.train_minibatch]
    assert set(map(get_full_name, methods)) <= set(map(get_full_name, list_public_callables()))


def test_an_undocumented_parameter_is_found():
    def scale(x, factor, name):
        """Multiply `x` by `factor`.

        Args:
            x: The operand.
            name:
        """

    scale.__module__ = "cntk_layers.ops"
    assert list_documentation_gaps(scale) == ["factor", "name", "Returns"]


def test_no_public_parameter_is_untyped():
    # `(*args: Any, **kwargs: Any)` lets a subclass override these with the parameters that it needs.
    overridden_methods = (C.UserFunction.forward, C.UserFunction.backward)
    untyped = [
        f"{get_full_name(member)}({parameter.name})"
        for member in list_public_callables()
        for parameter in list_parameters(member)
        if parameter.annotation in ("Any", parameter.empty) and member not in overridden_methods
    ]
    assert untyped == []


@pytest.mark.parametrize(
    ("factory", "option", "expected"),
    [
        (C.layers.Dense, "activation", "identity"),
        (C.layers.Dense, "init", "glorot_uniform()"),
        (C.layers.Dense, "bias", "True"),
        (C.layers.LSTM, "activation", "tanh"),
        (C.layers.PositionalEmbedding, "init", "normal(0.02)"),
        (C.input_variable, "dtype", "float32"),
    ],
)
def test_help_shows_defaults_as_a_program_writes_them(factory, option, expected):
    assert re.search(rf"\b{option}: [^=]+ = {re.escape(expected)}[,)\n]", pydoc.render_doc(factory))


@pytest.mark.parametrize("call", ["uniform(1.0)", "he_normal(0.5, filter_rank=2, seed=0)", "bilinear(3, 4)"])
def test_an_initializer_shows_the_call_that_creates_it(call):
    assert repr(eval(call, vars(C).copy())) == call
