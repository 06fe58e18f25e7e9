"""The forms in which toolkits exchange the weights of layers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

#: The `var_type` of a dict of parameters.
DictParameterType = "DictParameter"


class Conv2DAttr(NamedTuple):
    """Describes a convolution."""

    filter_shape: tuple[int, ...]
    num_filters: int


class Conv2DArgs(NamedTuple):
    """A convolution's weights. `W` is (filters, channels, *filter_shape), without `channels` if there is one."""

    W: np.ndarray
    b: np.ndarray | None


class RnnAttr(NamedTuple):
    """Describes one LSTM layer. `forget_bias` is for toolkits whose cells add one; ours and PyTorch's do not."""

    bidirectional: bool
    op_type: str
    input_dim: int
    hidden_dim: int
    forget_bias: float


class RnnArgs(NamedTuple):
    """An LSTM layer's weights as `layers.LSTM` holds them. The backward ones are None without that direction."""

    fw_W: np.ndarray
    fw_H: np.ndarray
    fw_b: np.ndarray
    bw_W: np.ndarray | None = None
    bw_H: np.ndarray | None = None
    bw_b: np.ndarray | None = None


class EmbedAttr(NamedTuple):
    """Describes an embedding: the word of each row, and the number of rows. It is exchanged word by word."""

    dict: Sequence[Any]
    input_dim: int


def to_convolution_args(kernel: np.ndarray, bias: np.ndarray | None, attr: Conv2DAttr) -> Conv2DArgs:
    kernel = kernel.reshape(attr.num_filters, -1, *attr.filter_shape)
    return Conv2DArgs(kernel[:, 0] if kernel.shape[1] == 1 else kernel, None if bias is None else bias.ravel())


def count_lstm_directions(attr: RnnAttr) -> int:
    if attr.op_type != "lstm":
        raise NotImplementedError(f"only op_type='lstm' can be exchanged, got {attr.op_type!r}")
    return 2 if attr.bidirectional else 1


def swap_gates(weights: np.ndarray) -> np.ndarray:
    """From cuDNN's gate order (i, f, g, o) to CNTK's (i, g, f, o), or back, along the first axis."""
    i, second, third, o = np.split(weights, 4)
    return np.concatenate([i, third, second, o])


def match_by_key(targets: Mapping[str, Any], values: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """Each target with the value of its key. None stands for a weight that a layer lacks."""
    expected_keys, actual_keys = ([key for key, item in side.items() if item is not None] for side in (targets, values))
    if set(expected_keys) != set(actual_keys):
        raise ValueError(f"expected values for {expected_keys}, got them for {actual_keys}")
    return [(targets[key], values[key]) for key in expected_keys]


def reshape_to_targets(pairs: Iterable[tuple[Any, Any]]) -> list[tuple[Any, np.ndarray]]:
    """Each value in its target's shape, from which it may differ in axes of size 1. All are checked at once."""
    checked = []
    for target, value in pairs:
        if np.squeeze(value).shape != tuple(size for size in target.shape if size != 1):
            raise ValueError(f"weights of shape {tuple(target.shape)} cannot take a value of shape {np.shape(value)}")
        checked.append((target, np.reshape(value, tuple(target.shape))))
    return checked


def split_table(table: np.ndarray, attr: EmbedAttr) -> dict[Any, np.ndarray]:
    if not len(attr.dict) == attr.input_dim == len(table):
        raise ValueError(f"the table has {len(table)} rows, but {len(attr.dict)} words and input_dim={attr.input_dim}")
    return dict(zip(attr.dict, table, strict=True))


def stack_table(vectors: Mapping[Any, np.ndarray], attr: EmbedAttr) -> np.ndarray:
    for word in attr.dict:
        if word not in vectors:
            raise ValueError(f"there is no vector for the word {word!r}")
    return np.stack([vectors[word] for word in attr.dict])
