"""A selective state-space block. Its step is elementwise and affine in the state, so a GPU runs it as a scan."""

from __future__ import annotations

import math
import numbers

import numpy as np

from cntk_layers import ops
from cntk_layers.graph import BlockFunction, Function, Parameter, Variable, glorot_uniform, uniform
from cntk_layers.graph.operand import Operand
from cntk_layers.graph.type_aliases import InitializerLike
from cntk_layers.layers.factory import Default, layer
from cntk_layers.layers.linear import Dense
from cntk_layers.layers.recurrences import Recurrence
from cntk_layers.layers.vision import RMSNormalization
from cntk_layers.layers.vision.step_windows import shift_steps

#: The initial step sizes of the channels are spread geometrically over this range.
_STEP_SIZE_RANGE = (0.001, 0.1)
#: The step sizes are computed from one value for every so many inputs.
_INPUTS_PER_STEP_RANK = 16


def _create_depthwise_convolution(size: int, filter_size: int) -> Function:
    """A causal convolution of each channel alone. CNTK 2.7 cannot run `Convolution` with `groups` on such steps."""
    W = Parameter((filter_size, size), uniform(filter_size**-0.5), name="W")
    b = Parameter(size, 0, name="b")

    @BlockFunction("DepthwiseConvolution", "convolution")
    def convolve(x: Variable) -> Operand:
        terms = (shift_steps(x, index + 1 - filter_size) * W[index] for index in range(filter_size))
        return ops.silu(ops.squeeze(ops.plus(*terms, b), 0))

    return convolve


def _create_selective_scan(size: int, state_size: int, step_rank: int, init: InitializerLike) -> Function:
    """The state-space model: sequences of `size` channels, each with `state_size` states, to `size` outputs."""
    initial_step_sizes = np.geomspace(*_STEP_SIZE_RANGE, size)
    selection = Dense(step_rank + 2 * state_size, None, init, bias=False, name="selection")
    step_size = Dense(size, ops.softplus, init, bias=True, init_bias=np.log(np.expm1(initial_step_sizes)), name="step")
    # Channels are the last axis, along which the CPU vectorizes.
    A_log = Parameter((state_size, size), np.log(np.arange(1, state_size + 1)[:, None] * np.ones(size)), name="A_log")
    D = Parameter(size, 1, name="D")

    @BlockFunction("SelectiveScan", "scan")
    def scan(x: Variable) -> Operand:
        selected = selection(x)
        delta = step_size(selected[:step_rank])
        B = ops.reshape(selected[step_rank : step_rank + state_size], (state_size, 1))
        C = ops.reshape(selected[step_rank + state_size :], (state_size, 1))
        decay = ops.exp(delta * -ops.exp(A_log))
        states = Recurrence(lambda h, update: decay * h + update, False, 0)(B * (delta * x))
        return ops.reduce_sum(states * C, axis=0, keepdims=False) + D * x

    return scan


@layer
def MambaBlock(
    shape: int,
    state_size: int = 16,
    filter_size: int = 4,
    expansion: int = 2,
    init: InitializerLike = Default(glorot_uniform()),
    epsilon: float = Default(0.00001),
    name: str = "",
) -> Function:
    """A selective state-space block (Gu and Dao, 2023), with RMS normalization and a skip connection.

    It is causal, and its state does not grow with the sequence. Stack it as you would `TransformerBlock`.

    Args:
        shape: The size of the input and of the output.
        state_size: The number of states of each inner channel.
        filter_size: The number of steps that the causal depthwise convolution reads.
        expansion: The number of inner channels, as a multiple of `shape`.
        init: The initializer of the matrices.
        epsilon: The `epsilon` of the `RMSNormalization`.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from a sequence of `shape` to a sequence of `shape` with the same dynamic axes.

    Example:
        >>> C.layers.MambaBlock(8)(C.sequence.input_variable(8)).scan.A_log.shape
        (16, 16)
    """
    sizes = {"shape": shape, "state_size": state_size, "filter_size": filter_size, "expansion": expansion}
    for option, value in sizes.items():
        if not isinstance(value, numbers.Integral) or value < 1:
            raise ValueError(f"MambaBlock: {option} must be a positive integer, got {value!r}")
    inner_size = expansion * shape
    normalize = RMSNormalization(epsilon, name="norm")
    widen = Dense(2 * inner_size, None, init, bias=False, name="widen")
    convolve = _create_depthwise_convolution(inner_size, filter_size)
    scan = _create_selective_scan(inner_size, state_size, math.ceil(shape / _INPUTS_PER_STEP_RANK), init)
    narrow = Dense(shape, None, init, bias=False, name="narrow")

    @BlockFunction("MambaBlock", name)
    def mamba_block(x: Variable) -> Operand:
        widened = widen(normalize(x))
        return x + narrow(scan(convolve(widened[:inner_size])) * ops.silu(widened[inner_size:]))

    return mamba_block
