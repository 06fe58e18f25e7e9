"""ResNets with the weights that timm publishes (Wightman, Touvron and Jégou, "ResNet strikes back", 2021)."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from cntk_layers import layers, ops
from cntk_layers.formats.errors import create_format_error
from cntk_layers.formats.weights import read_safetensors
from cntk_layers.graph import Function, constant, input_variable
from cntk_layers.pretrained.hub import WEIGHTS_FILE, locate_model_file

Source = str | os.PathLike[str] | None

_RGB_MEAN, _RGB_DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_STAGE_WIDTHS = (64, 128, 256, 512)
_CLASSES = 1000
_TIMM_NAMES = {
    "W": "weight",
    "b": "bias",
    "scale": "weight",
    "bias": "bias",
    "aggregate_mean": "running_mean",
    "aggregate_variance": "running_var",
}
# A count of 0 would let the first minibatch of fine-tuning replace the running statistics.
_IMAGENET_SAMPLES = 1_281_167


def _apply_normalized_convolution(x: Any, size: int, width: int, stride: int, name: str, norm_name: str) -> Function:
    convolved = layers.Convolution2D(size, width, None, pad=True, strides=stride, bias=False, name=name)(x)
    return layers.BatchNormalization(map_rank=1, name=norm_name)(convolved)


def _apply_residual_block(x: Any, width: int, stride: int, is_bottleneck: bool, name: str) -> Function:
    plan = (
        [(1, width, 1), (3, width, stride), (1, 4 * width, 1)] if is_bottleneck else [(3, width, stride), (3, width, 1)]
    )
    branch = x
    for number, convolution in enumerate(plan, 1):
        branch = ops.relu(branch) if number > 1 else branch
        branch = _apply_normalized_convolution(branch, *convolution, f"{name}.conv{number}", f"{name}.bn{number}")
    if stride > 1 or x.shape[0] != branch.shape[0]:
        x = _apply_normalized_convolution(x, 1, branch.shape[0], stride, f"{name}.downsample.0", f"{name}.downsample.1")
    return ops.relu(branch + x, name=name)


def _build_network(depths: tuple[int, ...], is_bottleneck: bool, image_shape: Any, order: slice) -> Function:
    mean, scale = (np.float32(v)[order, None, None] for v in (255 * _RGB_MEAN, 1 / (255 * _RGB_DEVIATION)))  # type: ignore[index]
    x = (input_variable(image_shape, np.float32, name="features") - constant(mean)) * constant(scale)
    x = layers.MaxPooling((3, 3), 2, pad=True)(ops.relu(_apply_normalized_convolution(x, 7, 64, 2, "conv1", "bn1")))
    for stage, (depth, width) in enumerate(zip(depths, _STAGE_WIDTHS, strict=True), 1):
        for index in range(depth):
            x = _apply_residual_block(
                x, width, 2 if stage > 1 and index == 0 else 1, is_bottleneck, f"layer{stage}.{index}"
            )
    return layers.Dense(_CLASSES, None, name="z")(layers.GlobalAveragePooling(name="z.x")(x))


def _load_pretrained(
    repository: str, depths: tuple[int, ...], is_bottleneck: bool, source: Source, image_shape: Any, channels: str
) -> Function:
    if channels not in ("BGR", "RGB") or len(image_shape) != 3 or image_shape[0] != 3:
        raise ValueError(f"images are 'BGR' or 'RGB', of shape (3, height, width); got {channels!r} and {image_shape}")
    path = locate_model_file(repository, WEIGHTS_FILE) if source is None else Path(source)
    path = path / WEIGHTS_FILE if path.is_dir() else path
    tensors, order = read_safetensors(path), slice(None, None, -1 if channels == "BGR" else 1)
    model = _build_network(depths, is_bottleneck, image_shape, order)
    for key, variable in model.named_weights().items():
        layer, _, role = key.rpartition(".")
        if role == "aggregate_count":
            variable.value = _IMAGENET_SAMPLES
            continue
        timm_key = f"{'fc' if layer == 'z' else layer}.{_TIMM_NAMES[role]}"
        value = tensors.pop(timm_key, np.empty(0))
        value = value.T[:, None, None] if key == "z.W" else value
        if value.shape != variable.shape:
            raise create_format_error(path, f"its '{timm_key}' is missing or has another shape than in {repository}")
        variable.value = value[:, order] if key == "conv1.W" else value
    if surplus := [key for key in tensors if not key.endswith("num_batches_tracked")]:
        raise create_format_error(path, f"it has tensors that {repository} lacks, such as {surplus[0]!r:.80}")
    return model


def resnet18(source: Source = None, image_shape: Any = (3, 224, 224), channels: str = "BGR") -> Function:
    """ResNet-18, from the input `features` through the pooled node `z.x` to ImageNet's 1000 logits, `z`.

    Pixels run from 0 to 255, with channels in the order that `ImageDeserializer` gives unless `channels` is "RGB".
    `source` is a safetensors file with timm's names, or a directory that has one as model.safetensors. By default,
    timm/resnet18.a1_in1k is fetched from the Hugging Face hub, once.
    """
    return _load_pretrained("timm/resnet18.a1_in1k", (2, 2, 2, 2), False, source, image_shape, channels)


def resnet50(source: Source = None, image_shape: Any = (3, 224, 224), channels: str = "BGR") -> Function:
    """As `resnet18`, with timm/resnet50.a1_in1k."""
    return _load_pretrained("timm/resnet50.a1_in1k", (3, 4, 6, 3), True, source, image_shape, channels)
