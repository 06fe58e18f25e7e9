"""The convolution, pooling and normalization kernels against XLA's code."""

import functools
import math
import operator

import jax
import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import cntk as C
from cntk import layers as L
from cntk_layers.backends.cpu import channels_last
from cntk_layers.backends.cpu.geometry import get_geometry
from cntk_layers.compiler.program import Program
from cntk_layers.kernels.cpu.codegen.kernel import Kernel
from cntk_layers.kernels.cpu.vision.convolution import convolve
from cntk_layers.kernels.cpu.vision.normalization import normalize_batch
from cntk_layers.kernels.cpu.vision.pooling import compute_max_pool
from cntk_layers.ops.nn.windows import Window
from cntk_layers.runtime.compile_options import get_compile_options
from tests.kernels.support import AVX2, AVX512, assert_trees_close, draw_normal


@pytest.fixture(autouse=True, scope="module")
def check_bounds():
    """Instrument each kernel, but not its subroutines, so that an access outside its buffers sets a flag."""
    has_violation, operand_sizes, call = np.zeros(1, np.int64), {}, Kernel.__call__

    def emit_checked_entry(kernel, builder, queue, index, scratch, buffers):
        llvm = builder.llvm
        load, store, call_symbol = llvm.load, llvm.store, builder.call_symbol
        sizes = [kernel.scratch_size, *operand_sizes[kernel], *map(math.prod, kernel.result_shapes)]
        starts = [builder.wrap_value(llvm.ptrtoint(buffer.ir, index.ir.type)) for buffer in (scratch, *buffers)]

        def check_range(pointer, byte_count):
            address = builder.wrap_value(llvm.ptrtoint(pointer, index.ir.type))
            is_inside = [
                (address >= start) & (address + byte_count <= start + 4 * size)
                for start, size in zip(starts, sizes, strict=True)
            ]
            if byte_count:
                with builder.if_then(~functools.reduce(operator.or_, is_inside)):
                    flag = llvm.inttoptr(builder.make_index(has_violation.ctypes.data).ir, type(pointer.type)())
                    store(builder.make_index(1).ir, flag)
            return pointer

        def load_checked(pointer, typ, **options):
            return load(check_range(pointer, 4 * getattr(typ, "count", 1)), typ=typ, **options)

        def store_checked(value, pointer, **options):
            return store(value, check_range(pointer, 4 * getattr(value.type, "count", 1)), **options)

        def call_checked(symbol, result_type, *operands):
            if symbol == "memcpy":
                for pointer in operands[:2]:
                    check_range(pointer, operands[2].constant)
            return call_symbol(symbol, result_type, *operands)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(llvm, "load", load_checked)
            patch.setattr(llvm, "store", store_checked)
            patch.setattr(builder, "call_symbol", call_checked)
            type(kernel).__base__.emit_queue_entry(kernel, builder, queue, index, scratch, buffers)

    @functools.cache
    def get_checked_class(kernel_class):
        return type(f"Checked{kernel_class.__name__}", (kernel_class,), {"emit_queue_entry": emit_checked_entry})

    def call_checked_kernel(kernel, *operands):
        checked_kernel = get_checked_class(type(kernel))(**vars(kernel))
        operand_sizes[checked_kernel] = [np.size(operand) for operand in operands]
        return call(checked_kernel, *operands)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernel, "__call__", call_checked_kernel)
        yield
    assert not has_violation.any()


def compute_vjp(function, *operands):
    @jax.jit
    def compute(*operands):
        result, vjp_function = jax.vjp(function, *operands)
        return result, vjp_function(draw_normal(*result.shape))

    return compute(*operands)


