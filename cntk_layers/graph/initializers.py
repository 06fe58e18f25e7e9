"""Random starting values for parameters."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from cntk_layers.graph.types import Shape

DefaultParamInitScale = 1.0
SentinelValueForInferParamInitRank = 2**31 - 1
_INFER = SentinelValueForInferParamInitRank


@dataclasses.dataclass(frozen=True)
class Initializer:
    """A recipe for a parameter's values, applied once its shape is known."""

    kind: str
    scale: float
    output_rank: int = _INFER
    filter_rank: int = _INFER
    seed: int | None = None
    kernel: Shape = ()

    def __repr__(self) -> str:
        """The call that creates it, without the arguments that have their default."""
        if self.kind == "bilinear":
            return f"bilinear{self.kernel[::-1]}"
        has_default_scale = self.scale == DefaultParamInitScale and self.kind not in ("uniform", "truncated_normal")
        options = {"output_rank": self.output_rank, "filter_rank": self.filter_rank, "seed": self.seed}
        arguments = [] if has_default_scale else [str(self.scale)]
        arguments += [f"{name}={value}" for name, value in options.items() if value not in (None, _INFER)]
        return f"{self.kind}({', '.join(arguments)})"

    def draw(self, shape: Shape, dtype: Any, seed: int) -> np.ndarray:
        if self.kind == "bilinear":
            return self._create_bilinear_kernel(shape).astype(dtype)
        rng = np.random.default_rng(seed)
        precision = np.float64 if dtype == np.float64 else np.float32
        if self.kind.endswith("normal"):
            values = rng.standard_normal(shape, precision)
            while self.kind == "truncated_normal" and (outside := np.abs(values) > 2).any():
                values[outside] = rng.standard_normal(outside.sum())
        else:
            values = rng.random(shape, precision)
            values *= 2
            values -= 1
        values *= self.scale * self._compute_scale(shape)
        return values.astype(dtype, copy=False)

    def _create_bilinear_kernel(self, shape: Shape) -> np.ndarray:
        if len(shape) != 4 or shape[0] != shape[1] or shape[2:] != self.kernel:
            raise RuntimeError(f"bilinear fills a kernel of shape (C, C, *{self.kernel}), got {shape}")
        rows, columns = (1 - np.abs(np.arange(size) - (size - 1) / 2) / ((size + 1) // 2) for size in self.kernel)
        return np.multiply.outer(np.eye(shape[0]), np.outer(rows, columns))

    def _compute_scale(self, shape: Shape) -> float:
        if self.kind in ("uniform", "normal", "truncated_normal"):
            return 1.0
        fan_in, fan_out = self._compute_fans(shape)
        numerator = {"xavier": 3, "glorot_uniform": 6, "glorot_normal": 2, "he_uniform": 6, "he_normal": 2}
        return math.sqrt(numerator[self.kind] / (fan_in + fan_out if "glorot" in self.kind else fan_in))

    def _compute_fans(self, shape: Shape) -> tuple[int, int]:
        output_rank = 1 if self.output_rank == _INFER else self.output_rank
        filter_rank = 0 if self.filter_rank == _INFER else self.filter_rank
        if abs(output_rank) + filter_rank > len(shape):
            raise ValueError(f"{self.kind} cannot tell inputs from outputs in a parameter of shape {shape}")
        channels = shape[: len(shape) - filter_rank]
        outputs = channels[:-output_rank] if output_rank < 0 else channels[len(channels) - output_rank :]
        return math.prod(shape) // math.prod(outputs), math.prod(outputs) * math.prod(shape[len(channels) :])


def normal(
    scale: float = DefaultParamInitScale, output_rank: int = _INFER, filter_rank: int = _INFER, seed: int | None = None
) -> Initializer:
    """Normal values with standard deviation `scale`.

    Args:
        scale: The standard deviation.
        output_rank: Has no effect on the values.
        filter_rank: Has no effect on the values.
        seed: The random seed. By default each parameter gets its own.

    Returns:
        An initializer for the `init` of a layer or a parameter.
    """
    return Initializer("normal", scale, output_rank, filter_rank, seed)


def xavier(
    scale: float = DefaultParamInitScale, output_rank: int = _INFER, filter_rank: int = _INFER, seed: int | None = None
) -> Initializer:
    """Uniform values within `scale` * sqrt(3 / fan_in).

    Args:
        scale: A factor on all values.
        output_rank: The number of output axes, as in `initializer_with_rank`. Layers set it.
        filter_rank: The number of trailing filter axes. Layers set it.
        seed: The random seed. By default each parameter gets its own.

    Returns:
        An initializer for the `init` of a layer or a parameter.
    """
    return Initializer("xavier", scale, output_rank, filter_rank, seed)


def glorot_uniform(
    scale: float = DefaultParamInitScale, output_rank: int = _INFER, filter_rank: int = _INFER, seed: int | None = None
) -> Initializer:
    """Uniform values within `scale` * sqrt(6 / (fan_in + fan_out)).

    Args:
        scale: A factor on all values.
        output_rank: The number of output axes, as in `initializer_with_rank`. Layers set it.
        filter_rank: The number of trailing filter axes. Layers set it.
        seed: The random seed. By default each parameter gets its own.

    Returns:
        An initializer for the `init` of a layer or a parameter.
    """
    return Initializer("glorot_uniform", scale, output_rank, filter_rank, seed)


def glorot_normal(
    scale: float = DefaultParamInitScale, output_rank: int = _INFER, filter_rank: int = _INFER, seed: int | None = None
) -> Initializer:
    """Normal values with standard deviation `scale` * sqrt(2 / (fan_in + fan_out)).

    Args:
        scale: A factor on all values.
        output_rank: The number of output axes, as in `initializer_with_rank`. Layers set it.
        filter_rank: The number of trailing filter axes. Layers set it.
        seed: The random seed. By default each parameter gets its own.

    Returns:
        An initializer for the `init` of a layer or a parameter.
    """
    return Initializer("glorot_normal", scale, output_rank, filter_rank, seed)


def he_uniform(
    scale: float = DefaultParamInitScale, output_rank: int = _INFER, filter_rank: int = _INFER, seed: int | None = None
) -> Initializer:
    """Uniform values within `scale` * sqrt(6 / fan_in).

    Args:
        scale: A factor on all values.
        output_rank: The number of output axes, as in `initializer_with_rank`. Layers set it.
        filter_rank: The number of trailing filter axes. Layers set it.
        seed: The random seed. By default each parameter gets its own.

    Returns:
        An initializer for the `init` of a layer or a parameter.
    """
    return Initializer("he_uniform", scale, output_rank, filter_rank, seed)


def he_normal(
    scale: float = DefaultParamInitScale, output_rank: int = _INFER, filter_rank: int = _INFER, seed: int | None = None
) -> Initializer:
    """Normal values with standard deviation `scale` * sqrt(2 / fan_in).

    Args:
        scale: A factor on all values.
        output_rank: The number of output axes, as in `initializer_with_rank`. Layers set it.
        filter_rank: The number of trailing filter axes. Layers set it.
        seed: The random seed. By default each parameter gets its own.

    Returns:
        An initializer for the `init` of a layer or a parameter.
    """
    return Initializer("he_normal", scale, output_rank, filter_rank, seed)


def uniform(scale: float, seed: int | None = None) -> Initializer:
    """Uniform values between -`scale` and `scale`.

    Args:
        scale: The bound of the values.
        seed: The random seed. By default each parameter gets its own.

    Returns:
        An initializer for the `init` of a layer or a parameter.
    """
    return Initializer("uniform", scale, seed=seed)


def truncated_normal(stdev: float, seed: int | None = None) -> Initializer:
    """Normal values, drawn again where they lie beyond two standard deviations.

    Args:
        stdev: The standard deviation before truncation.
        seed: The random seed. By default each parameter gets its own.

    Returns:
        An initializer for the `init` of a layer or a parameter.
    """
    return Initializer("truncated_normal", stdev, seed=seed)


def bilinear(kernel_width: int, kernel_height: int) -> Initializer:
    """The kernel with which a transposed convolution enlarges each channel by bilinear interpolation.

    Args:
        kernel_width: The size of the kernel's last axis.
        kernel_height: The size of the axis before it.

    Returns:
        An initializer for a kernel of shape `(channels, channels, kernel_height, kernel_width)`.
    """
    return Initializer("bilinear", 1.0, kernel=(kernel_height, kernel_width))


def initializer_with_rank(
    initializer: Initializer, output_rank: int | None = None, filter_rank: int | None = None
) -> Initializer:
    """A copy of `initializer` that knows which axes are outputs and which belong to a filter.

    Args:
        initializer: The initializer to copy.
        output_rank: The number of output axes before the filter axes; if negative, of leading output axes.
        filter_rank: The number of trailing filter axes.

    Returns:
        The copy. A rank that `initializer` already has is kept.
    """
    ranks: dict[str, Any] = {"output_rank": output_rank, "filter_rank": filter_rank}
    unset = {key: rank for key, rank in ranks.items() if rank is not None and getattr(initializer, key) == _INFER}
    return dataclasses.replace(initializer, **unset)
