"""Image maps, Base64 files and images as people really save them."""

import base64
import io
import os
import struct
import zipfile

import cv2
import numpy as np
import pytest
from cntk_layers.readers import Base64ImageDeserializer, ImageDeserializer, ReadError, StreamDef, transforms
from PIL import Image

import cntk_layers as C
from tests.readers.samples import ctf, encoded, image_streams, picture, read

RGB = picture()
PNG, JPEG = encoded(RGB), encoded(picture(64, 64), "JPEG")
TEXT = base64.b64encode(PNG).decode()
WIDE = np.random.RandomState(0).randint(0, 2**16, (40, 48, 3)).astype(np.uint16)


def planes(rgb):
    rgb = np.asarray(rgb.convert("RGB") if isinstance(rgb, Image.Image) else rgb)
    return rgb[:, :, ::-1].transpose(2, 0, 1)


def zipped(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(f"d/{name}", data)
    return file.getvalue()


@pytest.fixture(autouse=True)
def directory(put, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.png", "é b.png", "dir/a.png", "a@2x.png"):
        put(name, PNG)
    put("a.zip", zipped(a=PNG))
    put("zero.png", b"")


def labels_of(deserializer, **options):
    streams = read(deserializer, **options)
    assert all(np.array_equal(image[0], planes(RGB)) for image in streams["x"])
    return [label.argmax() for label in streams["y"]]


@pytest.mark.parametrize(
    "text",
    [
        "a.png\t1\na.png\t20\n",
        "a.png\t1\r\na.png\t20",
        "a.png\t1  \na.png\t20\t\n",
        "\ufeffa.png\t1\n\ufeffa.png\t20\n",
        "\na.png\t1\n\na.png\t20\n\n",
        "a.png\t1\ra.png\t20\r",
        "a.png\t1\t\r\na.png\t\t20\r\n",
        "a.png \t1\na.png\t 20\n",
        "a.png\t+1\na.png\t2.000e+01\n",
        "a.png\t1.0\né b.png\t20\n",
        "7\ta.png\t1\n7\ta.png\t20\n",
        "dir\\a.png\t1\na@2x.png\t20\n",
        ".../a.png\t1\n...\\dir\\a.png\t20\n",
        "a.zip@/d/a\t1\n.../a.zip@\\d\\a\t20\n",
    ],
)
def test_ordinary_maps_read_like_the_clean_one(put, text):
    assert labels_of(ImageDeserializer(put("map.txt", text).name, image_streams())) == [1, 20]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a.png 1", "tab"),
        ("a.png", "1 column"),
        ("a.png\t1".encode("utf-16"), "UTF-16"),
        ("path\tlabel", "label 'label'"),
        ("first\ta.png\t1", "id 'first'"),
        ("a.png\t-1", "from 0 to 29"),
        ("a.png\t30", "from 0 to 29"),
        ("a.png\t1.7", "not a whole number"),
        ("a.png\t1,2", "not a whole number"),
        ("a.png\t1_0", "not a whole number"),
        ("0\ta.png\t1\t1", "4 columns"),
        ("é b.png\t1".encode("cp1252"), "save the map as UTF-8"),
        ('"a.png\t1', "closing quote"),
        ("gone.png\t1", "'gone.png': cannot open"),
        ("a.zip@/d/gone\t1", "'a.zip@/d/gone': .*no such member"),
        ("a.png@/d/a\t1", "zip archive"),
        ("zero.png\t1", "'zero.png': the image is empty"),
        ("map.txt\t1", "no JPEG, PNG"),
        ("dir\t1", "not a file"),
    ],
)
def test_bad_map_lines_are_named(put, line, cause):
    path = put("map.txt", b"a.png\t0\n\n" + (line.encode() if isinstance(line, str) else line))
    with pytest.raises(ReadError, match=f"map.txt, line 3: .*{cause}"):
        read(ImageDeserializer(path, image_streams()))


def test_an_empty_map_is_refused(put):
    with pytest.raises(ReadError, match="map.txt: .*no images"):
        ImageDeserializer(put("map.txt", "\n"), image_streams())


def test_paths_are_relative_to_the_working_folder_at_the_start(put):
    deserializer = ImageDeserializer(put("dir/map.txt", "a@2x.png\t1\n"), image_streams())
    os.chdir("dir")
    assert labels_of(deserializer) == [1]


def test_labels_are_ignored_without_a_label_stream(put):
    assert len(read(ImageDeserializer(put("map.txt", "a.png\t99\n"), {"x": StreamDef("image")}))["x"]) == 1