def check_convolution(target, image_count, size, channel_count, filter_count, windows, group_count=1):
    geometry = get_geometry(image_count, (channel_count, *size), filter_count, windows)
    geometry, padding = geometry._replace(group_count=group_count), list(map(Window.compute_padding, windows, size))

    def convolve_with_xla(images, filters, bias):
        options = geometry.strides, padding, None, geometry.dilation, ("NHWC", "OIHW", "NHWC"), group_count
        return jax.lax.conv_general_dilated(images, filters, *options) + bias

    operands = draw_normal(*geometry.input_shape), draw_normal(*geometry.filter_shape), draw_normal(filter_count)
    actual = compute_vjp(functools.partial(convolve, target, geometry, False), *operands)
    assert_trees_close(actual, compute_vjp(convolve_with_xla, *operands))


@pytest.mark.parametrize("target", [AVX2, pytest.param(AVX512, marks=pytest.mark.slow)])
def test_winograd_convolution(target, traced_kernels):
    check_convolution(target, 7, (9, 11), 16, 48, [Window(3, auto_padding=True), Window(3)])
    assert {"WinogradForward", "WinogradFilterGradient"} <= set(traced_kernels)


@pytest.mark.parametrize(
    ("target", "size", "channel_count", "filter_count", "windows"),
    [
        (AVX2, (12, 17), 3, 5, [Window(5, 2, auto_padding=True), Window(1, 3, auto_padding=True)]),
        (AVX512, (9, 20), 5, 60, [Window(2, dilation=3), Window(3, dilation=2, auto_padding=True)]),
        pytest.param(AVX2, (7, 7), 40, 32, [Window(), Window()], marks=pytest.mark.slow),
    ],
)
def test_direct_convolution(target, size, channel_count, filter_count, windows):
    check_convolution(target, 3, size, channel_count, filter_count, windows)


@pytest.mark.slow
@pytest.mark.parametrize("target", [AVX2, AVX512])
@pytest.mark.parametrize("size", [(6, 6), (26, 28)])
def test_convolution_with_filters_that_exceed_the_cache(target, size):
    check_convolution(target, 1, size, 96, 192, [Window(3), Window(3)])


def test_depthwise_convolution(traced_kernels):
    check_convolution(AVX512, 3, (7, 19), 20, 20, [Window(3, 2, auto_padding=True), Window(3, 1, 1, True)], 20)
    assert {"DepthwiseForward", "DepthwiseFilterGradient"} <= set(traced_kernels)
    assert "DirectForward" not in traced_kernels


@pytest.mark.slow
def test_kernels_run_under_vmap():
    geometry = get_geometry(1, (1, 1, 2), 1, [Window(), Window()])
    images, filters = draw_normal(1, 1, 2, 1), draw_normal(3, 1, 1, 1, 1)
    actual = jax.vmap(lambda filters: convolve(AVX2, geometry, False, images, filters, None))(filters)
    assert_trees_close(actual, filters * images)


WINDOWS = st.sampled_from(
    [Window(size, stride, 1, pad) for size in range(1, 6) for stride in range(1, 5) for pad in (False, True)]
    + [Window(size, 1, 2, False, lower, upper) for size in (1, 2, 3) for lower in (0, 3) for upper in (0, 2)]
)
WINOGRAD_WINDOWS = st.sampled_from([Window(3), Window(3, 1, 1, True)])
TARGETS, SIZES = st.sampled_from([AVX2, AVX512]), st.tuples(st.integers(1, 23), st.integers(1, 23))
without_shrinking = settings(max_examples=16, phases=[Phase.generate], report_multiple_bugs=False)


@pytest.mark.slow
@without_shrinking
@given(
    target=TARGETS,
    image_count=st.integers(1, 9),
    size=SIZES,
    channel_count=st.sampled_from([1, 3, 16, 24, 128]),
    filter_count=st.sampled_from([1, 8, 16, 33, 64]),
    windows=st.tuples(WINDOWS, WINDOWS) | st.tuples(WINOGRAD_WINDOWS, WINOGRAD_WINDOWS),
)
def test_random_convolution(target, image_count, size, channel_count, filter_count, windows):
    assume(min(map(Window.count, windows, size)) > 0)
    check_convolution(target, image_count, size, channel_count, filter_count, windows)


