import numpy as np
import pytest

from embedckpt.common.errors import RequestError
from embedckpt.layout.placement import sparsecore
from embedckpt.layout.table import Table
from embedckpt.optimizers.csr import decode_csr
from embedckpt.optimizers.gradients import from_lookups, from_rows
from tests.optimizers.batches import CASES, CSR_ARRAYS, packed, recorded


def plain_sums(ids, gradients):
    rows = np.unique(ids)
    sums = np.zeros((len(rows), gradients.shape[1]))
    np.add.at(sums, np.searchsorted(rows, ids), gradients)
    return rows, sums


def assert_holds(batch, rows, sums):
    np.testing.assert_array_equal(batch.rows, rows)
    np.testing.assert_allclose(batch.sums(), sums, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_random_csr_buffers(seed):
    random = np.random.default_rng(seed)
    devices, cores = (int(n) for n in random.choice([1, 2, 4], 2))
    relative, shards = bool(seed % 2), devices * cores
    minibatches = 1 if relative else int(random.integers(1, 4))
    samples, ids = random.integers(3 * shards, size=90), random.integers(5 * shards, size=90)
    gains, activations = random.normal(size=90), random.standard_normal((devices, 3 * cores, 2), np.float32)
    topology = {"devices": devices, "cores": cores, "minibatches": minibatches, "relative": relative}
    arrays = (*packed(samples, ids, gains, per_core=3, **topology), activations)
    expected = plain_sums(ids % shards * 5 + ids // shards, gains[:, None] * activations.reshape(-1, 2)[samples])
    for given in (arrays, map(np.concatenate, arrays)):
        entries = decode_csr(
            *given,
            stack_shape=(5 * shards, 2),
            cores_per_device=cores,
            num_minibatches=minibatches,
            pointers="relative" if relative else "absolute",
        )
        assert_holds(entries.of_stack(), *expected)


def test_buffers_that_fit_two_topologies_are_refused():
    one = np.zeros(1, int)
    arrays = [*map(np.concatenate, packed(one, one, [1], per_core=1, devices=2, cores=1)), np.ones((2, 1))]
    with pytest.raises(RequestError, match="one device or of 2"):
        decode_csr(*arrays, stack_shape=(4, 1), cores_per_device=1)
    assert_holds(decode_csr(*arrays, stack_shape=(4, 1), cores_per_device=1, num_devices=2).of_stack(), [0], [[1]])


def decoded(case):
    return decode_csr(
        *(case[array] for array in CSR_ARRAYS),
        stack_shape=case["linear"].shape,
        cores_per_device=int(case["num_sc_per_device"]),
        num_minibatches=int(case["num_minibatches_per_physical_sparse_core"]),
        pointers="absolute" if case["enable_minibatching"] else "relative",
    )


def stack_of(case):
    tables = [
        Table(key.split("/")[1], *values.shape)
        for key, values in case.items()
        if key.startswith("initial/") and key.endswith("/parameters")
    ]
    groups = {"stack": [table.name for table in tables]}
    return tables, sparsecore(tables, groups, int(case["num_devices"]), int(case["num_sc_per_device"]))


@pytest.mark.parametrize("name", CASES)
def test_jaxs_buffers_and_the_lookups_behind_them_agree(name):
    case = recorded(name)
    tables, placement = stack_of(case)
    found = decoded(case).of_tables(tables, placement)
    for table in tables:
        features = [key[:-5] for key in case if key.endswith("/table") and case[key] == table.name]
        batches = [
            from_lookups(
                *(case[feature + array] for array in ("sample_ids", "row_ids", "activation_gradients", "weights")),
                str(case["combiner"]),
                rows=table.rows,
                dim=table.dim,
            )
            for feature in features
        ]
        rows, sums = np.concatenate([b.rows for b in batches]), np.concatenate([b.sums() for b in batches])
        assert_holds(found[table.name], *plain_sums(rows, sums))


def test_an_id_in_padding_is_named():
    case = recorded("four-devices-stacked")
    device, position = np.unravel_index(decoded(case).positions[-1], case["sorted_token_ids"].shape)
    case["sorted_token_ids"][device, position] = 15  # table a's 150 rows fill 10 of its 16 rows per shard
    with pytest.raises(RequestError, match=rf"sorted_token_ids\[3, {position}\] is in padding"):
        decoded(case).of_tables(*stack_of(case))


@pytest.mark.parametrize("rows", [7, 1 << 40, 1 << 62])
def test_repeats_are_summed_in_order_and_alike_in_every_window(rows):
    random = np.random.default_rng(0)
    ids, gradients = rows - 1 - random.integers(7, size=300), random.standard_normal((300, 3), np.float32)
    batch = from_rows(ids.astype(np.uint64), gradients, rows=rows, dim=3)
    assert batch.rows.tolist() == list(range(rows - 7, rows))
    in_order = np.stack([gradients[ids == row].cumsum(axis=0)[-1] for row in batch.rows])
    np.testing.assert_allclose(batch.sums(), in_order, rtol=1e-7)
    windows = [batch.sums(slice(start, start + 3)) for start in range(0, 12, 3)]
    assert np.concatenate(windows).tobytes() == batch.sums().tobytes()


@pytest.mark.parametrize(("combiner", "gains"), [("sum", [3, 4]), ("mean", [3 / 7, 4 / 7]), ("sqrtn", [0.6, 0.8])])
def test_combiners(combiner, gains):
    batch = from_lookups([2, 0, 2], [5, 8, 6], [[1.0], [1.0], [10.0]], [3, 0, 4], combiner, rows=9, dim=1)
    assert_holds(batch, [5, 6, 8], 10 * np.array([*gains, 0])[:, None])


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_no_lookups(combiner):
    assert from_lookups([], [], np.ones((2, 3)), None, combiner, rows=9, dim=3).sums().shape == (0, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"row_ids": [0, 9]}, r"row_ids\[1\] is out of range"),
        ({"row_ids": np.array([2**64 - 1, 0], np.uint64)}, r"row_ids\[0\] is out of range"),
        ({"row_ids": [0.0, 1.0]}, "row_ids has the wrong type"),
        ({"row_ids": [[0, 1]]}, "row_ids has the wrong shape"),
        ({"sample_ids": [0, -1]}, r"sample_ids\[1\] is out of range"),
        ({"sample_ids": [0]}, "sample_ids has the wrong shape"),
        ({"weights": [1]}, "weights has the wrong shape"),
        ({"weights": [1, np.nan]}, r"weights\[1\] is not finite"),
        ({"activation_gradients": [[1, np.inf]]}, r"activation_gradients\[0, 1\] is not finite"),
        ({"activation_gradients": [[1]]}, "activation_gradients has the wrong shape"),
        ({"combiner": "sqrt"}, 'did you mean "sqrtn"'),
    ],
)
def test_bad_lookups(changes, message):
    good = {"sample_ids": [0, 0], "row_ids": [1, 2], "activation_gradients": [[1.0, 2.0]]}
    with pytest.raises(RequestError, match=message):
        from_lookups(**good | changes, rows=9, dim=2)


@pytest.mark.parametrize(
    ("ids", "gradients", "message"),
    [
        ([-1], [[1.0]], r"row_ids\[0\] is out of range"),
        ([1], [[1.0], [2.0]], "gradients has the wrong shape"),
        ([1, 2], [[1.0], [np.nan]], r"gradients\[1, 0\] is not finite"),
        ([1], [[1j]], "gradients has the wrong type"),
    ],
)
def test_bad_rows(ids, gradients, message):
    with pytest.raises(RequestError, match=message):
        from_rows(ids, gradients, rows=9, dim=1)
