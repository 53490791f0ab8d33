import json
import os
import shlex
import subprocess

import numpy as np

from tests.checkpoints import COMMAND
from tests.paths import ROOT


def test_the_gate_passes_only_a_sound_and_equal_migration(cli, tmp_path):
    (tmp_path / "embedckpt").write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n')
    (tmp_path / "embedckpt").chmod(0o755)

    def gate(*arguments):
        environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        command = [ROOT / "examples" / "ci_gate.sh", *arguments]
        return subprocess.run(command, env=environment, capture_output=True, check=False).returncode

    weights = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)
    np.savez("before.npz", **{"t/parameters": weights})
    cli("convert", "before.npz", "after", "--to", "tf", "--sharding", "mod", "--num-shards", 4)
    assert gate("before.npz", "after") == 0
    for step, values in ((1, weights * np.nan), (2, weights)):
        np.savez(f"{step}.npz", **{"t/parameters": values})
        cli("backup", "create", "backups", f"{step}.npz")
    first = cli("backup", "list", "backups", "--json").json["snapshots"][0]["id"]
    assert gate("1.npz", "backups", "--atol", "0", "--b-snapshot", first, "--b-allow-mixed") == 1
    assert json.loads((tmp_path / "reports" / "verify.json").read_text())["findings"][0]["kind"] == "nan"
    weights[9] += 1
    np.savez("before.npz", **{"t/parameters": weights})
    assert gate("before.npz", "after") == 1
    assert json.loads((tmp_path / "reports" / "diff.json").read_text())["tables"][0]["slots"][0]["first_ids"] == [9]
    max((tmp_path / "after").glob("*.data-*"), key=lambda path: path.stat().st_size).write_bytes(b"")
    assert gate("before.npz", "after") == 3
