"""Writes and reads ONNX files.

Masks and `Scan` nodes hide what a graph meant, so a file of ours also carries the graph's outline in its metadata.
Loading rebuilds the model from that and the file's tensors, unless another tool has changed the nodes since.
"""

from __future__ import annotations

import base64
import glob
import hashlib
import io
import os
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper
from onnx.external_data_helper import set_external_data, uses_external_data

from cntk_layers.files import atomic_write
from cntk_layers.formats.dictionary import MAX_MESSAGE_BYTES, dump_dictionary, open_source, read_dictionary
from cntk_layers.formats.errors import attribute_errors_to_file, create_format_error, diagnose_file_head, is_buffer
from cntk_layers.formats.onnx.exporting.graphs import export_graph
from cntk_layers.formats.onnx.exporting.options import InputSelection
from cntk_layers.formats.onnx.importing.graphs import import_graph
from cntk_layers.formats.reading import build_function
from cntk_layers.formats.records import StoredModel
from cntk_layers.formats.writing import ModelEncoder
from cntk_layers.graph.function import Function
from cntk_layers.graph.variable import StoredVariable

OPSET, IR_VERSION = 21, 10
_OUTLINE, _DIGEST = "cntk_layers.outline", "cntk_layers.digest"
_MIN_EXTERNAL_BYTES = 1024


def _compute_digest(graph: onnx.GraphProto) -> str:
    parts = (*graph.input, *graph.node, *graph.output)
    return hashlib.sha256(b"".join(part.SerializeToString(deterministic=True) for part in parts)).hexdigest()


def save_onnx(
    function: Function, path: Path, use_external_data: bool, token_ids: InputSelection, streaming: InputSelection
) -> None:
    graph, arrays, initializer_names = export_graph(function, token_ids, streaming)
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="cntk_layers")
    metadata = {_OUTLINE: _encode_outline(function, initializer_names), _DIGEST: _compute_digest(graph)}
    onnx.helper.set_model_props(model, metadata)
    path.parent.mkdir(parents=True, exist_ok=True)
    is_large = sum(array.nbytes + 1024 for array in arrays.values()) + model.ByteSize() > MAX_MESSAGE_BYTES
    tensors = (numpy_helper.from_array(array, name) for name, array in arrays.items())
    previous_data_paths = list(path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}.data"))
    if use_external_data or is_large:
        _write_external_data(model, tensors, path)
    else:
        model.graph.initializer.extend(tensors)
    with atomic_write(path) as file:
        file.write(model.SerializeToString())
    for data_path in previous_data_paths:
        data_path.unlink()


def _encode_outline(function: Function, initializer_names: Mapping[StoredVariable, str]) -> str:
    """The model in CNTK's format, as Base64, with the names of initializers in place of their values."""
    outline, buffer = ModelEncoder(function), io.BytesIO()
    for entry in outline.with_values()["inputs"]:
        variable = outline.stored_variables.get(entry["uid"])
        if variable is not None and variable in initializer_names:
            del entry["value"]
            entry["initializer"] = initializer_names[variable]
    dump_dictionary(outline.dictionary, buffer)
    return base64.b64encode(buffer.getvalue()).decode()


def _write_external_data(model: onnx.ModelProto, tensors: Iterable[onnx.TensorProto], path: Path) -> None:
    """The data file gets a new name, so that a model that is being replaced keeps its data until the end."""
    location = f"{path.name}.{secrets.token_hex(4)}.data"
    with atomic_write(path.with_name(location)) as file:
        for tensor in tensors:
            if len(data := tensor.raw_data) >= _MIN_EXTERNAL_BYTES:
                set_external_data(tensor, location, file.tell(), len(data))
                file.write(data)
                tensor.ClearField("raw_data")
            model.graph.initializer.append(tensor)


def load_onnx(source: Any, sequence_axis: str | int | None, sizes: Mapping[str, int] | None) -> Function:
    with open_source(source) as file:
        data = file.read()
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output:
        cause = "it is cut short, corrupt or not ONNX" if data.startswith(b"\x08") else diagnose_file_head(data[:64])
        raise create_format_error(source, cause)
    with attribute_errors_to_file(source, onnx.checker.ValidationError, OSError):
        if is_buffer(source) and any(map(uses_external_data, model.graph.initializer)):
            raise ValueError("its tensors are in other files, so load it by its path")
        if not is_buffer(source):
            onnx.load_external_data_for_model(model, os.path.dirname(os.path.abspath(source)))
        arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        metadata = {item.key: item.value for item in model.metadata_props}
        if sequence_axis is not None or sizes or metadata.get(_DIGEST) != _compute_digest(model.graph):
            return import_graph(model, arrays, sequence_axis, sizes)
        outline = read_dictionary(base64.b64decode(metadata[_OUTLINE]))
        for variable in outline["inputs"]:
            if "initializer" in variable:
                variable["value"] = arrays[variable["initializer"]]
        return build_function(StoredModel(outline))
