"""Checkpoint files: a model file, and a `.ckp` file with the training state.

Two files cannot be replaced atomically. So both store one random id, and the new `.ckp` is staged under another name
before the model is replaced. That replacement commits the checkpoint; the next writer completes an interrupted rename.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cntk_layers.files import atomic_write, remove_drafts
from cntk_layers.formats.dictionary import dump_dictionary, read_dictionary, write_dictionary
from cntk_layers.formats.errors import FileFormatError, create_format_error
from cntk_layers.formats.models import encode_model, prepare_restore
from cntk_layers.graph.function import Function
from cntk_layers.runtime.interrupts import DeferredSignals

_ID_KEY = "checkpoint_mark"


class LoadedCheckpoint(NamedTuple):
    restore_model: Callable[[], None]
    #: The contents of the `.ckp` file.
    state: dict[str, Any]


def get_state_path(path: Path) -> Path:
    return Path(f"{path}.ckp")


def _get_staged_state_path(path: Path) -> Path:
    return Path(f"{path}.ckp.next")


def write_checkpoint(path: Path, model: Function, state: Mapping[str, Any]) -> None:
    """If this fails or the process is killed, `read_checkpoint` returns the old checkpoint or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _resolve_staged_state(path)
    id_entry, staged_path = {_ID_KEY: secrets.token_hex(16)}, _get_staged_state_path(path)
    for target in (path, staged_path):
        remove_drafts(target)
    dictionary = encode_model(model)
    try:
        write_dictionary(staged_path, {**state, **id_entry})
        with contextlib.ExitStack() as commit_scope:
            with atomic_write(path) as file:
                dump_dictionary({**dictionary, **id_entry}, file)
                commit_scope.enter_context(DeferredSignals())
            os.replace(staged_path, get_state_path(path))
    except BaseException:
        with contextlib.suppress(OSError):
            _resolve_staged_state(path)
        raise


def _resolve_staged_state(path: Path) -> None:
    """Rename a staged `.ckp` if its model was written, and otherwise delete it."""
    staged_path = _get_staged_state_path(path)
    if staged_path.exists():
        if (checkpoint_id := _read_checkpoint_id(staged_path)) and checkpoint_id == _read_checkpoint_id(path):
            os.replace(staged_path, get_state_path(path))
        else:
            staged_path.unlink()


def _read_checkpoint_id(path: Path) -> str | None:
    try:
        return read_dictionary(path).get(_ID_KEY)
    except (FileNotFoundError, FileFormatError):
        return None


def read_checkpoint(path: Path, model: Function) -> LoadedCheckpoint:
    """Read and validate a checkpoint. `model` is unchanged."""
    dictionary, state = read_dictionary(path), None
    restore_model = prepare_restore(model, path, dictionary)
    # Several workers may be reading, so a reader never renames files.
    with contextlib.suppress(FileNotFoundError, FileFormatError):
        state = read_dictionary(_get_staged_state_path(path))
    if state is None or state.get(_ID_KEY) != dictionary.get(_ID_KEY):
        state = read_dictionary(get_state_path(path))
    if state.get(_ID_KEY) != dictionary.get(_ID_KEY):
        raise create_format_error(
            path, f"it was not saved together with '{get_state_path(path)}'; restore the two files of one pair"
        )
    return LoadedCheckpoint(restore_model, state)


def has_checkpoint(path: Path) -> bool:
    return path.is_file() and (get_state_path(path).is_file() or _get_staged_state_path(path).is_file())


def find_last_numbered_checkpoint(path: Path) -> Path | None:
    """Return the checkpoint whose name is `path` followed by the highest index."""
    pattern = re.compile(re.escape(path.name) + "([0-9]+)")
    siblings = path.parent.iterdir() if path.parent.is_dir() else ()
    path_of_index = {
        int(match[1]): file for file in siblings if (match := pattern.fullmatch(file.name)) and has_checkpoint(file)
    }
    return path_of_index[max(path_of_index)] if path_of_index else None
