"""How users describe streams, and how sources describe them back."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from cntk_layers.readers.images.pixels import Transform

from cntk_layers.graph.record import Record
from cntk_layers.graph.type_aliases import PathLike, ShapeLike

DEFAULT_MAX_SEQUENCE_LENGTH = 65535
MAX_DIMENSION = 2**31 - 1


def StreamDef(
    field: str | None = None,
    shape: int | tuple[int, ...] | None = None,
    is_sparse: bool = False,
    transforms: Sequence[Transform] | None = None,
    context: tuple[int, int] | None = None,
    scp: PathLike | Sequence[PathLike] | None = None,
    mlf: PathLike | Sequence[PathLike] | None = None,
    broadcast: bool | None = None,
    defines_mb_size: bool = False,
    max_sequence_length: int = DEFAULT_MAX_SEQUENCE_LENGTH,
) -> Record:
    """Describes one stream to a deserializer.

    Args:
        field: The stream's name in a CTF or CBF file; 'image' or 'label' for images.
        shape: The shape of one sample, without dynamic axes; for labels, the number of classes.
        is_sparse: Whether a CTF file holds `index:value` pairs.
        transforms: For images, a list from `io.transforms`, applied in order.
        context: For speech features, how many frames to join on the left and on the right.
        scp: The HTK scp file or Kaldi table that lists the utterances, or a list of such files.
        mlf: The HTK master label file, or a list of them. It makes the stream sparse.
        broadcast: Repeat an utterance's only frame along the first deserializer's sequence.
        defines_mb_size: Count only this stream's samples towards the size of a minibatch.
        max_sequence_length: Skip longer sequences. The default sets no limit.

    Returns:
        A record of the options, to pass to `StreamDefs`.
    """
    options = dict(stream_alias=field, dim=shape, transforms=transforms, context=context, scp=scp, mlf=mlf)
    return Record(
        **{key: value for key, value in {**options, "broadcast": broadcast}.items() if value is not None},
        is_sparse=is_sparse or mlf is not None,
        defines_mb_size=defines_mb_size,
        max_sequence_length=max_sequence_length,
    )


def StreamDefs(**args_dict: Record) -> Record:
    """Names the streams of a deserializer: `StreamDefs(features=StreamDef('x', 784))`.

    Args:
        **args_dict: A `StreamDef` for each stream. Its keyword becomes the stream's name in `source.streams`.

    Returns:
        A record of the definitions, to pass to a deserializer as `streams`.
    """
    return Record(**args_dict)


@dataclasses.dataclass
class StreamConfiguration:
    """A CTF stream in CNTK's older form. A deserializer takes a list of these in place of `StreamDefs`.

    Args:
        name: The key of the stream in `source.streams`.
        dim: The number of elements in one sample.
        is_sparse: Whether the file holds `index:value` pairs.
        stream_alias: The stream's field in the file; by default, `name`.
        defines_mb_size: Whether only this stream's samples count towards the size of a minibatch.
    """

    name: str
    dim: int
    is_sparse: bool = False
    stream_alias: str = ""
    defines_mb_size: bool = False

    m_stream_name = property(operator.attrgetter("name"))
    m_dim = property(operator.attrgetter("dim"))
    m_is_sparse = property(operator.attrgetter("is_sparse"))
    m_stream_alias = property(operator.attrgetter("stream_alias"))
    m_defines_mb_size = property(operator.attrgetter("defines_mb_size"))


#: The result of `StreamDefs`, or a list in CNTK's older form.
type StreamDefsLike = Mapping[str, Mapping[str, Any]] | Sequence[StreamConfiguration]


class SampleLayout(tuple[int, ...]):
    """A shape that also has the methods of CNTK's NDShape."""

    def dimensions(self) -> tuple[int, ...]:
        return tuple(self)

    def total_size(self) -> int:
        return math.prod(self)

    def rank(self) -> int:
        return len(self)


