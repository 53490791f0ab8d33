import numpy as np
import pytest

from embedckpt.common import buffers
from embedckpt.common.dtypes import TABLE_DTYPES, as_bytes, dtype_name, numpy_dtype


@pytest.mark.parametrize("name", [*TABLE_DTYPES, "bool", "int64", "complex64", "float8_e4m3fn", "S5", "U3", "V2"])
def test_names_round_trip(name):
    assert dtype_name(numpy_dtype(name)) == name


def test_types_that_travel_as_others():
    assert [numpy_dtype(name) for name in ("string", "qint32")] == [np.uint8, np.int32]
    assert dtype_name(np.dtype(">f4")) == "float32"


@pytest.mark.parametrize("name", ["object", "O", "f4,f4", "(2,)f4", "flaot32", "(,"])
def test_unknown_and_compound_types_are_refused(name):
    with pytest.raises(TypeError):
        numpy_dtype(name)


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
@pytest.mark.parametrize("name", TABLE_DTYPES)
def test_bytes_are_a_view(name, shape):
    values = np.ones(shape, numpy_dtype(name))
    view = as_bytes(values)
    assert view.tobytes() == values.tobytes()
    view[:] = 0
    assert not values.any()


def test_a_strided_array_has_no_view_as_bytes():
    with pytest.raises(ValueError, match="contiguous"):
        as_bytes(np.zeros((4, 4))[:, :2])


def test_borrowed_memory_is_reused_within_a_role_only():
    first = buffers.borrow("one", (4, 4), np.float32)
    assert (first.shape, first.dtype) == ((4, 4), np.float32)
    assert np.shares_memory(first, buffers.borrow("one", 8))
    assert not np.shares_memory(first, buffers.borrow("other", 8))
    buffers.release()
    assert not np.shares_memory(first, buffers.borrow("one", 8))
