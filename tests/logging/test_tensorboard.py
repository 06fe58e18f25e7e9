import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cntk as C

reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")


def read_events(directory):
    return reader.EventAccumulator(str(directory)).Reload()


def test_tensorboard_reads_scalars_before_the_writer_is_closed(tmp_path):
    writer = C.logging.TensorBoardProgressWriter(freq=2, log_dir=tmp_path / "new" / "directory")
    writer.update_test(4, 3.0)
    writer.write_test_summary()
    for index in range(5):
        writer.update_training(2, [2.0 * index, 1.0])
    writer.write_training_summary()
    writer.update_test(4, 1.0)
    writer.write_test_summary()
    writer.write_value("mine", np.float32([1.5]), np.int64(7))
    events = read_events(tmp_path / "new" / "directory")
    expected = {
        "summary/test_avg_metric": [(1, 0.75)],
        "minibatch/avg_loss": [(2, 0.5), (4, 2.5)],
        "minibatch/avg_metric": [(2, 0.5), (4, 0.5)],
        "summary/avg_loss": [(1, 2)],
        "summary/avg_metric": [(1, 0.5)],
        "minibatch/test_avg_metric": [(5, 0.25)],
        "mine": [(7, 1.5)],
    }
    assert set(events.Tags()["scalars"]) == set(expected)
    for tag, points in expected.items():
        assert_allclose([(event.step, event.value) for event in events.Scalars(tag)], points)
    writer.close()
    with pytest.raises(RuntimeError, match="closed"):
        writer.write_value("mine", 1, 8)


def test_tensorboard_reads_the_graph_and_images(tmp_path):
    from PIL import Image

    layers = [C.layers.Recurrence(C.layers.GRU(3)), C.layers.Dense(3, name="a/b"), C.layers.Dense(3, name="a/b")]
    model = C.layers.Sequential(layers)(C.sequence.input_variable(2))
    images = np.random.default_rng(0).integers(0, 256, (2, 3, 4, 5))
    writer = C.logging.TensorBoardProgressWriter(log_dir=tmp_path, model=model)
    writer.write_image("seen", {C.input_variable((3, 4, 5)): images}, 1)
    writer.close()
    events = read_events(tmp_path)
    nodes = events.Graph().node
    names = {node.name for node in nodes}
    assert len(names) == len(nodes) and all(source in names for node in nodes for source in node.input)
    assert sum(node.op == "Parameter" for node in nodes) == len(model.parameters)
    assert {"GRU", "a_b", "a_b 2"} <= {name.split("/")[0] for name in names}
    (image,) = events.Images("seen/image/1")
    assert_array_equal(Image.open(io.BytesIO(image.encoded_image_string)), images[1, ::-1].transpose(1, 2, 0))


def test_tensorboard_shows_reader_images_in_their_colors(tmp_path):
    from PIL import Image

    Image.new("RGB", (2, 2), (255, 0, 0)).save(tmp_path / "red.png")
    (tmp_path / "map.txt").write_text(f"{tmp_path / 'red.png'}\t0\n", "utf-8")
    streams = C.io.StreamDefs(x=C.io.StreamDef("image", transforms=[]), y=C.io.StreamDef("label", 1))
    source = C.io.MinibatchSource([C.io.ImageDeserializer(tmp_path / "map.txt", streams)])
    writer = C.logging.TensorBoardProgressWriter(log_dir=tmp_path / "log")
    writer.write_image("input", {"x": source.next_minibatch(1)[source.streams.x]}, 0)
    writer.close()
    (event,) = read_events(tmp_path / "log").Images("input/image/0")
    assert Image.open(io.BytesIO(event.encoded_image_string)).getpixel((0, 0)) == (255, 0, 0)


def test_only_rank_zero_writes_and_writers_never_share_a_file(tmp_path):
    for rank in (None, 0, 1):
        C.logging.TensorBoardProgressWriter(log_dir=tmp_path, rank=rank).write_value("a", 1, 1)
    assert len(list(tmp_path.iterdir())) == 2