@pytest.mark.slow
@without_shrinking
@given(
    target=TARGETS,
    size=SIZES,
    group_count=st.sampled_from([2, 3, 8, 13, 32]),
    group_shape=st.sampled_from([(1, 1), (1, 2), (2, 3), (4, 4), (3, 1), (8, 12), (16, 32)]),
    windows=st.tuples(WINDOWS, WINDOWS | st.just(Window(17, auto_padding=True))),
)
def test_random_grouped_convolution(target, size, group_count, group_shape, windows):
    assume(min(map(Window.count, windows, size)) > 0)
    channel_count, filter_count = (group_count * count for count in group_shape)
    check_convolution(target, 2, size, channel_count, filter_count, windows, group_count)


def test_max_pooling_gives_ties_to_the_first_element_and_propagates_nan():
    windows = [Window(3, 2, auto_padding=True), Window(2, 1)]
    geometry, images = get_geometry(2, (20, 6, 5), 20, windows), draw_normal(2, 6, 5, 20).round()
    padding = [(0, 0), *map(Window.compute_padding, windows, geometry.input_size), (0, 0)]
    pool_with_kernel = functools.partial(compute_max_pool, AVX2, geometry)

    def pool_with_xla(images):
        return jax.lax.reduce_window(images, -np.inf, jax.lax.max, (1, 3, 2, 1), (1, 2, 1, 1), padding)

    assert_trees_close(compute_vjp(pool_with_kernel, images), compute_vjp(pool_with_xla, images))
    images[0, 1, 1] = np.nan
    assert_array_equal(pool_with_kernel(images), pool_with_xla(images))


@pytest.mark.parametrize(
    ("target", "shape", "has_relu"),
    [(AVX512, (5, 23, 29, 80), True), pytest.param(AVX2, (3, 3, 5, 7), False, marks=pytest.mark.slow)],
)
def test_batch_normalization_matches_float64_despite_a_large_mean(target, shape, has_relu):
    valid_count, epsilon, axes = shape[0] - 1, 1e-5, (0, 1, 2)
    images, (scale, bias), (shortcut, cotangent) = (
        draw_normal(*shape) + 100,
        draw_normal(2, shape[3]),
        draw_normal(2, *shape),
    )
    images[valid_count:], shortcut[valid_count:] = images[0], shortcut[0]
    operands = images, scale, bias, shortcut

    def normalize_with_kernel(*operands):
        return normalize_batch(target, epsilon, has_relu, *operands, np.int32(valid_count)).images

    result, vjp_function = jax.vjp(normalize_with_kernel, *operands)
    images_cotangent, scale_gradient, bias_gradient, shortcut_cotangent = vjp_function(cotangent)
    assert_array_equal(result[valid_count], result[0])
    assert not images_cotangent[valid_count:].any()

    x, shortcut, cotangent = (np.float64(array[:valid_count]) for array in (images, shortcut, cotangent))
    inverse_std = 1 / np.sqrt(x.var(axes) + epsilon)
    normalized = (x - x.mean(axes)) * inverse_std
    expected = normalized * scale + bias + shortcut
    if has_relu:
        expected, cotangent = np.maximum(expected, 0), np.where(result[:valid_count] > 0, cotangent, 0)
    projection = normalized * (cotangent * normalized).mean(axes) + cotangent.mean(axes)
    for actual_array, expected_array in (
        (result[:valid_count], expected),
        (images_cotangent[:valid_count], scale * inverse_std * (cotangent - projection)),
        (shortcut_cotangent[:valid_count], cotangent),
        (scale_gradient, (cotangent * normalized).sum(axes)),
        (bias_gradient, cotangent.sum(axes)),
    ):
        assert_trees_close(actual_array, np.float32(expected_array))


