"""The layout of XLA's foreign function interface (c_api.h), and a check that the installed jaxlib accepts it."""

from __future__ import annotations

import ctypes
import fnmatch
import re
from pathlib import Path

import jax

#: The (major, minor) version that handlers report to XLA.
API_VERSION = (0, 3)

# Offsets within XLA's structures, in 8-byte words.
FRAME_EXTENSION, FRAME_API, FRAME_CONTEXT = 1, 2, 3
FRAME_OPERAND_COUNT, FRAME_OPERANDS, FRAME_RESULT_COUNT, FRAME_RESULTS = 7, 9, 12, 14
EXTENSION_TYPE, EXTENSION_METADATA = 1, 3
METADATA_API_VERSION = 1
BUFFER_DATA = 3
API_ERROR_CREATE, API_ERROR_DESTROY, API_SCHEDULE = 6, 8, 17

#: The value at `EXTENSION_TYPE` with which XLA asks a handler for its metadata instead of running it.
METADATA_REQUEST = 1
_INTERNAL_ERROR = 13

# The leading fields of each structure, which determine the offsets above. `*` matches any part of one name.
_EXPECTED_FIELDS = {
    "CallFrame": "api ctx stage args rets",
    "Args": "size types args",
    "Rets": "size types rets",
    "Buffer": "dtype data",
    "Api": "api_version internal_api *_Error_Create * *_Error_Destroy * * * * * * * * *_ThreadPool_Schedule",
    "Error_Create_Args": "message errc",
    "ThreadPool_Schedule_Args": "ctx task data",
    "Metadata": "api_version traits state_type_id",
}
Handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_Words = ctypes.POINTER(ctypes.c_uint64)


def get_metadata_words() -> list[int]:
    """The words from `METADATA_API_VERSION` on: an XLA_FFI_Api_Version, no traits and no state type."""
    major, minor = API_VERSION
    version_structure_bytes = 24
    return [version_structure_bytes, 0, major + (minor << 32), 0, 0]


def register_handler(name: str, address: int) -> None:
    """Register the function at `address` as the custom call `name`. XLA keeps the address until the process ends."""
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(Handler(address)), platform="cpu")


def check_header(header: str) -> None:
    """Raise RuntimeError unless the text of c_api.h has the structure layout that generated handlers assume."""
    source = re.sub(r"//.*", "", header)
    for structure, expected_fields in _EXPECTED_FIELDS.items():
        body = re.search(rf"struct XLA_FFI_{structure} \{{(.*?)\}}", source, re.DOTALL)
        names = re.findall(r"(\w+)\)?;", body[1] if body else "")
        fields, patterns = [x for x in names if x not in ("struct_size", "extension_start")], expected_fields.split()
        if len(fields) < len(patterns) or not all(map(fnmatch.fnmatchcase, fields, patterns)):
            raise RuntimeError(f"jaxlib's XLA_FFI_{structure} has the fields {fields}; expected {patterns}")
    version = tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", source)))
    if version[:1] != API_VERSION[:1] or version < API_VERSION:
        raise RuntimeError(f"jaxlib has FFI version {version}, which does not include version {API_VERSION}")


def answer_metadata_request(frame: int) -> bool:
    """Return whether a call frame asks for the handler's metadata, and fill that in if so."""
    extension = _read_word(frame, FRAME_EXTENSION)
    if not extension or ctypes.c_int32(_read_word(extension, EXTENSION_TYPE)).value != METADATA_REQUEST:
        return False
    metadata = ctypes.cast(_read_word(extension, EXTENSION_METADATA), _Words)
    for offset, word in enumerate(get_metadata_words(), METADATA_API_VERSION):
        metadata[offset] = word
    return True


def create_error(frame: int, message: str) -> int:
    """Return the address of an error, which a handler returns to make the program's call fail."""
    text = ctypes.create_string_buffer(message.encode(errors="replace"))
    arguments = (ctypes.c_uint64 * 4)(0, 0, ctypes.addressof(text), _INTERNAL_ERROR)
    arguments[0] = ctypes.sizeof(arguments)
    return Handler(_read_word(_read_word(frame, FRAME_API), API_ERROR_CREATE))(arguments)


def _read_word(structure: int, offset: int) -> int:
    return ctypes.cast(structure, _Words)[offset]


@Handler
def _report_metadata(frame: int) -> None:
    """A handler that only answers XLA's request for metadata. No program calls it."""
    answer_metadata_request(frame)


def check_compatibility() -> None:
    """Raise OSError or RuntimeError unless the installed jaxlib can call generated handlers."""
    check_header(Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h").read_text("utf-8"))
    # The header does not state the oldest version that jaxlib accepts; only a registration reveals it.
    # JAX defers registrations, and their errors, until the CPU client exists.
    jax.devices("cpu")
    jax.ffi.register_ffi_target("cntk_layers_version_probe", jax.ffi.pycapsule(_report_metadata), platform="cpu")
