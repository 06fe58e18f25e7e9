"""A model as a table, and the count of its parameters."""

from __future__ import annotations

import html
from typing import Any

from cntk_layers.graph.function import Function, attach_method
from cntk_layers.graph.node import leaves
from cntk_layers.graph.variable import Variable
from cntk_layers.logging.outline import build_outline, count_values, get_root

_HEADINGS = ("", "Layer", "Name", "From", "Output", "Parameters")
_NUMERIC_COLUMNS = (0, 5)
_MAX_HTML_ROW_COUNT = 400


def _format_count(parameters: list[Variable]) -> str:
    count = count_values(parameters)
    return "?" if count is None else f"{count:,}"


class Summary:
    """A table of a model's layers. It prints as text, and shows as HTML in a notebook."""

    def __init__(self, model: Any, depth: int) -> None:
        entries = build_outline(model, depth)
        numbers = {entry: str(index) for index, entry in enumerate(entries, 1)}
        counted: set[Variable] = set()
        #: The cells of each row: number, layer, name, the rows that it reads, output and parameter count.
        self.rows: list[tuple[str, ...]] = []
        for entry in entries:
            own = [parameter for parameter in entry.parameters if parameter not in counted]
            counts = [_format_count(own)] * bool(own) + ["shared"] * (len(own) < len(entry.parameters))
            counted.update(own)
            sources = ", ".join(numbers[source] for source in entry.sources)
            self.rows.append((numbers[entry], entry.kind, entry.path, sources, entry.types, " + ".join(counts)))
        parameters = [leaf for leaf in leaves(get_root(model)) if leaf.is_parameter]
        if count_values(parameters) is None:
            self._footer = f"{len(parameters)} parameter tensors, to be sized when the model is applied to an input."
        else:
            self._footer = f"{_format_count(parameters)} parameters in {len(parameters)} tensors."
        self._footer += " Dynamic axes: # batch, * sequence."

    def __repr__(self) -> str:
        rows = [_HEADINGS, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                cell.rjust(widths[index]) if index in _NUMERIC_COLUMNS else cell.ljust(widths[index])
                for index, cell in enumerate(row)
            ).rstrip()
            for row in rows
        ]
        return "\n".join([*lines, self._footer])

    def _repr_html_(self) -> str:
        rows, half = self.rows, _MAX_HTML_ROW_COUNT // 2
        if len(rows) > _MAX_HTML_ROW_COUNT:
            rows = [*rows[:half], ("...", f"{len(rows) - 2 * half:,} more", "", "", "", ""), *rows[-half:]]
        body = "".join(_format_html_row("td", row) for row in rows)
        # No colours are set, so that the notebook's theme decides.
        table = f"<table><thead>{_format_html_row('th', _HEADINGS)}</thead><tbody>{body}</tbody></table>"
        scrolling = f'<div style="max-height: 36em; overflow: auto; width: fit-content">{table}</div>'
        return f'<div class="tex2jax_ignore mathjax_ignore">{scrolling}<small>{self._footer}</small></div>'


def _format_html_row(tag: str, cells: tuple[str, ...]) -> str:
    sides = ("right" if index in _NUMERIC_COLUMNS else "left" for index in range(len(cells)))
    tagged = (f'<{tag} style="text-align: {next(sides)}">{html.escape(cell)}</{tag}>' for cell in cells)
    return f"<tr>{''.join(tagged)}</tr>"


def summary(model: Any, depth: int = 0) -> Summary:
    """A table of a model's layers, with their output shapes and parameter counts.

    Blocks are opened `depth` levels deep; -1 opens all. In a notebook, a model shows this table by itself.

    >>> C.logging.summary(C.layers.Dense(4, name="hidden")(C.sequence.input_variable(3, name="x")))
       Layer  Name    From  Output      Parameters
    1  Input  x             [#, *] (3)
    2  Dense  hidden  1     [#, *] (4)          16
    16 parameters in 2 tensors. Dynamic axes: # batch, * sequence.
    """
    return Summary(model, depth)


@attach_method
def _repr_html_(self: Function) -> str:
    return summary(self)._repr_html_()


def log_number_of_parameters(model: Function, trace_level: int = 0) -> None:
    """Print how many parameters a model has; with `trace_level` above 0, their shapes too."""
    parameters = model.parameters
    count = count_values(parameters)
    amount = "so far unspecified number of" if count is None else count
    print(f"Training {amount} parameters in {len(parameters)} parameter tensors.")
    if trace_level > 0:
        print()
        for parameter in parameters:
            print(f"\t{parameter.shape}")
