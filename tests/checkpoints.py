"""The TensorFlow fixtures, and ways to make and compare small checkpoints."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests import servers
from tests.paths import TENSORFLOW

#: The command, for tests that need a process of its own.
COMMAND = [sys.executable, "-m", "embedckpt_cli"]


@dataclass(frozen=True)
class Case:
    name: str

    @property
    def folder(self):
        return TENSORFLOW / self.name

    @property
    def facts(self):
        return json.loads((self.folder / "case.json").read_text())

    @property
    def path(self):
        return self.folder / self.facts["path"]

    @property
    def config(self):
        config = self.folder / "config.pbtxt"
        return config if config.exists() else None

    @property
    def source_flags(self):
        """What a command needs to be told to read it."""
        return ["--source-layout", self.config] if self.config else []

    @property
    def expected(self):
        return dict(np.load(self.folder / "expected.npz"))


FOUR = Case("tf1-four-optimizers")
PLAIN_CASES = [
    Case(name)
    for name in (
        *("tf1-four-optimizers", "tf1-tpu-embedding", "tf1-mod-sharded", "tf1-dense-slots", "tf1-grad-accum"),
        *("bfloat16", "tf2-mid-level", "tf2-max-shard-size", "saved-model"),
    )
]


def tables_in(path):
    """The `<table>/<slot>` arrays of one of our npz files, bfloat16 widened to float32."""
    with np.load(path) as file:
        arrays = {key: file[key] for key in file.files if not key.startswith("__")}
    return {
        key: (values.view("<u2").astype("<u4") << 16).view("<f4") if values.dtype == "V2" else values
        for key, values in arrays.items()
    }


def assert_same_bits(found, expected):
    assert sorted(found) == sorted(expected)
    for key, values in expected.items():
        assert (found[key].dtype, found[key].shape) == (values.dtype, values.shape), key
        assert found[key].tobytes() == values.tobytes(), key


def random_bits(rng, *shape):
    """float32 of every kind: NaNs with payloads, infinities, denormals."""
    return rng.integers(0, 2**32, shape, np.uint32).view(np.float32)


def files_below(folder):
    if str(folder).startswith(("s3://", "gs://")):
        return {key: servers.read(f"{folder}/{key}") for key in servers.keys(folder)}
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def run_process(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False, **options)
