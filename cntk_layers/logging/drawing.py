"""`plot`: a model's graph as text and as a picture."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from cntk_layers.extras import require
from cntk_layers.files import atomic_write
from cntk_layers.graph.node import nodes
from cntk_layers.logging.outline import OutlineEntry, build_outline, count_values, get_root

#: Laying out more boxes than this takes minutes, and nobody can read the result.
MAX_BOX_COUNT = 2000
_SUFFIXES = (".svg", ".pdf", ".png", ".dot")
# Filled boxes with dark text, and grey arrows on no background, can be read on light and dark pages alike.
_STYLE = """\
  graph [bgcolor="transparent", ranksep=0.3, nodesep=0.3];
  node [shape=box, style="filled,rounded", color="#808890", fontcolor="#1a1a1a", fontname="Helvetica", fontsize=10];
  edge [color="#808890", arrowsize=0.7];"""
_INPUT_FILL, _LEARNED_FILL, _PLAIN_FILL = "#fdf0c8", "#cfe3f7", "#eceff1"


def _escape_label(line: str) -> str:
    """Graphviz reads backslashes and HTML entities in a label, so both are escaped."""
    return line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def _format_box(entry: OutlineEntry) -> str:
    lines = [f"{entry.path}: {entry.kind}" if entry.path else entry.kind, entry.types]
    if count := count_values(entry.parameters):
        lines.append(f"{count:,} parameters")
    fill = _INPUT_FILL if entry.is_input else _LEARNED_FILL if entry.parameters else _PLAIN_FILL
    label = "\\n".join(map(_escape_label, lines))
    return f'[label="{label}", fillcolor="{fill}"]'


def _to_dot(entries: list[OutlineEntry]) -> str:
    numbers = {entry: index for index, entry in enumerate(entries)}
    lines = ["digraph model {", _STYLE]
    for entry, number in numbers.items():
        lines.append(f"  n{number} {_format_box(entry)};")
        for source in entry.sources:
            is_back_edge = numbers[source] >= number
            edge = (
                f"n{number} -> n{numbers[source]} [dir=back, style=dashed]"
                if is_back_edge
                else f"n{numbers[source]} -> n{number}"
            )
            lines.append(f"  {edge};")
    return "\n".join([*lines, "}\n"])


def _render(entries: list[OutlineEntry], suffix: str) -> bytes:
    dot = _to_dot(entries)
    if suffix == ".dot":
        return dot.encode()
    if len(entries) > MAX_BOX_COUNT:
        raise ValueError(
            f"the picture would have {len(entries):,} boxes, and the limit is {MAX_BOX_COUNT:,}; "
            "plot a part of the model, use a smaller depth, or write a .dot file"
        )
    return require("pygraphviz", "plots").AGraph(string=dot).draw(format=suffix[1:], prog="dot")


class Drawing(str):
    """The text that describes a graph. A notebook shows it as a picture."""

    _steps: list[OutlineEntry]

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        try:
            return {"image/svg+xml": _render(self._steps, ".svg").decode()}
        except (ImportError, ValueError) as error:
            return {"text/plain": f"No picture: {error}\n\n{self}"}


def plot(root: Any, filename: str | os.PathLike[str] | None = None, depth: int = 0) -> Drawing:
    """Describe a graph as text, which a notebook shows as a picture.

    With `filename`, also write the picture as .svg, .pdf or .png, or its Graphviz source as .dot. Blocks, and so
    layers, are single boxes; `depth` opens that many levels of them, and -1 all. Pictures need the `plots` extra.
    """
    lines = [
        f"{node.op_name}({', '.join(operand.uid for operand in node.inputs)}) -> {output.uid};\n"
        for node in nodes(get_root(root))
        for output in node.outputs
    ]
    drawing = Drawing("\n".join(lines))
    drawing._steps = build_outline(root, depth)
    if filename is not None:
        suffix = Path(filename).suffix.lower()
        if suffix not in _SUFFIXES:
            raise ValueError(f"cannot plot to '{filename}': end its name with one of {', '.join(_SUFFIXES)}")
        picture = _render(drawing._steps, suffix)
        with atomic_write(filename) as file:
            file.write(picture)
    return drawing
