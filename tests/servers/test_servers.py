"""The test servers themselves."""

import http.client
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.servers import Fault, download, keys, remove, together, upload


def test_folders_go_up_and_come_down(bucket, tmp_path):
    (tmp_path / "up/inner").mkdir(parents=True)
    (tmp_path / "up/inner/a").write_bytes(b"first")
    (tmp_path / "up/b").write_bytes(b"")
    assert keys(bucket) == []
    upload(tmp_path / "up", f"{bucket}/folder")
    assert keys(bucket) == ["folder/b", "folder/inner/a"]
    assert (download(f"{bucket}/folder", tmp_path / "down") / "inner/a").read_bytes() == b"first"
    assert download(f"{bucket}/folder/inner/a", tmp_path / "one").read_bytes() == b"first"
    remove(f"{bucket}/folder/inner")
    assert keys(bucket) == ["folder/b"]


def ask(proxy):
    with closing(http.client.HTTPConnection(proxy.endpoint.removeprefix("http://"))) as connection:
        connection.request("GET", "/no-bucket/no-key")
        response = connection.getresponse()
        return response.status, response.read()


def test_every_endpoint_is_on_loopback():
    for name in ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"):
        assert os.environ[name].startswith("http://127.0.0.1:")
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
    assert not [name for name in os.environ if name.startswith("AWS_CONTAINER")]


def test_the_proxy_fails_from_a_given_request_and_counts(proxy):
    proxy.set(fail_from=2)
    answers = [ask(proxy) for _ in range(3)]
    assert [status == 503 for status, _ in answers] == [False, True, True]
    assert (proxy.requests, proxy.rounds, proxy.bytes_down) == (3, 3, sum(len(body) for _, body in answers))


@pytest.mark.parametrize("fault", [Fault.RESET_BEFORE, Fault.RESET_MIDWAY, Fault.RESET_AFTER], ids=lambda f: f.name)
def test_the_proxy_resets(proxy, fault):
    proxy.set(rule=lambda request: fault)
    with pytest.raises(ConnectionResetError):
        ask(proxy)
    assert (proxy.log[0].status is None) == (fault is Fault.RESET_BEFORE)


def test_the_proxy_holds_many_requests_at_once(proxy):
    proxy.set(rule=together(16))
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(ask, [proxy] * 16))
    assert (proxy.requests, proxy.rounds, proxy.faults) == (16, 1, 0)
