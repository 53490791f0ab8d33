"""`load` and `retrieve` beside `cp` and TensorFlow; many shards; many tables."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import inputs
from benchmarks.harness import Bench, Job, remove, size_of

_PEER = Path(__file__).parent / "peers" / "tensorflow_reshard.py"


def load_job(bench: Bench, source: Path, store: Path, layout: Path, shards: int) -> Job:
    configure = bench.embedckpt("configure", store, "--layout", layout, "--sharding", "mod", "--num-shards", shards)
    label = f"`load`, {shards:,} mod shards"
    return Job(label, bench.embedckpt("load", store, source), [store], partial(bench.run, configure))


def run(bench: Bench) -> None:
    source, store, output = inputs.checkpoint(bench), bench.folder / "store", bench.folder / "output"
    jobs = [bench.copy(source)]
    for shards in (16, 1024):
        jobs.append(load_job(bench, source, store, inputs.layout(bench), shards))
        jobs.append(
            Job(f"`retrieve --to tf`, {shards:,} mod shards", bench.embedckpt("retrieve", store, output), [output])
        )
    for to in ("npz", "hdf5"):
        jobs.append(
            Job(f"`retrieve --to {to}`, the same", bench.embedckpt("retrieve", store, output, "--to", to), [output])
        )
    if bench.tensorflow_python:
        command = [bench.tensorflow_python, _PEER, source, output, 16]
        jobs.append(Job("TensorFlow: restore, shard for 16, save, fsync", command, [output]))
    bench.compare(f"Load and retrieve {size_of(source) / 1e9:.2f} GB", jobs)
    remove(store, output, *jobs[0].outputs)
    _many_tables(bench, store, output)


def _many_tables(bench: Bench, store: Path, output: Path, count: int = 1000) -> None:
    rng, source, layout = np.random.default_rng(0), bench.folder / "tables", bench.folder / "tables.toml"
    slots = ("parameters", "accumulators", "linears")
    arrays = {f"t{number}/{slot}": rng.random((1000, 16), np.float32) for number in range(count) for slot in slots}
    np.savez(bench.folder / "tables.npz", allow_pickle=False, **arrays)
    bench.run(bench.embedckpt("convert", bench.folder / "tables.npz", source, "--to", "tf"))
    table = '[[tables]]\nname = "t{}"\nrows = 1000\ndim = 16\noptimizer = "ftrl"\n'
    layout.write_text("".join(map(table.format, range(count))))
    jobs = [
        bench.copy(source),
        load_job(bench, source, store, layout, 16),
        Job("`retrieve --to tf`", bench.embedckpt("retrieve", store, output), [output]),
    ]
    bench.compare(f"{count:,} FTRL tables of 1,000 x 16", jobs)
    remove(store, output, source, layout, bench.folder / "tables.npz", *jobs[0].outputs)
