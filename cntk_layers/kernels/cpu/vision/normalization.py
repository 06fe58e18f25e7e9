"""Batch normalization in training, fused with a residual addition and a ReLU. Each direction takes two passes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cntk_layers.kernels.cpu.codegen.kernel import Phase, Shape
from cntk_layers.kernels.cpu.codegen.sizes import split_range
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.vision.pixels import PixelKernel, PixelOperands, sum_pixels

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Pointer, Value

# The number of pixels from which the mean is estimated before the moments are summed.
_SAMPLE_SIZE = 64


def _sum_moments(builder: FunctionBuilder, x: Value, center: Value) -> list[Value]:
    deviation = x - center
    return [deviation, deviation * deviation]


def _apply_affine(builder: FunctionBuilder, x: Value, *operands: Value) -> list[Value]:
    *shortcuts, mean, gain, bias = operands
    return [sum(shortcuts, (x - mean) * gain + bias)]


def _apply_affine_relu(builder: FunctionBuilder, *operands: Value) -> list[Value]:
    return [builder.apply_relu(*_apply_affine(builder, *operands))]


def _sum_gradients(builder: FunctionBuilder, cotangent: Value, x: Value, mean: Value) -> list[Value]:
    return [cotangent, cotangent * (x - mean)]


def _mask_and_sum_gradients(
    builder: FunctionBuilder, cotangent: Value, x: Value, activation: Value, mean: Value
) -> list[Value]:
    cotangent = builder.select(activation > 0.0, cotangent, builder.zero)
    return [cotangent, *_sum_gradients(builder, cotangent, x, mean)]


def _compute_input_cotangent(
    builder: FunctionBuilder, cotangent: Value, x: Value, mean: Value, gain: Value, slope: Value, shift: Value
) -> list[Value]:
    return [cotangent * gain - ((x - mean) * slope + shift)]


class _ForwardBuffers(NamedTuple):
    scale: Pointer
    bias: Pointer
    #: The images, then the shortcut if there is one.
    inputs: Sequence[Pointer]
    result: Pointer
    mean: Pointer
    variance: Pointer
    inverse_std: Pointer
    #: scale * inverse_std
    gain: Pointer
    task_sums: Sequence[Pointer]


class _BackwardBuffers(NamedTuple):
    mean: Pointer
    inverse_std: Pointer
    gain: Pointer
    #: The cotangent and the images, then the activations if there is a ReLU.
    inputs: Sequence[Pointer]
    #: The masked cotangent if there is a ReLU, then the cotangent of the images.
    outputs: Sequence[Pointer]
    scale_gradient: Pointer
    bias_gradient: Pointer
    #: The cotangent that passes through the statistics is -((images - mean) * slope + shift).
    slope: Pointer
    shift: Pointer
    task_sums: Sequence[Pointer]


@dataclasses.dataclass(frozen=True)
class _NormalizationKernel(PixelKernel):
    """Operand 0 is the number of valid images. The last two results hold two sums for each task."""

    has_relu: bool

    @property
    def task_sum_shapes(self) -> list[Shape]:
        return [(self.task_count, self.channel_count)] * 2

    def count_valid_pixels(self, builder: FunctionBuilder, buffers: Sequence[Pointer]) -> Value:
        """Image 0 counts even in an empty minibatch."""
        return builder.clip(buffers[0].load_int32(0), 1, self.shape[0]) * (self.pixel_count // self.shape[0])


@dataclasses.dataclass(frozen=True)
class BatchNormForward(_NormalizationKernel):
    """The remaining operands and the results are in the order of `_ForwardBuffers`."""

    epsilon: float

    @property
    def cost(self) -> int:
        return 3 * self.matrix_cost

    @property
    def result_shapes(self) -> list[Shape]:
        return [self.shape, *[(self.channel_count,)] * 4, *self.task_sum_shapes]

    @property
    def scratch_size(self) -> int:
        return 2 * self.channel_count

    @property
    def phases(self) -> Sequence[Phase]:
        return [
            Phase(1, self._emit_center),
            Phase(self.task_count, self._emit_moments),
            Phase(1, self._emit_statistics),
            Phase(self.task_count, self._emit_outputs),
        ]

    def _name_buffers(self, buffers: Sequence[Pointer]) -> _ForwardBuffers:
        _, scale, bias, *inputs, result, mean, variance, inverse_std, gain = buffers[:-2]
        return _ForwardBuffers(scale, bias, inputs, result, mean, variance, inverse_std, gain, buffers[-2:])

    def _emit_center(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        """Store an estimate in `mean`. Moments about it take one pass, yet do not suffer from cancellation."""
        named, pixel_count = self._name_buffers(buffers), self.count_valid_pixels(builder, buffers)
        sample_size = builder.clip(pixel_count, 1, _SAMPLE_SIZE)
        operands = PixelOperands(named.inputs[:1], sums=[named.mean])
        self.map_pixels(builder, sum_pixels, operands, sample_size, pixel_count // sample_size)
        with builder.for_chunks(self.channel_count, builder.vector_width) as channel:
            named.mean[channel] /= builder.broadcast_index(sample_size)

    def _emit_moments(
        self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]
    ) -> None:
        named = self._name_buffers(buffers)
        operands = PixelOperands(named.inputs[:1], [named.mean], sums=named.task_sums)
        self.map_task_pixels(builder, _sum_moments, operands, task, self.count_valid_pixels(builder, buffers))

    def _emit_statistics(
        self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]
    ) -> None:
        named, moment_sums = self._name_buffers(buffers), (scratch, scratch + self.channel_count)
        for task_sums, totals in zip(named.task_sums, moment_sums, strict=True):
            self.sum_over_tasks(builder, task_sums, totals)
        pixel_count = builder.broadcast_index(self.count_valid_pixels(builder, buffers))
        with builder.for_chunks(self.channel_count, builder.vector_width) as channel:
            first_moment, second_moment = (totals[channel] / pixel_count for totals in moment_sums)
            named.mean[channel] += first_moment
            named.variance[channel] = variance = builder.apply_relu(second_moment - first_moment * first_moment)
            named.inverse_std[channel] = inverse_std = 1.0 / (variance + self.epsilon).call_intrinsic("sqrt")
            named.gain[channel] = named.scale[channel] * inverse_std

    def _emit_outputs(
        self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]
    ) -> None:
        named, function = self._name_buffers(buffers), _apply_affine_relu if self.has_relu else _apply_affine
        operands = PixelOperands(named.inputs, [named.mean, named.gain, named.bias], [named.result])
        self.map_task_pixels(builder, function, operands, task, self.pixel_count)


@dataclasses.dataclass(frozen=True)
class BatchNormBackward(_NormalizationKernel):
    """The remaining operands and the results are in the order of `_BackwardBuffers`. Padding images get zeros."""

    @property
    def cost(self) -> int:
        return (7 if self.has_relu else 5) * self.matrix_cost

    @property
    def result_shapes(self) -> list[Shape]:
        return [*[self.shape] * (2 if self.has_relu else 1), *[(self.channel_count,)] * 4, *self.task_sum_shapes]

    @property
    def phases(self) -> Sequence[Phase]:
        return [
            Phase(self.task_count, self._emit_task_sums),
            Phase(1, self._emit_parameter_gradients),
            Phase(self.task_count, self._emit_input_cotangent),
        ]

    def _name_buffers(self, buffers: Sequence[Pointer]) -> _BackwardBuffers:
        _, mean, inverse_std, gain, *matrices, scale_gradient, bias_gradient, slope, shift = buffers[:-2]
        input_count = 3 if self.has_relu else 2
        inputs, outputs = matrices[:input_count], matrices[input_count:]
        return _BackwardBuffers(
            mean, inverse_std, gain, inputs, outputs, scale_gradient, bias_gradient, slope, shift, buffers[-2:]
        )

    def _emit_task_sums(
        self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]
    ) -> None:
        named, function = self._name_buffers(buffers), _mask_and_sum_gradients if self.has_relu else _sum_gradients
        operands = PixelOperands(named.inputs, [named.mean], named.outputs[:-1], named.task_sums)
        self.map_task_pixels(builder, function, operands, task, self.count_valid_pixels(builder, buffers))

    def _emit_parameter_gradients(
        self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]
    ) -> None:
        named = self._name_buffers(buffers)
        for task_sums, totals in zip(named.task_sums, (named.bias_gradient, named.scale_gradient), strict=True):
            self.sum_over_tasks(builder, task_sums, totals)
        pixel_count = builder.broadcast_index(self.count_valid_pixels(builder, buffers))
        with builder.for_chunks(self.channel_count, builder.vector_width) as channel:
            inverse_std, pixel_gain = named.inverse_std[channel], named.gain[channel] / pixel_count
            named.scale_gradient[channel] *= inverse_std
            named.slope[channel] = pixel_gain * inverse_std * named.scale_gradient[channel]
            named.shift[channel] = pixel_gain * named.bias_gradient[channel]

    def _emit_input_cotangent(
        self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]
    ) -> None:
        named, pixel_count = self._name_buffers(buffers), self.count_valid_pixels(builder, buffers)
        cotangent, images = named.outputs[0] if self.has_relu else named.inputs[0], named.inputs[1]
        parameters = named.mean, named.gain, named.slope, named.shift
        operands = PixelOperands([cotangent, images], parameters, named.outputs[-1:])
        self.map_task_pixels(builder, _compute_input_cotangent, operands, task, pixel_count)
        start, count = split_range(self.pixel_count - pixel_count, self.task_count, task)
        for output in named.outputs:
            (output + (pixel_count + start) * self.channel_count).fill_zeros(count * self.channel_count)


class Normalized(NamedTuple):
    images: jax.Array
    #: The statistics of the valid images. No gradient passes through them.
    mean: jax.Array
    variance: jax.Array


class _Residuals(NamedTuple):
    #: The leading operands of `BatchNormBackward`.
    statistics: tuple[jax.Array, ...]
    images: jax.Array
    shortcut: jax.Array | None
    #: The result, if it has passed through a ReLU.
    activations: jax.Array | None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def normalize_batch(
    target: CpuTarget,
    epsilon: float,
    has_relu: bool,
    images: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    shortcut: jax.Array | None,
    valid_count: ArrayLike,
) -> Normalized:
    """Normalize `images` by the statistics of the first `valid_count`, whose cotangents alone are read.

    Then add `shortcut` unless it is None, and apply ReLU if `has_relu`.
    """
    return _normalize_batch_fwd(target, epsilon, has_relu, images, scale, bias, shortcut, valid_count)[0]


def _normalize_batch_fwd(
    target: CpuTarget,
    epsilon: float,
    has_relu: bool,
    images: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    shortcut: jax.Array | None,
    valid_count: ArrayLike,
) -> tuple[Normalized, _Residuals]:
    kernel = BatchNormForward(target.fit_vector_width(images.shape[-1]), images.shape, has_relu, float(epsilon))
    valid_count, inputs = jnp.asarray(valid_count, np.int32), [images] if shortcut is None else [images, shortcut]
    result, mean, variance, inverse_std, gain, *_ = kernel(valid_count, scale, bias, *inputs)
    residuals = _Residuals((valid_count, mean, inverse_std, gain), images, shortcut, result if has_relu else None)
    return Normalized(result, mean, variance), residuals


def _normalize_batch_bwd(
    target: CpuTarget, epsilon: float, has_relu: bool, residuals: _Residuals, cotangents: Normalized
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array | None, None]:
    (statistics, images, shortcut, activations), cotangent = residuals, cotangents.images
    kernel = BatchNormBackward(target.fit_vector_width(images.shape[-1]), images.shape, has_relu)
    if activations is None:
        results = kernel(*statistics, cotangent, images)
    else:
        cotangent, *results = kernel(*statistics, cotangent, images, activations)
    images_cotangent, scale_gradient, bias_gradient, *_ = results
    return images_cotangent, scale_gradient, bias_gradient, None if shortcut is None else cotangent, None


normalize_batch.defvjp(_normalize_batch_fwd, _normalize_batch_bwd)
