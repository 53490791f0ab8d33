import random

import pytest

from embedckpt.common.errors import RequestError
from embedckpt.common.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("512MiB", 2**29),
        (" 512 mib ", 2**29),
        ("2GB", 2 * 10**9),
        ("1.5G", 3 * 2**29),
        ("1Gi", 2**30),
        ("4.1MB", 4_100_000),
        ("1_000", 1000),
        ("7b", 7),
        (str(2**53 + 1), 2**53 + 1),
        (12, 12),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "MiB", "-1G", "1,5G", "1iB", "2 bananas", "9" * 400])
def test_other_text_is_refused(text):
    with pytest.raises(RequestError, match="is not a size"):
        parse_size(text)


def test_a_formatted_size_reads_back_closely():
    rng = random.Random(0)
    for _ in range(500):
        size = rng.getrandbits(rng.randint(1, 49))
        assert parse_size(format_size(size)) == pytest.approx(size, rel=0.006)
