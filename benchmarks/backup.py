"""Snapshots of a checkpoint in which 1% of the rows change each time, beside restic's if it is installed."""

from __future__ import annotations

import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import embedckpt
from benchmarks import inputs
from benchmarks.harness import Bench, Job, remove, size_of

SNAPSHOTS = 30


def _train(bench: Bench, folder: Path, steps: int) -> None:
    """Write the checkpoint as it is after so many steps, each of which changes a random 1% of the rows."""

    def edit(ids: range, values: NDArray[np.float32]) -> None:
        for step in range(steps):
            values[np.random.default_rng([step, ids.start]).choice(len(ids), len(ids) // 100, replace=False)] += 1

    remove(folder)
    inputs.write_checkpoint(folder, bench.rows, bench.dim, edit)


def run(bench: Bench) -> None:
    home = bench.folder / "backup"
    remove(home)
    home.mkdir()
    bench = replace(bench, environment={**bench.environment, "RESTIC_PASSWORD": "benchmark"})
    try:
        _measure(bench, home)
    finally:
        remove(home, bench.folder / "copy")


def _measure(bench: Bench, home: Path) -> None:
    source, ours, theirs, output = home / "source", home / "ours", home / "restic", home / "output"
    restic = ["restic", "--repo", theirs, "--no-cache", "--quiet"] if shutil.which("restic") else []
    create = bench.embedckpt("backup", "create", ours, source)
    _train(bench, source, 0)
    size = size_of(source)

    jobs = [bench.copy(source), Job("`backup create`", create, [ours])]
    if restic:
        jobs.append(Job("`restic backup`", [*restic, "backup", source], [theirs], lambda: bench.run([*restic, "init"])))
    bench.compare("The first snapshot", jobs, repeats=1)
    remove(bench.folder / "copy")

    steps, sizes, their_size = count(1), [], size_of(theirs) if restic else 0

    def advance() -> None:
        _train(bench, source, next(steps))
        sizes.append(size_of(ours))

    jobs = [Job("`backup create`", create, prepare=advance)]
    jobs += [Job("`restic backup`", [*restic, "backup", source])] if restic else []
    bench.compare("A snapshot with 1% of the rows changed", jobs)
    their_share = (size_of(theirs) - their_size) / bench.repeats / size if restic else None
    remove(theirs)
    while len(sizes) < SNAPSHOTS:
        advance()
        bench.run(create)
    shares = np.diff([*sizes, size_of(ours)]) / size
    print(f"\nEach of {len(shares)} snapshots added {shares.min():.2%} to {shares.max():.2%} of the checkpoint's size.")
    if their_share is not None:
        print(f"Each of restic's added {their_share:.0%} on average.")

    first = embedckpt.backup_list(ours).snapshots[0].id
    restore = bench.embedckpt("backup", "restore", ours, output)
    jobs = [
        Job("`backup restore`, the first snapshot", [*restore, "--snapshot", first], [output]),
        Job(f"`backup restore`, {len(shares)} snapshots later", restore, [output]),
    ]
    bench.compare("Restoring", jobs)
    bench.run(bench.embedckpt("diff", source, output))
    remove(output)
    bench.compare(
        "Pruning", [Job("`backup prune --keep-last 1`", bench.embedckpt("backup", "prune", ours, "--keep-last", 1))], 1
    )
    print(f"\nThe repository is then {size_of(ours) / size:.1%} of the checkpoint's size.")