class StreamInformation:
    """One stream of a source, and the key of its data in a minibatch.

    Args:
        name: The key of the stream in `source.streams`.
        stream_id: The index of the stream within its source. `MinibatchSource` assigns its own.
        storage_format: 'dense' or 'sparse'.
        dtype: The element type in which the samples are served.
        shape: The shape of one sample, without dynamic axes.
        defines_mb_size: Whether only this stream's samples count towards the size of a minibatch.
    """

    #: The key of the stream in `source.streams`.
    name = ""

    def __init__(
        self,
        name: str,
        stream_id: int,
        storage_format: str,
        dtype: npt.DTypeLike,
        shape: ShapeLike,
        defines_mb_size: bool = False,
    ) -> None:
        if storage_format not in ("dense", "sparse"):
            raise ValueError(f"stream '{name}': storage_format is 'dense' or 'sparse', got {storage_format!r}")
        self.name, self.stream_id, self.storage_format = name, stream_id, storage_format
        self.dtype = np.dtype(dtype).type
        self.sample_shape = tuple(int(size) for size in np.atleast_1d(shape))
        self.defines_mb_size = bool(defines_mb_size)

    m_name = property(operator.attrgetter("name"), doc="The name.")
    m_id = property(operator.attrgetter("stream_id"), doc="The number of the stream within its source.")
    m_defines_mb_size = property(operator.attrgetter("defines_mb_size"), doc="Whether only this stream is counted.")

    @property
    def m_storage_format(self) -> int:
        """CNTK's code: 0 for dense, 1 for sparse."""
        return int(self.is_sparse)

    @property
    def m_element_type(self) -> int:
        """CNTK's code for the element type: 1 for float32, 2 for float64, 4 for float16."""
        return {"float32": 1, "float64": 2, "float16": 4}.get(self.dtype.__name__, 0)

    @property
    def m_sample_layout(self) -> SampleLayout:
        """The shape of one sample."""
        return SampleLayout(self.sample_shape)

    @property
    def is_sparse(self) -> bool:
        """Whether only the non-zero elements are stored."""
        return self.storage_format == "sparse"

    @property
    def dimension(self) -> int:
        """The number of elements in one sample."""
        return math.prod(self.sample_shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StreamInformation) and self._identity() == other._identity()

    def _identity(self) -> tuple:
        """Without the id, which a source assigns anew."""
        return self.name, self.storage_format, self.dtype, self.sample_shape

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"{self.name}([{' x '.join(map(str, self.sample_shape))}])"


def check_stream_definitions(streams: Any, reader: str, *options: str) -> dict[str, dict[str, Any]]:
    """`StreamDefs` as plain dicts. `options` are the format-specific ones that this reader understands."""
    if isinstance(streams, (list, tuple)) and all(isinstance(stream, StreamConfiguration) for stream in streams):
        streams = {
            it.name: StreamDef(it.stream_alias or it.name, it.dim, it.is_sparse, defines_mb_size=it.defines_mb_size)
            for it in streams
        }
    if not isinstance(streams, Mapping) or not all(isinstance(streams[name], Mapping) for name in streams):
        raise TypeError(f"{reader} takes streams such as StreamDefs(features=StreamDef(...)), got {streams!r}")
    if not streams:
        raise ValueError(f"{reader} needs at least one stream")
    for name in streams:
        for option in ("transforms", "context", "scp", "mlf", "broadcast"):
            if option not in options and streams[name].get(option):
                raise ValueError(f"stream '{name}': {reader} has no use for {option}")
    return {name: dict(streams[name]) for name in streams}


def get_declared_shape(name: str, definition: Mapping[str, Any]) -> tuple[int, ...]:
    shape = definition.get("dim")
    sizes = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
    if not all(isinstance(size, (int, np.integer)) and size > 0 for size in sizes) or math.prod(sizes) > MAX_DIMENSION:
        raise ValueError(f"stream '{name}' needs a shape of 1 to {MAX_DIMENSION} elements, got {shape!r}")
    return sizes


def make_stream_information(name: str, definition: Mapping[str, Any], shape: Any = None) -> StreamInformation:
    storage = "sparse" if definition.get("is_sparse") else "dense"
    shape = get_declared_shape(name, definition) if shape is None else shape
    return StreamInformation(name, 0, storage, np.float32, shape, definition.get("defines_mb_size", False))


def get_length_limit(definitions: Mapping[str, Mapping[str, Any]]) -> int | None:
    """The smallest `max_sequence_length` that the user chose."""
    limits = {definition.get("max_sequence_length") for definition in definitions.values()}
    return min(limits - {None, DEFAULT_MAX_SEQUENCE_LENGTH}, default=None)  # type: ignore[type-var]


def check_alias(name: str, alias: Any) -> str:
    if alias is None:
        raise ValueError(f"stream '{name}' needs a field: its name in the file, as in StreamDef(field='x', shape=3)")
    if not isinstance(alias, str) or not alias or alias[0] == "#" or set(alias) & set(" \t\r\n|\0"):
        raise ValueError(f"stream '{name}': a field has no blank or pipe and does not start with #, got {alias!r}")
    return alias
