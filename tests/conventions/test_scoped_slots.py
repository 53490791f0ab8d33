"""The names that TensorFlow gives a slot when the optimizer is applied inside a variable scope."""

import pytest

from embedckpt.conventions.tensorflow import name_based
from embedckpt.formats.base import Tensor


@pytest.mark.parametrize(
    ("key", "is_slot"),
    [
        ("dnn/dnn/table/Adagrad", True),
        ("dnn/table/t_0/Adagrad", True),
        ("dnn/table/scope/dnn/table/part_0/Adagrad", True),
        ("dnn/table/other/Adagrad", False),
    ],
)
def test_whose_slot_it_is(key, is_slot):
    (table, *_) = name_based.discover({name: Tensor(name, "float32", (5, 2)) for name in ("dnn/table", key)}).candidates
    assert (table.binding.keys.get("accumulators") == key) == is_slot
