"""The checkpoints that the benchmarks read: one FTRL table of random values, written window by window."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness import Bench
from embedckpt.common.ranges import split
from embedckpt.formats import bundle
from embedckpt.formats.base import Contents, Tensor
from embedckpt.storage.location import Location

TABLE = "item"
KEYS = (TABLE, f"{TABLE}/Ftrl", f"{TABLE}/Ftrl_1")

_WINDOW_ROWS = 1 << 16

#: Called with the ids of a window and its values, which it may change.
Edit = Callable[[range, NDArray[np.float32]], None]


def write_checkpoint(folder: Path, rows: int, dim: int, edit: Edit | None = None, step: int = 1) -> Path:
    """An unpartitioned name-based TensorFlow checkpoint. The same arguments give the same values."""
    contents = Contents("tf", tuple(Tensor(key, "float32", (rows, dim)) for key in KEYS), step)
    rng = np.random.default_rng(0)
    with bundle.open_writer(Location(str(folder)), contents, overwrite=False) as writer:
        for key in KEYS:
            for ids in split(range(rows), _WINDOW_ROWS):
                values = rng.random((len(ids), dim), np.float32)
                values += np.float32(0.1 if key == KEYS[1] else -0.5)
                if edit:
                    edit(ids, values)
                writer.write(key, ids.start * dim, values)
        writer.publish()
    return folder


def checkpoint(bench: Bench) -> Path:
    """The checkpoint that all benchmarks share. Do not change or remove it."""
    folder = bench.folder / f"checkpoint-{bench.rows}x{bench.dim}"
    return folder if folder.exists() else write_checkpoint(folder, bench.rows, bench.dim)


def layout(bench: Bench, rows: int | None = None) -> Path:
    """A layout file for that table, with no placement."""
    path = bench.folder / f"layout-{rows or bench.rows}.toml"
    path.write_text(
        f'[[tables]]\nname = "{TABLE}"\nrows = {rows or bench.rows}\ndim = {bench.dim}\noptimizer = "ftrl"\n'
        "hyperparameters = { learning_rate = 0.1, learning_rate_power = -0.5, l1 = 0.0, l2 = 0.0, beta = 0.0 }\n"
    )
    return path
