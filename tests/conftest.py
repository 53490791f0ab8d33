import json
from dataclasses import dataclass

import pytest

from embedckpt_cli.main import run
from tests import servers

servers.isolate()


def pytest_addoption(parser):
    parser.addoption("--server", choices=servers.KINDS, default="moto", help="The server behind the `bucket` fixture.")


def pytest_configure(config):
    config.addinivalue_line("markers", "bucket: uses the object store that --server names")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "server" in item.fixturenames:
            item.add_marker("bucket")


@pytest.fixture(scope="session")
def server(request):
    """The object store of this session. Once it runs, the environment points at it."""
    with servers.serving(request.config.getoption("--server")) as running, pytest.MonkeyPatch.context() as patch:
        for name, value in running.variables.items():
            patch.setenv(name, value)
        yield running


@pytest.fixture
def bucket(server):
    """The URL of an empty prefix, such as s3://name/prefix."""
    return servers.new_bucket(server)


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
