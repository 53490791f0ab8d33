import json
from dataclasses import dataclass

import pytest

from embedckpt_cli.main import run


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Run a command in this process, in an empty folder, and require its exit code (0 unless `code` says)."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EMBEDCKPT_TRACEBACK", "1")

    def call(*arguments, code=0):
        capsys.readouterr()
        found = run([str(argument) for argument in arguments])
        outcome = Outcome(found, *capsys.readouterr())
        assert found == code, outcome
        return outcome

    return call
