"""Running one test in a folder and in a bucket, and reaching files in either."""

from pathlib import Path

import pytest

from tests import servers

#: Marks a test that is to run once with the fixture `home` in a folder, as usual, and once with it in a bucket.
in_both = pytest.mark.parametrize("home", ["folder", pytest.param("bucket", marks=pytest.mark.bucket)], indirect=True)


def is_url(place):
    return str(place).startswith(("s3://", "gs://"))


def names_below(place):
    """The relative path of every file below a folder or a prefix, and of every folder that is empty."""
    if is_url(place):
        return servers.keys(place)
    leaves = (path for path in Path(place).rglob("*") if path.is_file() or not any(path.iterdir()))
    return sorted(str(path.relative_to(place)) for path in leaves)


def read(place):
    return servers.read(place) if is_url(place) else Path(place).read_bytes()


def write(place, data):
    servers.write(place, bytes(data)) if is_url(place) else Path(place).write_bytes(data)


def remove(place):
    servers.remove(place) if is_url(place) else Path(place).unlink()
