"""Names of generated functions. A name identifies its code in every process, because disk caches store names."""

from __future__ import annotations

import hashlib
from pathlib import Path


def _hash_generator_source() -> str:
    digest = hashlib.sha256()
    kernels = Path(__file__).parents[2]
    for path in sorted([*kernels.glob("cpu/**/*.py"), *kernels.glob("rows/*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


# Computed on import, so that it still describes the loaded code if the package is upgraded while the process runs.
_SOURCE_HASH = _hash_generator_source()


def make_symbol(label: str, *parameters: object) -> str:
    """The name of the function that `label` generates from `parameters`, whose `repr` must be deterministic.

    Any change to the source of the CPU kernels changes every name.
    """
    digest = hashlib.sha256(repr((_SOURCE_HASH, parameters)).encode())
    return f"cntk_layers_{label}_{digest.hexdigest()[:24]}"