def test_images_are_joined_by_distinct_ids(put):
    images, targets = "4\ta.png\t1\n2\ta.png\t2\n", ctf(put("a.ctf", "2 |z 20\n4 |z 10\n"), z=(1, False))
    for order in (1, -1):
        streams = read([ImageDeserializer(put("map.txt", images), image_streams()), targets][::order])
        assert [10 * label.argmax() for label in streams["y"]] == [target.item() for target in streams["z"]]
    with pytest.raises(ReadError, match="line 3: the id 4 is on line 1 too"):
        read([ImageDeserializer(put("map.txt", images * 2), image_streams()), targets])


def test_a_joined_map_has_ids_on_all_lines_or_none(put):
    images = ImageDeserializer(put("map.txt", "4\ta.png\t1\n\ta.png\t2\n"), image_streams())
    with pytest.raises(ReadError, match="line 2: either every line"):
        read([images, ctf(put("a.ctf", "1 |z 20\n4 |z 10\n"), z=(1, False))])


def test_max_errors_skips_bad_lines_and_images(put):
    deserializer = ImageDeserializer(
        put("map.txt", "gone\t0\na.png\t1\na.png\tx\nzero.png\t3\na.png\t4\n"), image_streams()
    )
    source = C.io.MinibatchSource(deserializer, max_errors=3, max_sweeps=2, randomize=False)
    with pytest.warns(UserWarning, match="line [134]:") as caught:
        assert [it[source.streams.y].asarray().argmax() for it in source.minibatches(1)] == [1, 4, 1, 4]
    assert len(caught) == 3
    with pytest.warns(UserWarning), pytest.raises(ReadError, match="max_errors=2"):
        read(deserializer, max_errors=2)


def test_a_source_of_only_bad_images_ends(put):
    source = C.io.MinibatchSource(ImageDeserializer(put("map.txt", "gone\t0\n"), image_streams()), max_errors=9)
    with pytest.warns(UserWarning), pytest.raises(ReadError, match="no sequence to read"):
        source.next_minibatch(4)


def test_the_order_is_that_of_cntk(put):
    deserializer = ImageDeserializer(put("map.txt", "".join(f"a.png\t{n}\n" for n in range(10))), image_streams())
    assert labels_of(deserializer, randomize=True) == [1, 6, 9, 0, 7, 3, 5, 8, 2, 4]


def decoded(put, data, way="file"):
    if way == "base64":
        return read(Base64ImageDeserializer(put("a.txt", b"0\t" + base64.b64encode(data)), image_streams()))["x"][0][0]
    put("image", data if way == "file" else zipped(a=data))
    path = put("map.txt", "image\t0" if way == "file" else "image@/d/a\t0")
    return read(ImageDeserializer(path, image_streams()))["x"][0][0]


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("PNG", mode) for mode in ("L", "LA", "1", "P", "RGBA")]
    + [
        ("JPEG", "RGB"),
        ("JPEG", "CMYK"),
        ("JPEG", "L"),
        ("TIFF", "RGBA"),
        ("BMP", "RGB"),
        ("WEBP", "RGB"),
        ("PPM", "RGB"),
    ],
)
@pytest.mark.filterwarnings("ignore:Palette images")
def test_every_kind_of_image_becomes_three_channels(put, kind, mode):
    data = encoded(Image.fromarray(np.dstack([RGB, picture(seed=1)[:, :, 0]])).convert(mode), kind)
    np.testing.assert_allclose(decoded(put, data), planes(Image.open(io.BytesIO(data))), atol=int(kind == "JPEG"))


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".pnm", ".jp2"])
@pytest.mark.parametrize("channels", [1, 3])
def test_16_bit_images_keep_their_high_byte(put, suffix, channels):
    options = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] * (suffix == ".jp2")
    data = cv2.imencode(suffix, WIDE[:, :, :channels].copy(), options)[1].tobytes()
    assert (decoded(put, data) == (WIDE[:, :, :channels] >> 8).transpose(2, 0, 1)).all()


def test_16_bit_ppm_keeps_high_byte(put):
    data = b"P6 1 1 65535\n" + struct.pack(">3H", 0xC8F0, 0x64F0, 0x32F0)
    assert decoded(put, data).ravel().tolist() == [0x32, 0x64, 0xC8]


