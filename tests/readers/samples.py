"""Small files in each format, written without the code under test, and ways to read them back."""

import io
import struct
import warnings

import numpy as np
from cntk_layers.readers import StreamDef, StreamDefs
from PIL import Image

import cntk_layers as C
from tests.readers import reference_ctf


def sequences(data):
    """A `Value` or `MinibatchData` as a dense array for each sequence."""
    return [item.toarray() if data.is_sparse else item for item in data.as_sequences()]


def read(deserializers, **options):
    """One unshuffled sweep: for each stream, a dense array for each sequence."""
    source = C.io.MinibatchSource(deserializers, **{"randomize": False, "max_sweeps": 1, **options})
    result = {stream.name: [] for stream in source.stream_infos()}
    for minibatch in source.minibatches(50):
        for stream, data in minibatch.items():
            result[stream.name] += sequences(data)
    return result


def as_lists(streams):
    return {name: [sequence.tolist() for sequence in data] for name, data in streams.items()}


def ctf(path, **fields):
    """Each field is (dimension, is_sparse)."""
    return C.io.CTFDeserializer(path, StreamDefs(**{name: StreamDef(name, *it) for name, it in fields.items()}))


def check_ctf_against_reference(path, data, chunk_bytes=None):
    """Both parsers refuse the text, or both give the same values. Returns whether it is valid."""
    path.write_bytes(data)
    fields = {"x": (3, False), "y": (4, True)}
    deserializer = ctf(path, **fields)
    deserializer._chunk_bytes = chunk_bytes or deserializer._chunk_bytes
    try:
        expected = reference_ctf.read(data, fields)
    except reference_ctf.Invalid:
        expected = None
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            actual = read(deserializer)
    except C.io.ReadError as error:
        assert expected is None and path.name in str(error), error
        return False
    assert expected is not None, "an invalid file was read"
    for name in fields:
        assert [len(it) for it in actual[name]] == [len(it) for it in expected[name]]
        np.testing.assert_allclose(np.concatenate(actual[name]), np.concatenate(expected[name]), rtol=2e-7, atol=2e-45)
    return True


def htk_bytes(frames, order=">"):
    frames = np.asarray(frames, order + "f4")
    return struct.pack(order + "iihh", len(frames), 100000, 4 * frames.shape[1], 9) + frames.tobytes()


def picture(width=12, height=9, seed=0):
    """Smooth RGB pixels."""
    corners = np.random.RandomState(seed).randint(0, 256, (3, 4, 3)).astype(np.uint8)
    return np.asarray(Image.fromarray(corners).resize((width, height), Image.BILINEAR))


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, kind, **options)
    return file.getvalue()


def image_streams(*transforms, classes=30):
    return StreamDefs(x=StreamDef("image", transforms=list(transforms)), y=StreamDef("label", classes))


def mean_xml(image):
    rows, columns, channels = image.shape
    return (
        f'<?xml version="1.0"?>\n<opencv_storage>\n<Channel>{channels}</Channel>\n<Row>{rows}</Row>\n'
        f'<Col>{columns}</Col>\n<MeanImg type_id="opencv-matrix">\n<rows>1</rows>\n<cols>{image.size}</cols>\n'
        f"<dt>f</dt>\n<data>{' '.join(f'{value:e}' for value in image.ravel())}</data>\n</MeanImg>\n</opencv_storage>\n"
    )
