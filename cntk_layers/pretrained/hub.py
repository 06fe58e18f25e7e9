"""Locates a model's files, in a directory or on the Hugging Face hub."""

from __future__ import annotations

import os
from pathlib import Path

from cntk_layers.extras import require
from cntk_layers.formats.errors import MissingFileError

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
# About 23 days. With a longer `HF_HUB_ETAG_TIMEOUT`, httpcore2 2.19 raises `OverflowError` when it connects.
_MAX_TIMEOUT_SECONDS = 2_000_000


def locate_model_file(source: str | os.PathLike[str], filename: str, revision: str | None = None) -> Path:
    """Return the path of `filename` in the directory `source`, or else download it from the repository `source`."""
    if Path(source).is_dir():
        if revision is not None:
            raise ValueError(f"revision={revision!r} selects a version on the hub, but '{source}' is a directory")
        if not (path := Path(source, filename)).is_file():
            raise MissingFileError(f"the directory '{source}' has no {filename}")
        return path
    if not isinstance(source, str) or Path(source).exists():
        raise MissingFileError(f"'{source}' is not a directory; pass the one that holds {filename}")
    hub, constants, errors = (require(f"huggingface_hub{x}", "pretrained") for x in ("", ".constants", ".errors"))
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    try:
        return Path(hub.hf_hub_download(source, filename, revision=revision))
    except errors.HFValidationError:
        raise MissingFileError(f"'{source}' is neither a directory nor a name on the hub") from None
    except errors.RemoteEntryNotFoundError:
        raise MissingFileError(f"the hub's model '{source}' has no {filename}") from None