def test_16_bit_tiff_in_which_zero_is_white(put):
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    data = encoded(WIDE[:, :, 0], "TIFF").replace(black_is_zero, white_is_zero)
    assert (decoded(put, data) == 255 - (WIDE[:, :, 0] >> 8)).all()


@pytest.mark.parametrize(
    ("deserializer", "line"),
    [
        (ImageDeserializer, '"a.png"\t1'),
        (ImageDeserializer, '"7"\t "é b.png" \t"1"'),
        (ImageDeserializer, '"5"" disk.png"\t1'),
        (ImageDeserializer, '5" disk.png\t1'),
        (Base64ImageDeserializer, f'"7"\t"1"\t"{TEXT}"'),
    ],
)
def test_cells_may_be_quoted(put, deserializer, line):
    put('5" disk.png', PNG)
    streams = read(deserializer(put("map.txt", line), image_streams()))
    assert (streams["x"][0] == planes(RGB)).all() and streams["y"][0].argmax() == 1


def test_a_gif_gives_its_first_frame(put):
    data = encoded(RGB, "GIF", save_all=True, append_images=[Image.fromarray(255 - RGB)])
    np.testing.assert_array_equal(decoded(put, data), planes(RGB))


@pytest.mark.parametrize("way", ["file", "zip", "base64"])
def test_a_rotated_jpeg_is_turned_upright(put, way):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = decoded(put, encoded(RGB, "JPEG"))
    np.testing.assert_array_equal(decoded(put, encoded(RGB, "JPEG", exif=exif), way), np.rot90(stored, -1, (1, 2)))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (JPEG[:-60], "cut short"),
        (PNG[:-60], "cut short"),
        (encoded(RGB, "BMP")[:-60], "cut short"),
        (PNG[:16] + struct.pack(">II", 20000, 20000) + PNG[24:], "over the limit"),
        (JPEG.replace(b"\x08\0\x40\0\x40", b"\x08\x70\0\x70\0"), "over the limit"),
        (b"P6 12000 12000 255 ", "over the limit"),
    ],
    ids=["JPEG", "PNG", "BMP", "huge PNG", "huge JPEG", "huge PPM"],
)
@pytest.mark.filterwarnings("ignore:Image size")
def test_damaged_and_huge_images_are_refused(put, data, cause):
    with pytest.raises(ReadError, match=f"line 1: 'image': .*{cause}"):
        decoded(put, data)


def test_sizes_must_agree_within_a_minibatch(put):
    put("b.jpg", JPEG)
    source = C.io.MinibatchSource(
        ImageDeserializer(put("map.txt", "a.png\t0\nb.jpg\t0"), image_streams()), randomize=False
    )
    assert [source.next_minibatch(1)[source.streams.x].shape for _ in "ab"] == [(1, 1, 3, 9, 12), (1, 1, 3, 64, 64)]
    with pytest.raises(ReadError, match="add a scale transform"):
        source.next_minibatch(2)


@pytest.mark.parametrize("text", ["1\t{0}\n2\t{0}", "\ufeff5\t1\t{0} \r\r\n\r\n3\t2.0\t{0}\t\r\n", "1\t{0}\r2\t{0}\r"])
def test_base64_files(put, text):
    assert labels_of(Base64ImageDeserializer(put("a.txt", text.format(TEXT)), image_streams())) == [1, 2]


@pytest.mark.parametrize(
    ("line", "cause"), [("1\t*{0}", "not Base64"), ("0\t1\t{0}", "id"), ("1 {0}", "tab"), ("1\tAAAA", "no JPEG")]
)
def test_bad_base64_lines_are_named(put, line, cause):
    with pytest.raises(ReadError, match=f"a.txt, line 2: .*{cause}"):
        read(Base64ImageDeserializer(put("a.txt", f"0\t{{0}}\r\r\n{line}".format(TEXT)), image_streams()))


def test_a_map_is_made_from_class_directories(put, tmp_path):
    for name in ("dog/1.PNG", "cat/deep/2.png", "cat/1.png", "cat/.hidden.png", "cat/notes.txt", ".cache/1.png"):
        put(f"set/pets/{name}", PNG)
    assert C.io.write_image_map("set/map.txt", "set/pets") == ["cat", "dog"]
    (tmp_path / "set").rename("moved")
    assert labels_of(ImageDeserializer("moved/map.txt", image_streams(transforms.crop()))) == [0, 0, 1]
    with pytest.raises(ValueError, match="no images"):
        C.io.write_image_map("map.txt", "dir")
