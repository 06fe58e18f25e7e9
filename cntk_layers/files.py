"""Writes files so that a crash leaves either the old one or the whole new one."""

from __future__ import annotations

import contextlib
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str], *, sync: bool = True) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` if the block ends without an error.

    Without `sync`, it does not wait for the disk, so a power failure can corrupt the file.
    """
    target = Path(os.path.realpath(path))
    draft = target.with_name(_draft_name(target.name[:100], secrets.token_hex(4)))
    try:
        with open(draft, "xb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        if error.filename not in (None, str(draft)) or error.errno is None:
            raise
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(path: str | os.PathLike[str]) -> None:
    """Delete what killed writers of `path` left behind. Nobody else may be writing it now."""
    target = Path(os.path.realpath(path))
    for draft in target.parent.glob(_draft_name(glob.escape(target.name[:100]), "[0-9a-f]" * 8)):
        draft.unlink(missing_ok=True)


def _draft_name(name: str, token: str) -> str:
    return f".{name}.{token}.tmp"
