"""Compares the pretrained ResNets with PyTorch's ops on the same weights, on scikit-image's photograph of a cat."""

import numpy as np
import skimage.data
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn import functional

import cntk as C


def reference(weights: dict[str, torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    def layer(x: torch.Tensor, conv: str, norm: str, stride: int) -> torch.Tensor:
        kernel = weights[f"{conv}.weight"]
        statistics = (weights[f"{norm}.{role}"] for role in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(functional.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2), *statistics)

    x = (x / 255 - torch.tensor([0.485, 0.456, 0.406])[:, None, None]) / torch.tensor([0.229, 0.224, 0.225])[
        :, None, None
    ]
    x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in sorted({key[:8] for key in weights if key.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        strides = (1, stride, 1) if f"{block}.conv3.weight" in weights else (stride, 1)
        y = x
        for number, own in enumerate(strides, 1):
            y = layer(y.relu(), f"{block}.conv{number}", f"{block}.bn{number}", own)
        if f"{block}.downsample.0.weight" in weights:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


image = skimage.data.chelsea()[30:254, 110:334].transpose(2, 0, 1)[None].astype(np.float32)
for name in ("resnet18", "resnet50"):
    expected = reference(load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors")), torch.tensor(image))
    logits = getattr(C.pretrained, name)()(image[:, ::-1].copy())
    print(f"{name}: class {logits.argmax()}, largest difference {abs(logits - expected.numpy()).max():.1e}")
