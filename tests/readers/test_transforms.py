"""Image transforms, against their formulas."""

import numpy as np
import pytest
from cntk_layers.readers import ImageDeserializer, ReadError
from cntk_layers.readers.transforms import color, crop, mean, scale

import cntk_layers as C
from tests.readers.samples import encoded, image_streams, mean_xml, picture, read

BGR = np.random.RandomState(0).randint(60, 160, (10, 16, 3)).astype(np.uint8)


@pytest.fixture
def served(put):
    """The image after these transforms, once for each sweep or view, as (height, width, channels)."""

    def serve(*transforms, image=BGR, sweeps=1):
        put("a.png", encoded(image[:, :, ::-1]))
        deserializer = ImageDeserializer(put("map.txt", ".../a.png\t0"), image_streams(*transforms))
        source = C.io.MinibatchSource(deserializer, max_sweeps=sweeps, randomize=False)
        return [it[source.streams.x].asarray()[0, 0].transpose(1, 2, 0) for it in source.minibatches(1)]

    return serve


def cubic(x, a=-0.75):
    return np.where(x <= 1, (a + 2) * x**3 - (a + 3) * x**2 + 1, (x < 2) * a * (x**3 - 5 * x**2 + 8 * x - 4))


KERNELS = {
    "linear": lambda x: np.maximum(1 - x, 0),
    "cubic": cubic,
    "lanczos": lambda x: (x < 4) * np.sinc(x) * np.sinc(x / 4),
}


def resampled(image, width, height, kind="linear"):
    for axis, size in ((0, height), (1, width)):
        stored = image.shape[axis]
        if kind == "nearest":
            image = image.take(np.arange(size) * stored // size, axis)
            continue
        taps = np.arange(-5, stored + 5)
        weights = KERNELS[kind](np.abs((np.arange(size)[:, None] + 0.5) * stored / size - 0.5 - taps))
        weights /= weights.sum(1, keepdims=True)
        image = np.moveaxis(np.tensordot(weights, image.take(taps, axis, mode="clip"), (1, axis)), 0, axis)
    return image


@pytest.mark.parametrize("kind", ["nearest", *KERNELS])
@pytest.mark.parametrize(("width", "height"), [(5, 7), (37, 23)])
def test_scale_resamples_without_antialiasing(served, kind, width, height):
    np.testing.assert_allclose(served(scale(width, height, 3, kind))[0], resampled(BGR, width, height, kind), atol=1)


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (scale(5, 5, 3, scale_mode="crop"), resampled(BGR, 8, 5)[:, 1:6]),
        (scale(32, 5, 3, scale_mode="crop"), resampled(BGR, 32, 20)[7:12]),
        (scale(8, 8, 3, scale_mode="pad"), np.pad(resampled(BGR, 8, 5), [(1, 2), (0, 0), (0, 0)], "edge")),
        (scale(19, 10, 3, scale_mode="pad", pad_value=9), np.pad(BGR, [(0, 0), (1, 2), (0, 0)], constant_values=9)),
        (scale(16, 10, 1), BGR @ [[0.114], [0.587], [0.299]]),
        (crop(), BGR),
        (crop(crop_size=(5, 99), side_ratio=0.1), BGR[:, 5:10]),
        (crop(side_ratio=0.45), BGR[2:7, 5:10]),
        (crop(side_ratio=(0.4, 0.9)), BGR[3:7, 6:10]),
        (crop(area_ratio=0.4), BGR[1:9, 4:12]),
        (crop(area_ratio=0.9), BGR),
    ],
    ids=lambda value: "" if isinstance(value, np.ndarray) else repr(value),
)
def test_geometry(served, transform, expected):
    np.testing.assert_allclose(served(transform)[0], expected, atol=1)


def test_large_images_take_the_same_path_as_small_ones(served):
    image = picture(120, 100)
    np.testing.assert_array_equal(served(crop(crop_size=90), image=image)[0], image[5:95, 15:105])
    np.testing.assert_allclose(
        served(scale(200, 150, 1), image=image)[0], resampled(image @ [[0.114], [0.587], [0.299]], 200, 150), atol=1.5
    )


