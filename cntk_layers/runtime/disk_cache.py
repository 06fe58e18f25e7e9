"""Keeps compiled programs on disk, for each user."""

from __future__ import annotations

import functools
import hashlib
import os
from pathlib import Path

import jax
from jax._src import compilation_cache
from jax._src.lru_cache import LRUCache

_MAX_BYTES = 2**30
_MIN_COMPILE_SECONDS = 0.1
_DIGEST_SIZE = hashlib.sha256().digest_size
# Distinguishes these entries from JAX's own format, which may be in the same directory.
_KEY_SUFFIX = "-sha256"


class _ChecksummedCache(LRUCache):
    """Prefixes each entry with its SHA-256 digest. JAX would run a corrupt entry, and never replace a truncated one."""

    def get(self, key: str) -> bytes | None:
        entry = super().get(key + _KEY_SUFFIX)
        if entry is None:
            return None
        digest, value = entry[:_DIGEST_SIZE], entry[_DIGEST_SIZE:]
        if digest == hashlib.sha256(value).digest():
            return value
        Path(self.path, f"{key}{_KEY_SUFFIX}-cache").unlink(missing_ok=True)
        return None

    def put(self, key: str, value: bytes) -> None:
        super().put(key + _KEY_SUFFIX, hashlib.sha256(value).digest() + value)


@functools.cache
def use_disk_cache() -> None:
    """Point JAX's compilation cache at our directory, unless the program has chosen one.

    `CNTK_LAYERS_CACHE` names another directory, or turns the cache off if it is empty.
    """
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cntk_layers")
    directory = os.environ.get("CNTK_LAYERS_CACHE", str(default))
    if not directory or jax.config.values["jax_compilation_cache_dir"]:
        return
    try:
        os.makedirs(directory, mode=0o700, exist_ok=True)
        status = os.stat(directory)
    except OSError:
        return
    # The cache holds machine code, so nobody else may be able to write to it.
    is_private = not hasattr(os, "getuid") or (status.st_uid == os.getuid() and not status.st_mode & 0o022)
    if is_private and os.access(directory, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", directory)
        jax.config.update("jax_compilation_cache_max_size", _MAX_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _MIN_COMPILE_SECONDS)
        # JAX has no public way to supply a cache implementation.
        compilation_cache._cache = _ChecksummedCache(directory, max_size=_MAX_BYTES)
