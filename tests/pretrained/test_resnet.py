import numpy as np
import pytest
import safetensors.numpy

import cntk as C
from cntk_layers.formats.errors import FileFormatError


def timm_resnet18():
    """Random tensors with the names and shapes of timm's file."""
    rng, tensors = np.random.default_rng(0), {}

    def add(conv, norm, shape):
        tensors[f"{conv}.weight"] = rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
        for role in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"{norm}.{role}"] = rng.uniform(0.5, 1, shape[0]).astype(np.float32)

    add("conv1", "bn1", (64, 3, 7, 7))
    for stage, width in enumerate((64, 128, 256, 512), 1):
        for block, channels in ((f"layer{stage}.0", max(width // 2, 64)), (f"layer{stage}.1", width)):
            add(f"{block}.conv1", f"{block}.bn1", (width, channels, 3, 3))
            add(f"{block}.conv2", f"{block}.bn2", (width, width, 3, 3))
            if channels != width:
                add(f"{block}.downsample.0", f"{block}.downsample.1", (width, channels, 1, 1))
    return {**tensors, "fc.weight": rng.standard_normal((1000, 512), np.float32), "fc.bias": np.ones(1000, np.float32)}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("resnet")
    safetensors.numpy.save_file(timm_resnet18(), path / "model.safetensors")
    return path


@pytest.mark.slow
def test_channel_orders_agree_and_the_features_can_be_frozen(directory):
    rgb, bgr = (C.pretrained.resnet18(directory, (3, 96, 96), order) for order in ("RGB", "BGR"))
    image = np.random.default_rng(0).uniform(0, 255, (1, 3, 96, 96)).astype(np.float32)
    frozen = C.combine(bgr.find_by_name("z.x")).clone("freeze")
    tensors = safetensors.numpy.load_file(directory / "model.safetensors")
    expected = frozen(image[:, ::-1].copy()).reshape(1, 512) @ tensors["fc.weight"].T + 1
    assert not frozen.parameters
    np.testing.assert_allclose(rgb(image), expected, atol=1e-3)


def test_another_models_weights_are_refused(directory):
    with pytest.raises(FileFormatError, match="model.safetensors.*'layer1.0.conv1.weight'"):
        C.pretrained.resnet50(directory)
