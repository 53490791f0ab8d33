"""The statistics of a table, drawn."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from embedckpt_cli import drawing, text

if TYPE_CHECKING:
    from embedckpt.analysis.statistics import Histogram, TableStats

_MOST_BARS = 16
_BAR_WIDTH = 32


def render(name: str, stats: TableStats, pen: drawing.Pen) -> Iterator[str]:
    trained = "" if stats.trained_rows is None else f", {stats.trained_rows:,} trained"
    yield f"Table {text.name(name)}: {text.count(stats.rows, 'row')}{trained}"
    rows = [
        (
            text.name(slot.name),
            *("-" if value is None else f"{value:.4g}" for value in (slot.min, slot.max, slot.mean)),
            f"{slot.initial_value:.4g}",
            _percent(slot.initial_share),
        )
        for slot in stats.slots
    ]
    yield from text.columns([("slot", "min", "max", "mean", "initial", "rows at it"), *rows], right=range(1, 6))
    yield "  row norms, on a logarithmic scale"
    width = max(len(row[0]) for row in rows)
    for row, slot in zip(rows, stats.slots, strict=True):
        yield f"    {row[0]:<{width}}  {_histogram(slot.row_norms, pen)}"
    if len(stats.shard_rows) > 1:
        noun = "rows" if stats.shard_trained_rows is None else "trained rows"
        yield from _balance(noun, stats.shard_trained_rows or stats.shard_rows, pen)


def _percent(share: float) -> str:
    """Only none is 0%, and only all is 100%."""
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"


def _histogram(norms: Histogram, pen: drawing.Pen) -> str:
    apart = {"zero": norms.zero_rows, "not finite": norms.non_finite_rows}
    notes = ", ".join(f"{number:,} {what}" for what, number in apart.items() if number)
    if not norms.counts:
        return f"{'':>8} {notes}"
    chart = f"{norms.edges[0]:>8.3g} {pen.skyline(norms.counts, 'cyan')} {norms.edges[-1]:.3g}"
    return f"{chart}  ({notes})" if notes else chart


def _balance(noun: str, counts: Sequence[int], pen: drawing.Pen) -> Iterator[str]:
    top = max(counts)
    if not top:
        return
    fullest = f"shard {counts.index(top)} has {top * len(counts) / sum(counts):.2f}x the mean"
    yield f"  {noun} by shard: {min(counts):,} to {top:,}; {fullest}"
    if len(counts) > _MOST_BARS:
        last = f"{len(counts) - 1:,}"
        peaks = drawing.peaks(counts, min(drawing.room(len(last) + 9), 64))
        yield f"    0 {pen.skyline(peaks, 'green')} {last}"
        return
    for shard, number in enumerate(counts):
        yield f"    {shard:>2} {pen.bar(number / top, _BAR_WIDTH, 'green')} {number:>{len(f'{top:,}')},}"
