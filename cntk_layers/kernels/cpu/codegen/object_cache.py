"""Stores the object files of generated functions in a subdirectory of JAX's compilation cache.

An entry is a SHA-256 checksum, a line with the symbols of the generated functions that it calls, and the object file.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
from pathlib import Path
from typing import NamedTuple

import jax

from cntk_layers.files import atomic_write

_logger = logging.getLogger(__name__)

_MAX_BYTES = 2**26
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class ObjectFile(NamedTuple):
    code: bytes
    dependencies: tuple[str, ...]


def _get_directory() -> Path | None:
    root = jax.config.values["jax_compilation_cache_dir"]
    is_enabled = root and jax.config.values["jax_enable_compilation_cache"] and "://" not in str(root)
    return Path(root, "cpu_kernels") if is_enabled else None


def _compute_checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def read_entry(key: str) -> ObjectFile | None:
    """The entry `key`, or None if it is missing or corrupt."""
    if (directory := _get_directory()) is None:
        return None
    try:
        content = (directory / key).read_bytes()
    except OSError:
        return None
    checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != _compute_checksum(key, payload):
        _logger.info("the cached kernel %s is corrupt, and is compiled again", directory / key)
        return None
    # Eviction goes by modification time.
    with contextlib.suppress(OSError):
        os.utime(directory / key)
    dependencies, _, code = payload.partition(b"\n")
    return ObjectFile(code, tuple(dependencies.decode().split()))


def write_entry(key: str, entry: ObjectFile) -> None:
    if (directory := _get_directory()) is None:
        return
    payload = " ".join(entry.dependencies).encode() + b"\n" + entry.code
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        _evict_entries(directory)
        with atomic_write(directory / key, sync=False) as file:
            file.write(_compute_checksum(key, payload) + payload)
    except OSError as error:
        _logger.info("a kernel cannot be cached in %s: %s", directory, error)


@functools.cache
def _evict_entries(directory: Path) -> None:
    """Delete the least recently used entries beyond `_MAX_BYTES`. This runs once in each process that writes."""
    statuses = {path: path.stat() for path in directory.iterdir()}
    total_bytes = 0
    for path in sorted(statuses, key=lambda path: statuses[path].st_mtime, reverse=True):
        total_bytes += statuses[path].st_size
        if total_bytes > _MAX_BYTES:
            path.unlink(missing_ok=True)
