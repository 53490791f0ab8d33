import numpy as np
import pytest
import tensorstore as ts

from embedckpt.common.errors import ConflictError, DamagedDataError
from embedckpt.storage.kvstore import move_into_ocdbt, ocdbt_spec, ocdbt_values, pin_files, read_range
from embedckpt.storage.location import Location


def database(path, values=(), **config):
    store = ts.KvStore.open({**ocdbt_spec(Location(str(path))), "config": config}).result()
    with ts.Transaction(atomic=True) as transaction:
        for key in values:
            store.with_transaction(transaction)[key] = values[key]
    return store


def listed(path):
    folder = Location(str(path))
    return ocdbt_values(folder, pin_files(folder))


def everything(path):
    return {key: read_range(value, 0, value.size) for key, value in listed(path).items()}


def test_reads_a_deep_tree_that_points_into_other_databases(tmp_path):
    rng = np.random.default_rng(0)
    context, expected = ts.Context(), {}
    spec = {**ocdbt_spec(Location(str(tmp_path))), "config": {"max_decoded_node_bytes": 400}}
    root = ts.KvStore.open(spec, context=context).result()
    with ts.Transaction(atomic=True) as transaction:
        for part in ("process_0", "odd: %41 \u00e9"):
            values = {f"array.{part}.{i % 7}/c/{i}": rng.bytes(rng.integers(200)) for i in range(300)}
            database(tmp_path / part, values, max_decoded_node_bytes=400)
            assert everything(tmp_path / part) == values
            source = ts.KvStore.open(ocdbt_spec(Location(str(tmp_path / part))), context=context).result()
            source.experimental_copy_range_to(root.with_transaction(transaction)).result()
            expected |= values
    assert ts.ocdbt.dump(root.base).result()["versions"][-1]["root_height"] > 1
    assert everything(tmp_path) == expected


def test_reads_the_newest_version_by_range(tmp_path):
    store = database(tmp_path, {"a": b"old" * 99, "b": b"gone"})
    store["a"] = bytes(range(256))
    del store["b"]
    assert list(listed(tmp_path)) == ["a"]
    assert read_range(listed(tmp_path)["a"], 7, 2) == b"\7\10"


def test_notices_a_data_file_that_goes_away(tmp_path):
    database(tmp_path, {"a": bytes(1000)})
    value = listed(tmp_path)["a"]
    for file in (tmp_path / "d").iterdir():
        file.unlink()
    with pytest.raises(ConflictError):
        read_range(value, 0, 1)
    with pytest.raises(DamagedDataError):
        listed(tmp_path)


def test_moves_files_into_a_database(tmp_path):
    (tmp_path / "loose").write_bytes(b"x" * 500)
    move_into_ocdbt(Location(str(tmp_path / "db")), [("../key", Location(str(tmp_path / "loose")))])
    assert database(tmp_path / "db")["../key"] == b"x" * 500
    assert [path.name for path in tmp_path.iterdir()] == ["db"]
