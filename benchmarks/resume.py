"""`convert` killed at 80% and resumed: how much it writes again, on a disk and in a bucket on loopback."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from benchmarks import inputs
from benchmarks.buckets import s3_kind
from benchmarks.harness import Bench, remove, size_of
from tests import servers

_KILLED_AT = 0.8
_SIXTEEN_CORES = ("--num-devices", 4, "--device-kind", "v5p")
_OUTPUTS = {
    "TensorFlow, 16 SparseCores": ("out", "--to", "tf", *_SIXTEEN_CORES),
    "Orbax, 16 SparseCores": ("out", "--to", "orbax", *_SIXTEEN_CORES),
    "store, 16 SparseCores": ("out", "--to", "store", *_SIXTEEN_CORES),
    "npz": ("out.npz",),
}

#: The bytes that the process with this id has written.
Meter = Callable[[int], int]


def run(bench: Bench) -> None:
    source = inputs.checkpoint(bench)
    print(f"\n### Killed at {_KILLED_AT:.0%}, then resumed\n")
    print("| output | in | written before | written again | time of the second run |\n|---|---|--:|--:|--:|")
    folder = bench.folder / "resumed"
    for title, (name, *flags) in _OUTPUTS.items():
        _measure(bench, f"{title} | a folder", source, f"{folder}/{name}", flags, _written, bench.environment)
        remove(folder)
    servers.isolate()
    with servers.serving(s3_kind()) as server, servers.Proxy(server.endpoint) as proxy:
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", **servers.endpoint_variables("s3", proxy.endpoint)}
        for title, (name, *flags) in _OUTPUTS.items():
            root, label = servers.new_bucket(server), f"{title} | {server.kind}"
            _measure(bench, label, source, f"{root}/{name}", flags, lambda _: proxy.bytes_up, environment, proxy.set)
            servers.remove(root)


def _written(pid: int) -> int:
    """All that it passed to the kernel, on Linux. It can be read until the process has been waited for."""
    fields = dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines())
    return int(fields["wchar"])


def _measure(
    bench: Bench,
    label: str,
    source: Path,
    output: str,
    flags: Sequence[object],
    meter: Meter,
    environment: Mapping[str, str],
    reset: Callable[[], None] = lambda: None,
) -> None:
    size, table = size_of(source), ("--source-table", inputs.TABLE)
    command = list(map(str, bench.embedckpt("convert", source, output, *flags, *table, "--resume", "--quiet")))
    reset()
    with subprocess.Popen(command, env=environment) as first:
        while (before := meter(first.pid)) < _KILLED_AT * size:
            if os.waitid(os.P_PID, first.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG):
                raise RuntimeError(f"{' '.join(command)} ended before it could be killed")
            time.sleep(0.005)
        first.kill()
    time.sleep(1)  # for the requests that were on their way
    reset()
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment) as second:
        os.waitid(os.P_PID, second.pid, os.WEXITED | os.WNOWAIT)
        seconds, again = time.perf_counter() - start, meter(second.pid)
    if second.returncode:
        raise RuntimeError(f"{' '.join(command)} exited with {second.returncode}")
    check = bench.embedckpt("diff", source, output, "--a-table", inputs.TABLE, "--tables-only", "--quiet")
    subprocess.run(list(map(str, check)), env=environment, check=True)
    print(f"| {label} | {before / size:.0%} | {again / size:.0%} | {seconds:.1f} s |", flush=True)
