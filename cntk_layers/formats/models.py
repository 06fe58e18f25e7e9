"""Saving, loading and restoring models."""

from __future__ import annotations

import enum
import os
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cntk_layers.formats import v1
from cntk_layers.formats.dictionary import open_source, read_dictionary, write_dictionary
from cntk_layers.formats.errors import attribute_errors_to_file
from cntk_layers.formats.reading import build_function
from cntk_layers.formats.records import StoredModel
from cntk_layers.formats.restoring import plan_restore
from cntk_layers.formats.user_ops import USER_OPS, retain_unloadable_op
from cntk_layers.formats.writing import ModelEncoder
from cntk_layers.graph.device import DeviceDescriptor
from cntk_layers.graph.function import Function, as_composite, attach_method
from cntk_layers.graph.storage import storage_lock
from cntk_layers.ops.user.function import USER_FUNCTION, serialize_user_function

if TYPE_CHECKING:
    from cntk_layers.formats.onnx.exporting.options import InputSelection

Source = str | os.PathLike[str] | bytes | bytearray | memoryview

_HEAD_SIZE = 16
# CNTK's and ONNX's messages both start with a version. CNTK's second field is a map entry, which starts with its key.
_DICTIONARY_HEAD = re.compile(rb"\x08.\x12[\x80-\xff]*[\x00-\x7f]\x0a", re.DOTALL)


class ModelFormat(enum.Enum):
    """The formats of model files."""

    CNTKv2 = 0
    ONNX = 1


def encode_model(function: Function) -> dict[str, Any]:
    """What a model file holds. Its arrays are views of the parameters: write it before training goes on."""
    with storage_lock:
        return ModelEncoder(function).with_values(add_checksums=True)


@attach_method
def serialize(self: Function) -> dict[str, Any]:
    """What a model file holds for a composite or for one primitive; for a `UserFunction`, its identity and `state`."""
    if self.is_primitive and self._root.op is USER_FUNCTION:
        return serialize_user_function(self._root.attributes["user"])
    dictionary = encode_model(as_composite(self))
    if self.is_composite:
        return dictionary
    return next(record for record in dictionary["primitive_functions"] if record["uid"] == dictionary["root"])


def _ensure_loadable(encoder: ModelEncoder, filename: str | os.PathLike[str]) -> None:
    """Refuse a graph beyond the loader's limits, and warn about each user's op that other processes cannot find."""
    try:
        StoredModel(encoder.dictionary)
    except ValueError as error:
        raise ValueError(f"cannot save '{filename}', since load_model would refuse it: {error}") from None
    for stored in encoder.dictionary["primitive_functions"]:
        node = encoder.nodes.get(stored["uid"])
        if node and node.op in USER_OPS and (remedy := retain_unloadable_op(node, stored["user_defined_state"])):
            warnings.warn(f"only this process can load {node.label} from '{filename}'; {remedy}", stacklevel=3)


@attach_method
def save(
    self: Function,
    filename: str | os.PathLike[str],
    format: ModelFormat | None = None,
    use_external_files_to_store_parameters: bool = False,
    *,
    token_ids: InputSelection = False,
    streaming: InputSelection = False,
) -> None:
    """Write the graph and its values to a file, creating its directory. On failure, an existing file is unchanged.

    Args:
        filename: The path of the file.
        format: The default is ONNX if `filename` ends in ".onnx", and CNTK's format otherwise.
        use_external_files_to_store_parameters: For ONNX, whether to write the tensors to a second file. A CNTK file of
            any size is one file.
        token_ids: For ONNX, the one-hot inputs, or their names, that become int64 indices. True selects the sparse
            inputs.
        streaming: For ONNX, the sequence inputs, or their names, that are fed in chunks, with recurrent states as
            further inputs and outputs. True selects all sequence inputs. docs/onnx.md describes the file.
    """
    if format is None:
        format = ModelFormat.ONNX if Path(filename).suffix.lower() == ".onnx" else ModelFormat.CNTKv2
    if ModelFormat(format) is ModelFormat.ONNX:
        from cntk_layers.formats.onnx import save_onnx

        with storage_lock:
            save_onnx(self, Path(filename), use_external_files_to_store_parameters, token_ids, streaming)
        return
    if token_ids is not False or streaming is not False:
        raise ValueError("token_ids and streaming apply only to format=ModelFormat.ONNX")
    encoder = ModelEncoder(self)
    _ensure_loadable(encoder, filename)
    with storage_lock:
        dictionary = encoder.with_values(add_checksums=True)
        Path(filename).parent.mkdir(parents=True, exist_ok=True)
        write_dictionary(filename, dictionary)


def _read_head(source: Source) -> bytes:
    with open_source(source) as file:
        return file.read(_HEAD_SIZE)


def _is_onnx(head: bytes) -> bool:
    return head.startswith(b"\x08") and len(head) == _HEAD_SIZE and not _DICTIONARY_HEAD.match(head)


def load_model(
    model: Source,
    device: DeviceDescriptor | None = None,
    format: ModelFormat | None = None,
    *,
    sequence_axis: str | int | None = None,
    sizes: Mapping[str, int] | None = None,
) -> Function:
    """Load a model. No code that the file names is imported.

    Args:
        model: The path of a file, or its bytes.
        device: Accepted for compatibility. Parameters move to the device on which the model runs.
        format: By default, the contents determine it: CNTK's version 2, its version 1 (BrainScript), or ONNX.
            `ModelFormat.CNTKv2` accepts both of CNTK's.
        sequence_axis: For ONNX, which does not mark dynamic axes: the name of an open size, or an axis of the first
            input, that becomes the sequence axis.
        sizes: For ONNX, fixed values for open sizes, by name.

    Returns:
        The model, with new inputs and parameters.

    Example:
        >>> import os, tempfile
        >>> path = os.path.join(tempfile.mkdtemp(), "double.model")
        >>> (C.input_variable(2) * 2).save(path)
        >>> C.load_model(path)([[1, 2]])
        array([[2., 4.]], dtype=float32)
    """
    head = _read_head(model)
    if _is_onnx(head) if format is None else ModelFormat(format) is ModelFormat.ONNX:
        from cntk_layers.formats.onnx import load_onnx

        return load_onnx(model, sequence_axis, sizes)
    if sequence_axis is not None or sizes is not None:
        raise ValueError("sequence_axis and sizes apply only to ONNX files")
    if head.startswith(v1.SIGNATURE):
        with open_source(model) as file, attribute_errors_to_file(model):
            return v1.convert_network(v1.parse_network(file.read()))
    dictionary = read_dictionary(model)
    with attribute_errors_to_file(model):
        return build_function(StoredModel(dictionary))


Function.load = staticmethod(load_model)  # type: ignore[has-type]


def prepare_restore(function: Function, source: Source, dictionary: dict[str, Any] | None = None) -> Callable[[], None]:
    """Check that a file fits, and return the function that copies its values. `dictionary` saves reading it again."""
    if dictionary is None:
        head = _read_head(source)
        needs_conversion = _is_onnx(head) or head.startswith(v1.SIGNATURE)
        dictionary = encode_model(load_model(source)) if needs_conversion else read_dictionary(source)
    with attribute_errors_to_file(source):
        return plan_restore(function, StoredModel(dictionary))


@attach_method
def restore(self: Function, filename: Source) -> None:
    """Copy the parameters, constants and random state of a saved model. On failure, nothing changes.

    Args:
        filename: The path or the bytes of a model file with the same structure.
    """
    with storage_lock:
        prepare_restore(self, filename)()
