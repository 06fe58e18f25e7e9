"""Errors about files, and guesses at what a foreign file really is."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

_SIGNATURES = {
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the real file with 'git lfs pull'",
    b"<": "it is a web page or XML; the download probably failed",
    b"PK\x03\x04": "it is a ZIP archive; unpack it if it holds a model (PyTorch and Keras files cannot be loaded)",
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
    b"\x89HDF": "it is an HDF5 file, such as Keras saves",
    b"\x93NUMPY": "it is a NumPy array; read it with numpy.load",
    b"\x80": "it looks like a Python pickle",
}


class FileFormatError(ValueError, RuntimeError):
    """A file is cut short, corrupt or of another kind. CNTK raises either base class, so this is both."""


class MissingFileError(FileNotFoundError, ValueError, RuntimeError):
    """There is no such file. CNTK raises `ValueError` from `load_model` and `RuntimeError` elsewhere."""


def is_buffer(source: Any) -> bool:
    return isinstance(source, (bytes, bytearray, memoryview))


def create_format_error(source: Any, cause: object) -> FileFormatError:
    """The error for a path or a buffer that cannot be loaded."""
    title = f"the buffer of {len(source)} bytes" if is_buffer(source) else f"'{os.fspath(source)}'"
    return FileFormatError(f"cannot load {title}: {cause}")


@contextlib.contextmanager
def attribute_errors_to_file(source: Any, *other_errors: type[Exception]) -> Iterator[None]:
    """Report an op's rejection of its operands or attributes during loading as a `FileFormatError` of `source`."""
    error_types: tuple[type[Exception], ...] = (
        ValueError,
        RuntimeError,
        TypeError,
        LookupError,
        ArithmeticError,
        *other_errors,
    )
    try:
        yield
    except error_types as error:
        raise create_format_error(source, f"{error!s:.400}") from error


def diagnose_file_head(head: bytes) -> str:
    """Why a file that starts with these bytes is not in CNTK's format."""
    if not head:
        return "it is empty"
    if head[8:10] == b'{"':
        return "it is a safetensors file, which holds weights only; build the model and call its load_weights"
    for signature, cause in _SIGNATURES.items():
        if head.lstrip().startswith(signature):
            return cause
    if head.startswith((b"\x08\x01\x12", b"\x08\x02\x12")):
        return "it is cut short or corrupt; copy or download it again"
    if head.startswith(b"\x08"):
        return "it is not in CNTK's format; if it is ONNX, pass format=ModelFormat.ONNX or no format"
    return "it is not a model file, or it is corrupt"
