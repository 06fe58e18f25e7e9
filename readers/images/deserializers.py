"""Deserializers of images. The list of images is one chunk; pixels are decoded just before they are served."""

from __future__ import annotations

import abc
import base64
import contextlib
import csv
import dataclasses
import functools
import os
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from cntk_layers.readers.columns import Chunk, Column, ReadContext, make_one_hot_rows
from cntk_layers.readers.deserializer import Deserializer
from cntk_layers.readers.errors import ReadError, format_count, make_read_error, quote_excerpt
from cntk_layers.readers.images.geometry import Crop, Scale
from cntk_layers.readers.images.pixels import (
    MAX_FILE_BYTES,
    MAX_PIXELS,
    AugmentationState,
    BadImage,
    Transform,
    count_pixels,
    decode,
    decode_counted,
    import_opencv,
)
from cntk_layers.readers.streams import StreamDefsLike, check_stream_definitions, make_stream_information
from cntk_layers.readers.text import TextFile, file_size, find_file, parse_integer
from cntk_layers.readers.threads import parallel_map

#: CNTK's mark for a shape that only the data will tell.
_UNKNOWN_SHAPE = (-2,)
_SMALL_PIXELS = 80 * 80
_MIXED_IDS = "either every line has an id, or none; this line differs from the first"
_ZIP_MARK = re.compile(r"@[/\\]")


@dataclasses.dataclass(slots=True)
class _Entry:
    line: int
    #: A path, or the offset and length of Base64 text.
    location: Any = None
    key: int = 0
    label: int = 0
    has_id: bool = False
    fault: str | None = None


