"""The models of the inference benchmark in PyTorch, and their exports in ONNX Runtime."""

import io
import os

import inference_models as sizes
import numpy as np
import torch
from inference_models import Predictor, Weights
from torch import nn


def assign_weights(tensors: list[torch.Tensor], arrays: list[np.ndarray]) -> None:
    for tensor, array in zip(tensors, arrays, strict=True):
        tensor.data = torch.from_numpy(array)


def create_dense(weights: Weights, input_size: int, output_size: int) -> nn.Linear:
    layer = nn.Linear(input_size, output_size)
    assign_weights([layer.weight, layer.bias], [*weights.draw_dense(input_size, output_size)])
    return layer


def create_embedding(weights: Weights, size: int) -> nn.Module:
    return nn.Embedding.from_pretrained(torch.from_numpy(weights.draw_array(sizes.WORD_COUNT, size)))


def build_mlp(weights: Weights) -> nn.Module:
    dense = [create_dense(weights, *pair) for pair in zip(sizes.MLP_SIZES, sizes.MLP_SIZES[1:], strict=False)]
    return nn.Sequential(*[layer for each in dense for layer in (each, nn.ReLU())][:-1])


class Lstm(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.lstm, size = nn.LSTM(sizes.EMBEDDING_SIZE, sizes.STATE_SIZE, batch_first=True), sizes.STATE_SIZE
        matrix, bias = weights.draw_dense(sizes.EMBEDDING_SIZE, 4 * size)
        assign_weights([*self.lstm.parameters()], [matrix, weights.draw_array(4 * size, size), bias, 0 * bias])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.lstm(x)[0]


def build_lstm(weights: Weights) -> nn.Module:
    layers = create_embedding(weights, sizes.EMBEDDING_SIZE), Lstm(weights)
    return nn.Sequential(*layers, create_dense(weights, sizes.STATE_SIZE, sizes.TAG_COUNT))


def build_transformer(weights: Weights) -> nn.Module:
    size, hidden_size = sizes.MODEL_SIZE, sizes.HIDDEN_SIZE
    layers = [create_embedding(weights, size)]
    for _ in range(sizes.BLOCK_COUNT):
        block = nn.TransformerEncoderLayer(size, sizes.HEAD_COUNT, hidden_size, 0, batch_first=True, norm_first=True)
        attention, projections = block.self_attn, [weights.draw_dense(size, size) for _ in range(3)]
        joined = list(map(np.concatenate, zip(*projections, strict=True)))
        assign_weights([attention.in_proj_weight, attention.in_proj_bias], joined)
        for dense in attention.out_proj, block.linear1, block.linear2:
            assign_weights([dense.weight, dense.bias], [*weights.draw_dense(dense.in_features, dense.out_features)])
        layers.append(block)
    return nn.Sequential(*layers, create_dense(weights, size, sizes.TAG_COUNT))


def create_convolution(weights: Weights, channel_count: int, filter_count: int, window: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(channel_count, filter_count, window, stride, window // 2, bias=False)
    norm = nn.BatchNorm2d(filter_count)
    tensors = [convolution.weight, norm.weight, norm.bias, norm.running_mean, norm.running_var]
    assign_weights(tensors, [weights.draw_array(*convolution.weight.shape), *weights.draw_normalization(filter_count)])
    return nn.Sequential(convolution, norm)


class ResidualBlock(nn.Module):
    def __init__(self, weights: Weights, channel_count: int, filter_count: int, stride: int) -> None:
        super().__init__()
        self.first = create_convolution(weights, channel_count, filter_count, 3, stride)
        self.second = create_convolution(weights, filter_count, filter_count, 3, 1)
        self.shortcut = create_convolution(weights, channel_count, filter_count, 1, 2) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def build_resnet18(weights: Weights) -> nn.Module:
    layers, channel_count = [create_convolution(weights, 3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for filter_count, stride in sizes.RESNET_BLOCKS:
        layers.append(ResidualBlock(weights, channel_count, filter_count, stride))
        channel_count = filter_count
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), create_dense(weights, channel_count, sizes.CLASS_COUNT)
    return nn.Sequential(*layers, *head)


BUILDERS = {"mlp": build_mlp, "lstm": build_lstm, "transformer": build_transformer, "resnet18": build_resnet18}


def export_to_onnx(module: nn.Module, example: torch.Tensor) -> bytes:
    file = io.BytesIO()
    torch.onnx.export(module, (example,), file, input_names=["x"], opset_version=20, dynamo=False)
    return file.getvalue()


def create_predictor(model: str, mode: str) -> Predictor:
    """`mode` is "eager", "compiled" for `torch.compile` with frozen weights, or "onnx" for ONNX Runtime."""
    module, example = BUILDERS[model](Weights()).eval(), torch.from_numpy(sizes.make_input(model))
    core_count = len(os.sched_getaffinity(0))
    if mode == "onnx":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = core_count
        session = onnxruntime.InferenceSession(export_to_onnx(module, example), options, ["CPUExecutionProvider"])
        return lambda x: session.run(None, {"x": x})[0]
    torch.set_num_threads(core_count)
    torch.set_grad_enabled(False)
    module = module.to(memory_format=torch.channels_last)
    if mode == "compiled":
        module = torch.compile(module, options={"freezing": True})
    return lambda x: module(torch.from_numpy(x)).numpy()
