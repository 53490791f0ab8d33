"""Small charts in text, in block characters or, where the terminal has none, in ASCII."""

from __future__ import annotations

import math
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import click


@dataclass(frozen=True, slots=True)
class Pen:
    """Colours are dropped as the text is printed, unless it goes to a terminal."""

    #: Nothing, and then ever more.
    levels: str
    #: Ever wider parts of one cell of a bar.
    widths: str
    edge: str
    coloured: bool = True

    @classmethod
    def for_stdout(cls) -> Pen:
        coloured = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        try:
            "·▁▏│".encode(sys.stdout.encoding or "ascii")
        except (UnicodeError, LookupError):
            return cls("_.:-=+*#@", "#", "|", coloured)
        return cls("·▁▂▃▄▅▆▇█", "▏▎▍▌▋▊▉█", "│", coloured)

    def paint(self, text: str, colour: str) -> str:
        return click.style(text, fg=colour) if self.coloured and text else text

    def skyline(self, counts: Sequence[float], colour: str) -> str:
        """One character per count, the highest for the largest. Only a count of 0 looks empty."""
        top, steps = max(counts, default=0) or 1, len(self.levels) - 1
        cells = (self.levels[math.ceil(count / top * steps)] for count in counts)
        inside = "".join(self.paint(cell, "bright_black" if cell == self.levels[0] else colour) for cell in cells)
        return f"{self.edge}{inside}{self.edge}"

    def bar(self, share: float, width: int, colour: str) -> str:
        """A bar that fills this share of `width` cells."""
        whole, part = divmod(math.ceil(share * width * len(self.widths)), len(self.widths))
        filled = self.widths[-1] * whole + (self.widths[part - 1] if part else "")
        return f"{self.edge}{self.paint(filled, colour)}{' ' * (width - len(filled))}{self.edge}"


def room(taken: int) -> int:
    """The cells that are left on a line of the terminal."""
    return max(shutil.get_terminal_size((100, 24)).columns - taken, 8)


def peaks(counts: Sequence[int], most: int) -> list[int]:
    """The greatest of each run of equally many counts, so that at most `most` are left."""
    size = math.ceil(len(counts) / most) or 1
    return [max(counts[start : start + size]) for start in range(0, len(counts), size)]


def ids(first: Sequence[int], count: int) -> str:
    """The first of `count` ids."""
    return ", ".join(map(str, first)) + ", ..." * (count > len(first))