class _ImageList(Deserializer):
    def __init__(self, filename: str | os.PathLike[str], streams: StreamDefsLike) -> None:
        import_opencv()
        definitions = check_stream_definitions(streams, type(self).__name__, "transforms")
        self._fields = [definition.get("stream_alias") for definition in definitions.values()]
        if self._fields not in (["image"], ["image", "label"], ["label", "image"]):
            raise ValueError(f"expected a stream with field='image' and at most one with 'label', got {self._fields}")
        self.streams, self._classes = [], 0
        for name, definition in definitions.items():
            if definition["stream_alias"] == "image":
                self._transforms = _check_transforms(name, definition.get("transforms") or [])
                stream = make_stream_information(
                    name, {**definition, "is_sparse": False}, _get_final_shape(self._transforms)
                )
            elif definition.get("transforms"):
                raise ValueError(f"stream '{name}': only the image stream takes transforms")
            else:
                stream = make_stream_information(name, {**definition, "is_sparse": True})
                self._classes = stream.dimension
            self.streams.append(stream)
        self._views = max((it.views for it in self._transforms if isinstance(it, Crop)), default=1)
        self._file = TextFile(filename)
        self.origin = self._file.name
        self._entries = list(self._read_entries())
        if not self._entries:
            raise make_read_error(self.origin, None, "the file lists no images")

    @abc.abstractmethod
    def _read_entries(self) -> Iterator[_Entry]: ...

    @abc.abstractmethod
    def _load(self, location: Any) -> bytes:
        """The bytes of an image file."""

    def _make_entry(self, line: int, position: int, location: Any, key: str | None, label: str) -> _Entry:
        number = position if key is None else parse_integer(key)
        if number is None or number < 0:
            return _Entry(line, fault=f"the id {quote_excerpt(key or '')} is not a whole number from 0")
        value = parse_integer(label) if self._classes else 0
        if value is None:
            hint = "; if this line is a header, delete it" * (position == 0)
            return _Entry(line, fault=f"the label {quote_excerpt(label)} is not a whole number{hint}")
        if not 0 <= value < max(self._classes, 1):
            return _Entry(
                line, fault=f"the label {value} is not from 0 to {self._classes - 1}, as the stream's shape asks"
            )
        return _Entry(line, location, number, value, key is not None)

    def check_keys_are_unique(self) -> None:
        lines: dict[int, int] = {}
        entries = [entry for entry in self._entries if not entry.fault]
        for entry in entries:
            if entry.has_id != entries[0].has_id:
                raise make_read_error(self.origin, entry.line, _MIXED_IDS)
            if lines.setdefault(entry.key, entry.line) != entry.line:
                cause = f"the id {entry.key} is on line {lines[entry.key]} too; joined deserializers need distinct ids"
                raise make_read_error(self.origin, entry.line, cause)

    def count_chunks(self, context: ReadContext) -> int:
        return 1

    def read_chunk(self, number: int, context: ReadContext) -> Chunk:
        for entry in self._entries:
            if entry.fault:
                context.log.skip(make_read_error(self.origin, entry.line, entry.fault))
        keys = np.repeat(np.array([entry.key for entry in self._entries], np.uint64), self._views)
        labels = np.repeat([entry.label for entry in self._entries], self._views)
        usable = np.repeat([not entry.fault for entry in self._entries], self._views)
        columns = {
            "image": Column(np.arange(len(keys)), None, self._expand),
            "label": Column(make_one_hot_rows(labels, self._classes)),
        }
        return Chunk([columns[str(field)] for field in self._fields], keys, usable=usable)

    def _expand(self, numbers: np.ndarray, context: ReadContext) -> tuple[np.ndarray, dict[int, ReadError]]:
        image_numbers = numbers.tolist()
        results = self._decode_small_images(image_numbers, context)
        results += parallel_map(
            functools.partial(self._make_image, context.seed), image_numbers[len(results) :], context.threads
        )
        failures = {row: result for row, result in enumerate(results) if isinstance(result, ReadError)}
        shape = _get_final_shape(self._transforms)
        images = [it if isinstance(it, np.ndarray) else np.zeros([*map(abs, shape)], np.uint8) for it in results]
        return np.fromiter(images, object, len(images)) if shape == _UNKNOWN_SHAPE else np.array(images), failures

    def _decode_small_images(self, numbers: list[int], context: ReadContext) -> list[np.ndarray | ReadError]:
        """The images up to the first that is large or bad.

        Threads would spend longer passing the GIL than working on these, so only the decoding is shared.
        """
        files = []
        try:
            for number in numbers:
                data = self._load(self._entries[number // self._views].location)
                if (count_pixels(data) or MAX_PIXELS) > _SMALL_PIXELS or len(data) > 8 * _SMALL_PIXELS:
                    break
                files.append(data)
            images = parallel_map(decode_counted, files, min(context.threads, 1 + len(files) // 32))
        except BadImage:
            return []
        return [self._make_image(context.seed, number, image) for number, image in zip(numbers, images, strict=False)]

    def _make_image(self, seed: int, number: int, image: np.ndarray | None = None) -> np.ndarray | ReadError:
        position, view = divmod(number, self._views)
        entry, draw = self._entries[position], AugmentationState((seed << 36) + number, view)
        try:
            image = decode(self._load(entry.location)) if image is None else image
            for transform in self._transforms:
                image = transform(image, draw)
        except BadImage as error:
            path = f"'{entry.location[:4096]}': " if isinstance(entry.location, str) else ""
            return make_read_error(self.origin, entry.line, f"{path}{error}")
        return image.transpose(2, 0, 1) if image.size <= 3 * _SMALL_PIXELS else _split_channels(image)


def _split_channels(image: np.ndarray) -> np.ndarray:
    """(channels, height, width). OpenCV does this several times faster than a strided copy."""
    planes = np.empty((image.shape[2], *image.shape[:2]), image.dtype)
    import_opencv().split(image, list(planes))
    return planes


class ImageDeserializer(_ImageList):
    """Reads the images that a map file lists, one to a line: `path<tab>label` or `id<tab>path<tab>label`.

    Images are float32 BGR from 0 to 255, of shape (channels, height, width); labels are sparse and one-hot. Each is a
    sequence of one step.

    Args:
        filename: The path of the map file. In it, `archive.zip@/member` names an image inside a zip file.
        streams: A `StreamDefs` with a stream that has `field='image'` and `transforms`, and optionally one that has
            `field='label'` and the number of classes as its `shape`.
    """

    shuffle_passes = 2

    def _read_entries(self) -> Iterator[_Entry]:
        for position, (line, text) in enumerate(self._file.lines()):
            cells = _split_cells(text)
            if len(cells) in (2, 3):
                yield self._make_entry(line, position, cells[-2], cells[0] if len(cells) == 3 else None, cells[-1])
            else:
                yield _Entry(line, fault=_explain_columns(len(cells), "path and label", "id, path and label"))

    def _load(self, location: str) -> bytes:
        path, *member = _ZIP_MARK.split(location, maxsplit=1)
        path = find_file(self._file.resolve(path))
        try:
            size = file_size(path)
            if member:
                return _read_member(path, member[0].replace("\\", "/"))
            _check_file_size(size)
            descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
            try:
                return os.read(descriptor, size)
            finally:
                os.close(descriptor)
        except ReadError:
            raise BadImage("this is not a file") from None
        except OSError as error:
            hint = "; a quoted path needs its closing quote just before the tab" if location.startswith('"') else ""
            if re.search("[\udc80-\udcff]", location):
                hint = "; the path is not UTF-8, so save the map as UTF-8"
            raise BadImage(f"cannot open {path[:4096]}: {error.strerror}{hint}") from None


class Base64ImageDeserializer(_ImageList):
    """Like `ImageDeserializer`, for images that are embedded in one text file.

    Args:
        filename: A file of lines `label<tab>data` or `id<tab>label<tab>data`, where `data` is an image file in Base64.
        streams: A `StreamDefs` with a stream that has `field='image'` and `transforms`, and optionally one that has
            `field='label'` and the number of classes as its `shape`.
    """

    def _read_entries(self) -> Iterator[_Entry]:
        expected, position = None, 0
        for line, offset, text in self._file.raw_lines():
            head, _, data = text.rstrip(b" \t").rpartition(b"\t")
            cells = _split_cells(head.decode("utf-8-sig", "surrogateescape"))
            expected = expected or (len(cells) if len(cells) in (1, 2) else None)
            if len(cells) == expected:
                location = offset + len(head) + 1, len(data)
                yield self._make_entry(line, position, location, cells[0] if expected == 2 else None, cells[-1])
            elif len(cells) in (1, 2):
                yield _Entry(line, fault=_MIXED_IDS)
            else:
                yield _Entry(line, fault=_explain_columns(len(cells) + 1, "label and data", "id, label and data"))
            position += 1

    def _load(self, location: tuple[int, int]) -> bytes:
        with open(self._file.path, "rb") as file:
            file.seek(location[0])
            text = file.read(location[1]).lstrip(b" ").strip(b'"')
        try:
            return base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
        except ValueError as error:
            raise BadImage(f"the data is not Base64 ({error})") from None


def _split_cells(line: str) -> list[str]:
    """The non-empty cells of a tab-separated line. A cell may be quoted, as spreadsheets, pandas and R write it."""
    cells = [cell.strip(" ") for cell in line.split("\t")]
    if '"' in line:
        # Quotes that do not enclose a cell are part of a file name.
        with contextlib.suppress(csv.Error):
            cells = next(csv.reader(["\t".join(cells)], delimiter="\t", strict=True))
    return [cell for cell in cells if cell]


def _explain_columns(count: int, *forms: str) -> str:
    return f"found {format_count(count, 'column')}; expected {', or '.join(forms)}, with a tab between them"


def _check_transforms(name: str, transforms: Any) -> list[Transform]:
    transforms = [transforms] if isinstance(transforms, Transform) else list(transforms)
    if not all(isinstance(transform, Transform) for transform in transforms):
        raise TypeError(f"stream '{name}': transforms is a list from cntk.io.transforms, got {transforms!r}")
    return transforms


def _get_final_shape(transforms: list[Transform]) -> tuple[int, ...]:
    last = next((it for it in reversed(transforms) if isinstance(it, (Crop, Scale))), None)
    return (last.channels, last.height, last.width) if isinstance(last, Scale) else _UNKNOWN_SHAPE


def _check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise BadImage(f"the image file has {size} bytes, over the limit of {MAX_FILE_BYTES}")


@functools.lru_cache(maxsize=64)
def _open_archive(path: str, modified: int, size: int, process: int) -> zipfile.ZipFile:
    """Opened anew if the file changes, and in a forked process, which would share its file position."""
    return zipfile.ZipFile(path)


def _read_member(path: str, member: str) -> bytes:
    status = os.stat(path)
    try:
        archive = _open_archive(path, status.st_mtime_ns, status.st_size, os.getpid())
        info = archive.getinfo(member)
        _check_file_size(info.file_size)
        with archive.open(info) as file:
            return file.read(info.file_size)
    except BadImage:
        raise
    except KeyError:
        raise BadImage("the archive has no such member") from None
    except Exception as error:  # Each of zipfile's decompressors has its own kinds.
        raise BadImage(f"cannot read the zip archive: {error}") from None
