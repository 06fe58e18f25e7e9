"""Makes the map file that `ImageDeserializer` reads."""

from __future__ import annotations

import os
import re
from pathlib import Path

from cntk_layers.files import atomic_write

_SUFFIXES = {".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


def write_image_map(filename: str | os.PathLike[str], folder: str | os.PathLike[str]) -> list[str]:
    """Write the map file that `ImageDeserializer` reads, for a directory with one subdirectory for each class.

    Args:
        filename: The output path. Images below its directory are written relative to it, so that both can be moved
            together.
        folder: The root directory of the images. Hidden files and directories are omitted.

    Returns:
        The class names, sorted. A class's label is its index in this list.
    """
    root, map_directory = Path(folder).absolute(), Path(filename).absolute().parent
    classes = sorted(
        path.name for path in root.iterdir() if path.is_dir() and not path.name.startswith((".", "__MACOSX"))
    )
    lines = []
    for label, name in enumerate(classes):
        for path in sorted((root / name).rglob("*")):
            is_hidden = any(part.startswith(".") for part in path.relative_to(root).parts)
            if path.suffix.lower() in _SUFFIXES and not is_hidden and path.is_file():
                text = (
                    f".../{path.relative_to(map_directory).as_posix()}"
                    if path.is_relative_to(map_directory)
                    else str(path)
                )
                if re.search(r"[\t\r\n]|@[/\\]", text):
                    raise ValueError(f"a map cannot hold a path with a tab, a line break or '@/'; rename {str(path)!r}")
                lines.append(f"{text}\t{label}\n")
    if not lines:
        raise ValueError(
            f"found no images in the subdirectories of {folder}; expected paths such as {folder}/cat/1.jpg"
        )
    with atomic_write(filename) as file:
        file.write("".join(lines).encode("utf-8", "surrogateescape"))
    return classes
