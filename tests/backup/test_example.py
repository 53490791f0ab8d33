import os
import subprocess
import sys
from pathlib import Path

from tests.backup.helpers import restored
from tests.checkpoints import FOUR, assert_same_bits
from tests.paths import ROOT


def test_the_cron_script_is_silent_until_it_fails(cli):
    def run(source):
        environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        command = [ROOT / "examples" / "cron_backup.sh", "repo", source, "ranker"]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    cli("convert", FOUR.path, "serving.npz", "--weights-only", *FOUR.source_flags)
    done = run("serving.npz")
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
    assert_same_bits(restored("ranker"), {k: v for k, v in FOUR.expected.items() if k.endswith("/parameters")})
    done = run("absent")
    assert (done.returncode, "absent" in done.stderr) == (2, True)
