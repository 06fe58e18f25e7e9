"""The displays of a progress bar: a terminal, a notebook or a log."""

from __future__ import annotations

import html
import shutil
import sys
from typing import Any, ClassVar


class Log:
    """Whole lines of plain text, for output that goes to a pipe or a file."""

    #: Seconds between two redraws.
    interval = 10.0

    def show(self, fraction: float | None, text: str) -> None:
        print(text if fraction is None else f"{fraction:4.0%} {text}", file=sys.stderr, flush=True)

    def close(self) -> None:
        pass


class Terminal(Log):
    """One line that is rewritten in place."""

    interval = 0.1
    _drawn_width: ClassVar[int] = 0

    def show(self, fraction: float | None, text: str) -> None:
        width = shutil.get_terminal_size().columns - 1
        if fraction is not None:
            bar_width = min(30, width - len(text) - 8)
            bar = f"[{'=' * round(fraction * bar_width):{bar_width}}] " if bar_width >= 5 else ""
            text = f"{fraction:4.0%} {bar}{text}"
        print("\r" + text.ljust(Terminal._drawn_width)[:width], end="", file=sys.stderr, flush=True)
        Terminal._drawn_width = min(len(text), width)

    @staticmethod
    def erase() -> None:
        """Clear the line for other output. The bar comes back when it is next drawn."""
        if Terminal._drawn_width:
            print("\r" + " " * Terminal._drawn_width, end="\r", file=sys.stderr, flush=True)
            Terminal._drawn_width = 0

    def close(self) -> None:
        print(file=sys.stderr, flush=True)
        Terminal._drawn_width = 0


class Notebook(Log):
    """One output of a cell, updated in place. It needs no widgets, and takes its colours from the theme."""

    interval = 0.25
    _handle: Any = None
    _last: tuple[float | None, str] = (0, "")

    def show(self, fraction: float | None, text: str) -> None:
        self._last = fraction, text
        value = "" if fraction is None else f' value="{fraction:.3f}"'
        bar = f'<progress{value} style="width: 14em; vertical-align: middle; margin-right: 1em"></progress>'
        label = f'<span style="font-variant-numeric: tabular-nums">{html.escape(text)}</span>'
        bundle = {"text/html": f"<div>{bar}{label}</div>", "text/plain": text}
        if self._handle is None:
            from IPython.display import display

            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)

    def close(self) -> None:
        # A bar without a value would move for ever.
        if self._last[0] is None:
            self.show(1, self._last[1])


def is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def choose_screen() -> Log:
    if is_in_notebook():
        return Notebook()
    return Terminal() if sys.stderr and sys.stderr.isatty() else Log()
