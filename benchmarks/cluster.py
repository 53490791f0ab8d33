"""Resharding a compressed Orbax checkpoint with one and with two Dask workers, of one thread each."""

from __future__ import annotations

from pathlib import Path

from benchmarks.harness import Bench, Job, remove
from tests.clusters import Cluster

_SAVE = Path(__file__).parent / "peers" / "save_sparsecore.py"


def run(bench: Bench) -> None:
    if not bench.jax_python:
        print("\nSkipped the cluster: its source is written by Orbax, which needs --jax-python.")
        return
    source, output = bench.folder / "orbax", bench.folder / "resharded"
    bench.run([bench.jax_python, _SAVE, source, bench.rows, bench.dim, "sharded"])
    command = bench.embedckpt("convert", source, output, "--num-devices", 4, "--device-kind", "v5p")
    command += ["--scratch", bench.folder]
    with Cluster(workers=1) as one, Cluster(workers=2) as two:
        jobs = [
            Job("one worker", [*command, "--scheduler", one.address], [output]),
            Job("two workers", [*command, "--scheduler", two.address], [output]),
            Job("no cluster", command, [output]),
        ]
        results = bench.compare("Compressed Orbax, 32 to 16 SparseCores, on a cluster (the client's RSS)", jobs)
    print(f"\nTwo workers are {results[0].seconds / results[1].seconds:.2f}x as fast as one.")
    remove(source, output)
