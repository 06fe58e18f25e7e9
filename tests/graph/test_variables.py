"""The arguments that programs pass to the constructors of variables."""

import numpy as np
import pytest

import cntk_layers as C


def test_dtype_accepts_integer_data_type_codes():
    """Codes 1 (or True) and 2 are float32 and float64; programs pass them as the second positional argument."""
    assert [C.input_variable(8, code).dtype for code in (1, True, 2)] == [np.float32, np.float32, np.float64]


def test_placeholder_accepts_string_as_unknown_shape():
    operand = C.placeholder("hidden_state")
    model = C.square(operand).replace_placeholders({operand: C.input_variable(2)})
    np.testing.assert_array_equal(model.eval(np.float32([[3, -4]])), [[9, 16]])


def test_parameter_ignores_shape_when_init_is_array():
    embeddings = np.full((3, 4), 0.5, np.float32)
    np.testing.assert_array_equal(C.parameter(embeddings, embeddings).value, embeddings)


def test_unsupported_data_type_code_is_refused():
    with pytest.raises(ValueError, match="data type code 5"):
        C.input_variable(8, 5)
