"""`convert`: Orbax from 32 to 16 cores beside the official converter, and plain TensorFlow to SparseCore."""

from __future__ import annotations

from pathlib import Path

from benchmarks import inputs
from benchmarks.harness import Bench, Job, remove

_SAVE = Path(__file__).parent / "peers" / "save_sparsecore.py"
_OFFICIAL = "jax_tpu_embedding.sparsecore.lib.flax.nnx.offline_converter"
_SIXTEEN_CORES = ("--num-devices", 4, "--device-kind", "v5p")


def run(bench: Bench) -> None:
    _tensorflow(bench)
    if bench.jax_python is None:
        print("\nThe Orbax benchmarks are left out: their sources are made with --jax-python.")
        return
    _orbax(bench, bench.jax_python, "sharded", "a chunk per device")
    _orbax(bench, bench.jax_python, "whole", "one chunk per array")


def _tensorflow(bench: Bench) -> None:
    source, output = inputs.checkpoint(bench), bench.folder / "converted"
    command = bench.embedckpt("convert", source, output, "--source-table", inputs.TABLE, *_SIXTEEN_CORES)
    jobs = [bench.copy(source), Job("`embedckpt convert`", command, [output])]
    bench.compare("Plain TensorFlow to 16 SparseCores", jobs)
    remove(*(path for job in jobs for path in job.outputs))


def _orbax(bench: Bench, python: str, chunking: str, title: str) -> None:
    source, ours, theirs = (bench.folder / name for name in ("orbax", "ours", "theirs"))
    bench.run([python, _SAVE, source, bench.rows, bench.dim, chunking])
    official = [python, "-m", _OFFICIAL, f"--input_checkpoint={source}", f"--output_checkpoint={theirs}"]
    command = bench.embedckpt("convert", source, ours, *_SIXTEEN_CORES, "--scratch", bench.folder)
    jobs = [
        Job("`embedckpt convert`", command, [ours]),
        Job("the official converter", [*official, "--target_num_devices=4", "--target_device_kind=TPU_v5"], [theirs]),
    ]
    bench.compare(f"Orbax from 32 to 16 SparseCores, {title}", jobs)
    bench.run(bench.embedckpt("diff", ours, theirs, "--tables-only", "--scratch", bench.folder))
    remove(source, ours, theirs)
