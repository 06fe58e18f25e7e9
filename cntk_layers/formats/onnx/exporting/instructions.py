"""The registry of converters, and the conversion of one instruction."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cntk_layers.compiler.ir.graph import Instruction
from cntk_layers.formats.onnx.exporting.builder import Builder
from cntk_layers.formats.onnx.exporting.tensors import Tensor
from cntk_layers.graph.variable import Constant, Variable

#: (builder, *operands, **attributes) -> the outputs. A plain name has the dynamic axes of the widest operand.
Converter = Callable[..., str | Tensor | Sequence[str | Tensor]]

CONVERTERS: dict[str, Converter] = {}
#: Ops that return their operand's value in inference mode.
IDENTITY_OPS = ("NoOp", "StopGradient", "Dropout")
# Ops whose operands keep their own element types.
_MIXED_TYPE_OPS = {"Cast", "Gather", "ToSequenceOp", "GatherPacked", "ScatterPacked", "PackedIndex", "Where"}
_MIXED_TYPE_OPS |= {"OnnxElementwise", "OnnxGatherElements", "OnnxScatterElements", "CTCLoss"}


def converts[T: Converter](*op_names: str) -> Callable[[T], T]:
    def register(converter: T) -> T:
        CONVERTERS.update(dict.fromkeys(op_names, converter))
        return converter

    return register


def is_constant_scalar(variable: Variable, value: float) -> bool:
    return isinstance(variable, Constant) and variable.value.size == 1 and variable.value.item() == value


def make_export_error(subject: object, cause: object) -> ValueError:
    return ValueError(f"cannot export {subject} to ONNX: {cause}")


def convert_instruction(builder: Builder, instruction: Instruction) -> None:
    op, attributes, node_count = instruction.op, instruction.attributes, len(builder.nodes)
    if op.name not in CONVERTERS:
        raise make_export_error(instruction.label, "ONNX has no such op")
    builder.output = instruction.outputs[0]
    dtype = None if op.name in _MIXED_TYPE_OPS else builder.dtype
    # A fill op reads only its operand's type. So does any reference, which may have no tensor yet inside a loop.
    is_fill = "new_shape" in attributes and bool(op.references)
    operands = [
        builder.get_tensor(variable, dtype)
        if builder.has_tensor(variable) and not is_fill
        else _make_zeros(builder, variable)
        for variable in instruction.inputs
    ]
    try:
        results = CONVERTERS[op.name](builder, *operands, **attributes)
    except ValueError as error:
        raise make_export_error(instruction.label, error) from None
    dynamic_rank = max((x.dynamic_rank for x in operands), default=0)
    results = [results] if isinstance(results, (str, Tensor)) else results
    for output, result in zip(instruction.outputs, results, strict=True):
        tensor = result if isinstance(result, Tensor) else Tensor(result, dynamic_rank, output)
        builder.tensors[output] = tensor._replace(variable=output)
    if instruction.node and instruction.node.name and len(builder.nodes) > node_count:
        builder.nodes[-1].name = builder.reserve_name(instruction.node.name)


def _make_zeros(builder: Builder, variable: Variable) -> Tensor:
    return Tensor(builder.Expand(0.0, [max(size, 1) for size in variable.shape]), 0, variable)
