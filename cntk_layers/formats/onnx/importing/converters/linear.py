"""Matrix multiplications and `Einsum`."""

from __future__ import annotations

import collections
import string
from collections.abc import Hashable, Sequence

from cntk_layers import ops
from cntk_layers.formats.onnx.importing.alignment import Labels, align
from cntk_layers.formats.onnx.importing.converters.elementwise import accumulate_exactly, compute
from cntk_layers.formats.onnx.importing.converters.shapes import move_tensor_axis
from cntk_layers.formats.onnx.importing.nodes import Node, converts
from cntk_layers.formats.onnx.importing.tensors import Value, is_float
from cntk_layers.graph.function import apply
from cntk_layers.ops.onnx.tensors import EINSUM


def _contract(values: Sequence[Value], labels: Sequence[Labels], result_labels: Labels) -> Value:
    along = {label for own in labels for label in own if label not in result_labels or own.count(label) > 1}

    def contract_floats(*floats: Value) -> Value:
        alignment = align(floats, labels, along=along, neutral_value=0)
        letters = dict(zip(alignment.sizes, string.ascii_letters, strict=False))
        *terms, result_term = (
            "".join(letters[label] for label in alignment.get_static_labels(own)) for own in (*labels, result_labels)
        )
        left, right = terms[0], terms[-1]
        is_matrix = len(terms) == len(set(right)) == len(right) == 2 and not alignment.variables[1].dynamic_axes
        if is_matrix and left[-1:] == right[0] and result_term == left[:-1] + right[1]:
            variable = ops.times(alignment.variables[0], alignment.variables[1])
        else:
            variable = apply(EINSUM, *alignment.variables, equation=f"{','.join(terms)}->{result_term}")
        return alignment.create_result(variable, floats[0].dtype, result_labels)

    return accumulate_exactly(contract_floats, *values)


def multiply_matrices(left: Value, right: Value) -> Value:
    """NumPy's `matmul`."""
    rows, columns = ["row"] * (left.rank > 1), ["column"] * (right.rank > 1)
    labels: list[Labels] = [[*range(2 - left.rank, 0), *rows, "inner"], [*range(2 - right.rank, 0), "inner", *columns]]
    return _contract([left, right], labels, [*range(2 - max(left.rank, right.rank), 0), *rows, *columns])


@converts("MatMul")
def _convert_matmul(node: Node) -> Value:
    return multiply_matrices(*node.get_inputs())


@converts("Gemm")
def _convert_gemm(node: Node) -> Value:
    def scale(x: Value, attribute_name: str) -> Value:
        factor = node.get_attribute(attribute_name)
        if factor % 1 and not is_float(x.dtype):
            raise ValueError(f"its {attribute_name} must be an integer for the element type {x.dtype}")
        return x if factor == 1 else compute("Mul", x, factor)

    # Before opset 7, this permits the broadcasting of C.
    node.skip_attributes("broadcast")
    left, right = (
        move_tensor_axis(node.get_input(index), -2, -1) if node.get_attribute(name) else node.get_input(index)
        for index, name in enumerate(("transA", "transB"))
    )
    result = scale(multiply_matrices(left, right), "alpha")
    bias = node.get_input(2) if node.has_input(2) else None
    return compute("Add", result, scale(bias, "beta")) if node.get_attribute("beta") and bias else result


def _parse_term(term: str, ellipsis_rank: int) -> list[Hashable]:
    before, ellipsis, after = term.partition("...")
    return [*before, *(range(-ellipsis_rank, 0) if ellipsis else ()), *after]


@converts("Einsum")
def _convert_einsum(node: Node) -> Value:
    values, equation = node.get_inputs(), node.get_required_attribute("equation").replace(" ", "")
    operand_terms, arrow, result_term = equation.partition("->")
    terms = operand_terms.split(",")
    ellipsis_ranks = [x.rank - len(term.replace("...", "")) for x, term in zip(values, terms, strict=True)]
    if not arrow:
        counts = collections.Counter(filter(str.isalpha, operand_terms))
        result_term = "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    return _contract(
        values, list(map(_parse_term, terms, ellipsis_ranks)), _parse_term(result_term, max(ellipsis_ranks))
    )