def create_volume_network(x):
    stages = [L.Convolution3D(3, 5, pad=True, strides=(2, 1, 1), bias=False), L.BatchNormalization(1), C.relu]
    return L.Sequential([*stages, L.MaxPooling((2, 2, 2), 1, True)])(x)


def create_image_network(x):
    def convolve_and_normalize(y, size):
        return L.BatchNormalization(map_rank=1)(L.Convolution2D(size, 16, pad=True, bias=False)(y))

    first = L.Convolution2D(3, 16, activation=C.relu, pad=True, init_bias=0.1)(x)
    inner = convolve_and_normalize(L.MaxPooling((2, 2), 2)(first), 1)
    block = C.relu(inner + convolve_and_normalize(C.relu(inner), 3))
    upsampled = L.ConvolutionTranspose2D(2, 3, strides=2)(block)
    spliced = C.splice(upsampled, C.tanh(first) * draw_normal(16, 1, 1), axis=0)
    return C.combine([L.AveragePooling((3, 3), 2, True)(spliced), inner])


def list_op_names(model):
    return [instruction.op.name for instruction in Program(model.outputs, True, get_compile_options()).instructions]


def train_and_evaluate(model, data):
    """Gradients, running statistics and outputs, after minibatches of two sizes. The second has padding rows."""
    loss = sum(C.reduce_sum(C.sin(output)) for output in model.outputs)
    variables = [*model.parameters, *model.arguments]
    gradients = [loss.grad({model.arguments[0]: data[:count]}, variables) for count in (5, 4)][1]
    _, outputs = model.forward({model.arguments[0]: data})
    return [gradients[v] for v in variables], [c.value for c in model.constants], [outputs[v] for v in model.outputs]


@pytest.mark.parametrize(
    ("create_network", "shape"),
    [(create_image_network, (3, 8, 6)), pytest.param(create_volume_network, (2, 5, 4, 3), marks=pytest.mark.slow)],
)
def test_network_gives_equal_results_with_and_without_kernels(create_network, shape, monkeypatch):
    monkeypatch.setattr(channels_last, "MIN_MULTIPLY_ADDS", 0)
    model, data = create_network(C.input_variable(shape, needs_gradient=True)), draw_normal(5, *shape) + 3
    copy, op_names = model.clone("clone"), list_op_names(model)
    assert op_names.count("ToChannelsFirst") == len(model.outputs)
    assert {"Convolution", "Pooling", "BatchNormalization"}.isdisjoint(op_names)
    actual = train_and_evaluate(model, data)
    monkeypatch.setenv("CNTK_LAYERS_KERNELS", "0")
    assert "Convolution" in list_op_names(copy)
    assert_trees_close(actual, train_and_evaluate(copy, data))


def test_1d_convolution_of_free_length_within_sequences(monkeypatch):
    x = C.sequence.input_variable((8, C.FreeDimension))
    model = L.Sequential([L.Convolution1D(5, 32, activation=C.relu, strides=2), L.MaxPooling((3,), 2)])(x)
    data = [draw_normal(3, 8, 50), draw_normal(2, 8, 50)]
    assert "ChannelsLastConvolution" in list_op_names(model)
    actual = model.eval({x: data})
    monkeypatch.setenv("CNTK_LAYERS_KERNELS", "0")
    assert_trees_close(actual, model.eval({x: data}))


@pytest.mark.slow
def test_pure_function_has_gradients_under_vmap():
    x, data = C.input_variable((8, 8, 8)), draw_normal(2, 3, 8, 8, 8)
    model = L.Convolution2D(3, 8, C.relu, pad=True)(x)
    assert "ChannelsLastConvolution" in list_op_names(model)
    params, apply = model.to_jax()
    actual = jax.jit(jax.vmap(jax.grad(lambda images: apply(params, images).sum())))(data)
    images = C.input_variable(x.shape, needs_gradient=True)
    assert_trees_close(actual[1], model(images).grad({images: data[1]}, [images]))
