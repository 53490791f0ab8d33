import numpy as np
import pytest

from embedckpt.common.errors import RequestError
from embedckpt.optimizers.accumulator import RowSums, Tally, add_dense, reduced
from embedckpt.optimizers.gradients import from_rows


def sparse(gradient):
    return RowSums.of(from_rows(list(gradient), np.float32([*gradient.values()])[:, None], rows=9, dim=1))


def test_the_tally():
    tally = Tally().applied(0).applied(5).applied(0)
    assert (tally, tally.can_take(3), tally.can_take(4)) == (Tally(0, 3), True, False)
    assert tally.taken().applied(0) == Tally(1, 0)
    assert tally.at_step(7).applied(6).at_step(2).applied(2) == Tally(2, 4)
    with pytest.raises(RequestError, match="1 or more"):
        tally.can_take(0)


@pytest.mark.parametrize(("reduction", "expected"), [("mean", [3, 5]), ("sum", [9, 15])])
def test_dense(reduction, expected):
    held = None
    for gradient in ([1, 2], [3, 4], [5, 9]):
        held = add_dense(held, np.float32([gradient]))
    assert reduced(held, 3, reduction).tolist() == [expected]


@pytest.mark.parametrize(("reduction", "expected"), [("mean", [1, 2, 8]), ("sum", [1, 6, 8])])
def test_a_sparse_mean_counts_each_row_apart(reduction, expected):
    held = sparse({0: 1, 2: 2}).plus(sparse({4: 8, 2: 4})).plus(sparse({2: 0}))
    assert (held.rows.tolist(), held.reduced(reduction).ravel().tolist()) == ([0, 2, 4], expected)


def test_a_repeated_id_counts_once():
    held = RowSums.of(from_rows([3, 3], [[1.0], [2.0]], rows=9, dim=1))
    assert held.reduced("mean").tolist() == [[3]]


def test_windows_add_up_to_the_whole():
    one, other = sparse({0: 1, 2: 2, 8: 3}), sparse({2: 4, 3: 8})
    parts = [one.between(start, start + 2).plus(other.between(start, start + 2)) for start in range(0, 10, 2)]
    assert np.concatenate([part.reduced("mean") for part in parts]).ravel().tolist() == [1, 3, 8, 3]


def test_refusals():
    huge = np.float32([[0, 3e38]])
    with pytest.raises(RequestError, match="row 70, column 1 is not finite"):
        add_dense(huge, huge, first_row=70)
    with pytest.raises(RequestError, match=r"gradient\[70, 0\] is not finite"):
        add_dense(None, np.float32([[np.nan]]), first_row=70)
    with pytest.raises(RequestError, match="wrong shape"):
        add_dense(huge, huge[:, :1])
    with pytest.raises(RequestError, match="row 5, column 0 is not finite"):
        sparse({5: 3e38}).plus(sparse({5: 3e38}))
    with pytest.raises(RequestError, match="wrong shape"):
        sparse({5: 1}).plus(RowSums.of(from_rows([0], huge, rows=9, dim=2)))
    with pytest.raises(RequestError, match="unknown reduction"):
        reduced(huge, 1, "max")
