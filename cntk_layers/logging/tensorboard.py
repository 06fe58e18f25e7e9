"""`TensorBoardProgressWriter`: event files for TensorBoard."""

from __future__ import annotations

import io
import os
import secrets
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cntk_layers.extras import require
from cntk_layers.logging.outline import build_outline
from cntk_layers.logging.writer import ProgressWriter, mean, mean_between


def _import_tensorboard(module: str) -> Any:
    return require(f"tensorboard.{module}", "tensorboard")


def _serialize_graph(model: Any) -> bytes:
    """The model with its blocks as name scopes, which TensorBoard folds."""
    graph = _import_tensorboard("compat.proto.graph_pb2").GraphDef()
    entries = build_outline(model, depth=-1)

    def join_path(*names: str) -> str:
        # These characters mean a scope, an output and a control edge to TensorBoard.
        return "/".join(name.translate(str.maketrans("/:^", "___")) for name in names)

    def add_node(name: str, op: str, outputs: Any, inputs: Any = ()) -> None:
        shapes = graph.node.add(name=name, op=op, input=inputs).attr["_output_shapes"].list.shape
        for output in outputs:
            shapes.add(dim=[{"size": max(size, -1)} for size in (-1,) * len(output.dynamic_axes) + output.shape])

    names: dict[Any, str] = {
        entry: join_path(*entry.scope, f"{entry.name or entry.kind}_{index}") for index, entry in enumerate(entries)
    }
    for entry in entries:
        for parameter in entry.parameters:
            if parameter not in names:
                names[parameter] = join_path(*entry.scope, f"{parameter.name or 'Parameter'}_{len(names)}")
                add_node(names[parameter], "Parameter", [parameter])
        add_node(
            names[entry], entry.kind, entry.outputs, [names[source] for source in (*entry.sources, *entry.parameters)]
        )
    return graph.SerializeToString()


def _as_images(data: Any) -> np.ndarray:
    """Bytes of shape (images, height, width, channels), converted from BGR or BGRA to RGB or RGBA."""
    if isinstance(data, Mapping):
        return np.concatenate([_as_images(each) for each in data.values()])
    images = np.asarray(data.asarray() if hasattr(data, "asarray") else data)
    if images.ndim < 3 or images.shape[-3] not in (1, 3, 4):
        raise ValueError(
            f"images have shape (..., channels, height, width) with 1, 3 or 4 channels, got {images.shape}"
        )
    if images.shape[-3] > 1:
        images = images.take((2, 1, 0, 3)[: images.shape[-3]], axis=-3)
    return images.reshape(-1, *images.shape[-3:]).transpose(0, 2, 3, 1).clip(0, 255).round().astype(np.uint8)


class TensorBoardProgressWriter(ProgressWriter):
    """Writes the loss and the metric to an event file that TensorBoard shows. Needs the `tensorboard` extra.

    Args:
        freq: write every `freq` minibatches. None writes at the ends of epochs alone.
        log_dir: the directory for the event file.
        rank: a worker's rank; only rank 0 writes.
        model: a function whose graph TensorBoard should show.
    """

    def __init__(
        self, freq: int | None = None, log_dir: str | os.PathLike[str] = ".", rank: int | None = None, model: Any = None
    ) -> None:
        super().__init__(freq)
        self.closed = False
        self._records: Any = None
        if not rank:
            self._event = _import_tensorboard("compat.proto.event_pb2").Event
            Path(log_dir).mkdir(parents=True, exist_ok=True)
            file = open(Path(log_dir, f"events.out.tfevents.{time.time():.0f}.{secrets.token_hex(4)}"), "xb")
            weakref.finalize(self, file.close)
            self._records = _import_tensorboard("summary.writer.record_writer").RecordWriter(file)
            self._write_event(file_version="brain.Event:2")
            if model is not None:
                self._write_event(graph_def=_serialize_graph(model))

    def _write_event(self, **fields: Any) -> None:
        self.flush()
        if self._records is not None:
            self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())
            self._records.flush()

    def write_value(self, name: str, value: float, step: int) -> None:
        """Record a number at a step."""
        self._write_event(
            step=int(step), summary={"value": [{"tag": str(name), "simple_value": np.asarray(value).item()}]}
        )

    def write_image(self, name: str, data: Any, step: int) -> None:
        """Record images at a step: an array (images, channels, height, width) from 0 to 255, or a dict of such.

        Channels are gray, BGR or BGRA, as `ImageDeserializer` gives them.
        """
        values = []
        for index, pixels in enumerate(_as_images(data)):
            height, width, channels = pixels.shape
            png = io.BytesIO()
            require("PIL.Image", "tensorboard").fromarray(pixels[..., 0] if channels == 1 else pixels).save(png, "PNG")
            image = {"height": height, "width": width, "colorspace": channels, "encoded_image_string": png.getvalue()}
            values.append({"tag": f"{name}/image/{index}", "image": image})
        self._write_event(step=int(step), summary={"value": values})

    def flush(self) -> None:
        """Check that the writer is open. Every record goes to the file as it is written."""
        if self.closed:
            raise RuntimeError("this TensorBoardProgressWriter is closed; make a new one")

    def close(self) -> None:
        """Close the event file. Writing after that is an error."""
        if self._records is not None:
            self._records.close()
        self.closed = True

    def on_write_training_update(self, samples: Any, updates: Any, aggregate_loss: Any, aggregate_metric: Any) -> None:
        step = self.total_training_updates()
        self.write_value("minibatch/avg_loss", mean_between(aggregate_loss, samples), step)
        self.write_value("minibatch/avg_metric", mean_between(aggregate_metric, samples), step)

    def on_write_training_summary(
        self,
        samples: int,
        updates: int,
        summaries: int,
        aggregate_loss: float,
        aggregate_metric: float,
        elapsed_milliseconds: int,
    ) -> None:
        self.write_value("summary/avg_loss", mean(aggregate_loss, samples), summaries)
        self.write_value("summary/avg_metric", mean(aggregate_metric, samples), summaries)

    def on_write_test_summary(
        self, samples: int, updates: int, summaries: int, aggregate_metric: float, elapsed_milliseconds: int
    ) -> None:
        if step := self.total_training_updates():
            self.write_value("minibatch/test_avg_metric", mean(aggregate_metric, samples), step)
        else:
            self.write_value("summary/test_avg_metric", mean(aggregate_metric, samples), summaries)
