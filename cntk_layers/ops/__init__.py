"""Operations, by family. Each has its type rule beside its JAX lowering."""

from types import ModuleType as _ModuleType

from cntk_layers.ops import onnx, operators, random, sequence
from cntk_layers.ops.activations import (
    elu,
    gelu,
    hard_sigmoid,
    leaky_relu,
    param_relu,
    relu,
    selu,
    sigmoid,
    silu,
    softplus,
    softsign,
    straight_through_impl,
    tanh,
)
from cntk_layers.ops.arithmetic import (
    element_divide,
    element_select,
    element_times,
    log_add_exp,
    mean,
    minus,
    per_dim_mean_variance_normalize,
    plus,
    pow,
    reciprocal,
    sum,
)
from cntk_layers.ops.comparisons import (
    clip,
    element_and,
    element_max,
    element_min,
    element_not,
    element_or,
    element_xor,
    equal,
    greater,
    greater_equal,
    less,
    less_equal,
    not_equal,
)
from cntk_layers.ops.composing import associative_multi_arg
from cntk_layers.ops.elementary import (
    abs,
    acos,
    asin,
    asinh,
    atan,
    atanh,
    ceil,
    cos,
    cosh,
    erf,
    exp,
    floor,
    log,
    negate,
    round,
    sin,
    sinh,
    sqrt,
    square,
    tan,
)
from cntk_layers.ops.fills import eye_like, ones_like, zeros_like
from cntk_layers.ops.flow import alias, assign, cast, custom_proxy_op, stop_gradient
from cntk_layers.ops.linear import (
    TIMES_NO_INFERRED_INPUT_RANK,
    TIMES_REDUCE_SEQUENCE_AXIS_WITHOUT_INFERRED_INPUT_RANK,
    times,
    times_transpose,
)
from cntk_layers.ops.logit_losses import (
    binary_cross_entropy_with_logits,
    focal_loss_with_logits,
    kl_divergence_with_softmax,
)
from cntk_layers.ops.lookup import gather, one_hot
from cntk_layers.ops.losses import (
    binary_cross_entropy,
    cosine_distance,
    cross_entropy_with_softmax,
    fmeasure,
    squared_error,
    weighted_binary_cross_entropy,
)
from cntk_layers.ops.metrics import classification_error
from cntk_layers.ops.nn import *
from cntk_layers.ops.random import auto_select
from cntk_layers.ops.reductions import (
    argmax,
    argmin,
    reduce_l1,
    reduce_l2,
    reduce_log_sum_exp,
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_prod,
    reduce_sum,
    reduce_sum_square,
)
from cntk_layers.ops.scores import hardmax, log_softmax, softmax, top_k
from cntk_layers.ops.sequence.axes import reconcile_dynamic_axes
from cntk_layers.ops.sequence.conversions import to_batch, to_sequence, to_sequence_like, unpack_batch
from cntk_layers.ops.shaping import expand_dims, flatten, reshape, squeeze, swapaxes, transpose
from cntk_layers.ops.slicing import CONSTANT_PAD, REFLECT_PAD, SYMMETRIC_PAD, pad, slice, splice
from cntk_layers.ops.stochastic import dropout
from cntk_layers.ops.structured import *
from cntk_layers.ops.user import *

# Of the submodules, only two are public: the others' names would shadow users' own.
__all__ = [name for name, item in globals().items() if name[0] != "_" and not isinstance(item, _ModuleType)]
__all__ += ["random", "sequence"]