def test_ten_views(served):
    views = [BGR[top : top + 4, left : left + 6] for top, left in ((0, 0), (0, 10), (6, 0), (6, 10), (3, 5))]
    np.testing.assert_array_equal(served(crop("multiview10", (6, 4))), views + [view[:, ::-1] for view in views])


def test_random_crops_cover_every_position_and_mirror(served):
    windows = [BGR[top : top + 9, left : left + 14] for top in range(2) for left in range(3)]
    expected = {np.float32(window[:, ::step]).tobytes() for window in windows for step in (1, -1)}
    assert {image.tobytes() for image in served(crop("RandomSide", (14, 9)), sweeps=120)} == expected


def test_jitter_and_aspect_ratio(served):
    sides = {len(image) for image in served(crop(side_ratio=(0.4, 0.8), jitter_type="uniratio"), sweeps=60)}
    assert sides == {4, 5, 6, 7, 8}
    assert {image.shape[:2] for image in served(crop(side_ratio=0.4, aspect_ratio=0.25), sweeps=20)} == {(2, 8), (8, 2)}


def test_mean(served, put):
    average = picture(16, 10) / 2
    subtract = mean(put("mean.xml", mean_xml(average)))
    np.testing.assert_allclose(served(subtract)[0], BGR - average, atol=1e-4)
    with pytest.raises(ReadError, match="line 1: .*the mean in .*mean.xml"):
        served(scale(4, 4, 3), subtract)
    for damage, cause in (
        (("<data>", "<data>1 "), "481 values"),
        (("<data>", "<data>1,5 "), "'1,5'"),
        (("</Row>", ""), "XML"),
    ):
        with pytest.raises(ReadError, match=f"mean.xml.*{cause}"):
            mean(put("mean.xml", mean_xml(average).replace(*damage)))


def test_color(served):
    draws = []
    for image in served(color(0.2, 0.3), sweeps=30):
        gain, shift = np.polyfit(BGR.ravel().astype(float), image.ravel(), 1)
        np.testing.assert_allclose(image, gain * BGR + shift, atol=1e-3)
        draws.append([shift / BGR.mean() / 0.2, (gain - 1) / 0.3])
    for image, draw in zip(served(color(saturation_radius=0.4), sweeps=30), draws, strict=True):
        brightest = BGR.max(2, keepdims=True).astype(float)
        factor = (brightest - image).sum() / (brightest - BGR).sum()
        np.testing.assert_allclose(image, brightest - factor * (brightest - BGR), atol=1e-2)
        draw.append((factor - 1) / 0.4)
    assert np.abs(draws).max() <= 1 and (np.ptp(draws, axis=0) > 1.5).all()


def test_augmentation_is_the_same_after_a_restore_and_on_any_threads(put):
    put("a.png", encoded(picture(100, 90)))
    streams = image_streams(
        crop("randomarea", area_ratio=(0.2, 0.8), jitter_type="uniratio"), scale(8, 8, 3), color(0.3)
    )
    deserializer = ImageDeserializer(put("map.txt", ".../a.png\t0\n" * 9), streams)
    expected = np.array(read(deserializer, max_sweeps=2, randomize=True)["x"])
    source = C.io.MinibatchSource(deserializer, multithreaded_deserializer=False)
    source.restore_from_checkpoint({"minibatchSourcePosition": 5})
    np.testing.assert_array_equal(source.next_minibatch(13)[source.streams.x].asarray(), expected[5:])
    assert len({image.tobytes() for image in expected}) == 18


@pytest.mark.parametrize(
    "make",
    [
        lambda: scale(4, 4, 4),
        lambda: scale(4, 4, 3, "area"),
        lambda: scale(10**6, 10**6, 3),
        lambda: crop("random"),
        lambda: crop(side_ratio=0.5, area_ratio=0.5),
        lambda: crop(side_ratio=1.5),
        lambda: color(2),
    ],
)
def test_bad_options_are_refused(make):
    with pytest.raises(ValueError):
        make()
