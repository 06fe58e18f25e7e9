"""Variables, functions and their types. Nothing here computes."""

from cntk_layers.graph.axis import Axis
from cntk_layers.graph.blocks import BlockFunction, as_block
from cntk_layers.graph.cloning import CloneMethod
from cntk_layers.graph.device import DeviceDescriptor, DeviceKind, cpu
from cntk_layers.graph.function import Function, as_composite, combine
from cntk_layers.graph.initializers import (
    DefaultParamInitScale,
    SentinelValueForInferParamInitRank,
    bilinear,
    glorot_normal,
    glorot_uniform,
    he_normal,
    he_uniform,
    initializer_with_rank,
    normal,
    truncated_normal,
    uniform,
    xavier,
)
from cntk_layers.graph.options import (
    default_options,
    default_options_for,
    default_override_or,
    get_default_override,
    get_global_option,
    is_default_override,
    set_global_option,
)
from cntk_layers.graph.record import Record
from cntk_layers.graph.seeds import SentinelValueForAutoSelectRandomSeed
from cntk_layers.graph.types import DATATYPE, FreeDimension, InferredDimension
from cntk_layers.graph.variable import (
    Constant,
    Parameter,
    Variable,
    constant,
    input,
    input_variable,
    output_variable,
    parameter,
    placeholder,
)

__all__ = [
    "Axis",
    "BlockFunction",
    "CloneMethod",
    "Constant",
    "DATATYPE",
    "DefaultParamInitScale",
    "DeviceDescriptor",
    "DeviceKind",
    "FreeDimension",
    "Function",
    "InferredDimension",
    "Parameter",
    "Record",
    "SentinelValueForAutoSelectRandomSeed",
    "SentinelValueForInferParamInitRank",
    "Variable",
    "as_block",
    "as_composite",
    "bilinear",
    "combine",
    "constant",
    "cpu",
    "default_options",
    "default_options_for",
    "default_override_or",
    "get_default_override",
    "get_global_option",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "initializer_with_rank",
    "input",
    "input_variable",
    "is_default_override",
    "normal",
    "output_variable",
    "parameter",
    "placeholder",
    "set_global_option",
    "truncated_normal",
    "uniform",
    "xavier",
]
