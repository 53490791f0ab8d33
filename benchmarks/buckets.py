"""`convert` from bucket to bucket on loopback, with and without 50 ms added to every request."""

from __future__ import annotations

import os
import shutil
from dataclasses import replace
from pathlib import Path

from benchmarks import inputs
from benchmarks.harness import Bench, Job, remove, size_of
from tests import servers

_DELAY = 0.05
_SAVE = Path(__file__).parent / "peers" / "save_sparsecore.py"
_SIXTEEN_CORES = ("--num-devices", 4, "--device-kind", "v5p")


def s3_kind() -> str:
    return "seaweedfs" if os.environ.get("WEED") or shutil.which("weed") else "moto"


def run(bench: Bench) -> None:
    servers.isolate()
    with servers.serving(s3_kind()) as server, servers.Proxy(server.endpoint) as proxy:
        own = {name: bench.environment[name] for name in ("JAX_PLATFORMS", "PYTHONDONTWRITEBYTECODE")}
        bench = replace(bench, environment={**os.environ, **own, **servers.endpoint_variables("s3", proxy.endpoint)})
        plain, orbax = inputs.checkpoint(bench), bench.folder / "orbax"
        _measure(bench, server, proxy, "Plain TensorFlow", plain, "--source-table", inputs.TABLE)
        if bench.jax_python:
            bench.run([bench.jax_python, _SAVE, orbax, bench.rows, bench.dim, "sharded"])
        else:
            cores = ("--num-devices", 8, "--device-kind", "v5p")
            bench.run(bench.embedckpt("convert", plain, orbax, "--to", "orbax", "--source-table", inputs.TABLE, *cores))
        _measure(bench, server, proxy, f"Orbax of 32 SparseCores{', compressed,' * bool(bench.jax_python)}", orbax)
        remove(orbax)


def _measure(bench: Bench, server: servers.Server, proxy: servers.Proxy, title: str, folder: Path, *flags: str) -> None:
    root = servers.new_bucket(server)
    source, output = servers.upload(folder, f"{root}/source"), f"{root}/output"
    command = bench.embedckpt("convert", source, output, *flags, *_SIXTEEN_CORES, "--scratch", bench.folder)

    def job(label: str, delay: float) -> Job:
        return Job(label, command, prepare=lambda: (servers.remove(output), proxy.set(delay=delay)))

    jobs = [job("no delay", 0), job(f"{_DELAY * 1000:.0f} ms per request", _DELAY)]
    bench.compare(f"{title} to 16 SparseCores, bucket to bucket ({server.kind})", jobs)
    writes = sum(request.is_write for request in proxy.log)
    print(
        f"\nIt read {proxy.bytes_down / size_of(folder):.3f}x the source's {size_of(folder):,} bytes, "
        f"in {proxy.requests - writes:,} requests, and wrote in {writes:,}."
    )
    servers.remove(root)
