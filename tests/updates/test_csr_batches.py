import h5py
import numpy as np
import pytest

from tests.checkpoints import assert_same_bits, files_below, tables_in
from tests.optimizers.batches import CASES, CSR_ARRAYS, GAP, recorded
from tests.optimizers.test_ftrl_op import example
from tests.paths import JAX

STACKED = "four-devices-stacked"


def below(prefix, case):
    return {key.removeprefix(prefix): values for key, values in case.items() if key.startswith(prefix)}


@pytest.fixture
def loaded(cli, tmp_path):
    def load(name, *placement):
        case = recorded(name)
        (tmp_path / "spec.pbtxt").write_text(str(case["embedding_spec"]))
        np.savez("initial.npz", **below("initial/", case))
        topology = "--num-devices", case["num_devices"], "--cores-per-device", case["num_sc_per_device"]
        cli("configure", "store", "--layout", "spec.pbtxt", *(topology if not placement else placement[1:]))
        cli("load", "store", "initial.npz")
        return case

    return load


def assert_as_expected(cli, case):
    cli("retrieve", "store", "out.npz")
    found, expected = tables_in("out.npz"), below("expected/", case)
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, rtol=1e-4, atol=1e-4)
        untouched = (values == case[f"initial/{key}"]).all(axis=1)
        assert found[key][untouched].tobytes() == case[f"initial/{key}"][untouched].tobytes()


@pytest.mark.parametrize("placement", [(), ("the spec's own",)])
@pytest.mark.parametrize("name", CASES)
def test_a_recorded_batch_as_it_is(cli, loaded, name, placement):
    case = loaded(name, *placement)
    report = cli("update", "store", JAX / "csr" / f"{name}.npz", "--json").json
    assert report["warnings"] == []
    assert {step["form"] for step in report["steps"]} == {"csr"}
    assert_as_expected(cli, case)


@pytest.mark.parametrize("as_attributes", [False, True])
def test_hdf5_with_concatenated_devices(cli, loaded, as_attributes):
    case = loaded(STACKED)
    with h5py.File("batch.h5", "w") as file:
        for key, values in case.items():
            if key in CSR_ARRAYS:
                file.create_dataset(key, data=np.concatenate(values), compression="gzip")
            elif not values.ndim and "/" not in key:
                (file.attrs if as_attributes else file)[key] = str(values) if values.dtype.kind == "U" else values
    cli("update", "store", "batch.h5")
    assert_as_expected(cli, case)


@pytest.mark.parametrize("name", CASES)
def test_the_raw_lookups_give_the_same_on_another_placement(cli, loaded, name):
    case = loaded(name, "mod", "--sharding", "mod", "--num-shards", "3")
    features = [below(key.removesuffix("table"), case) for key in case if key.endswith("/table")]
    batches = []
    for table in sorted({str(feature["table"]) for feature in features}):
        own = [feature for feature in features if feature["table"] == table]
        starts = np.cumsum([0] + [len(feature["activation_gradients"]) for feature in own])
        arrays = {key: np.concatenate([f[key] for f in own]) for key in ("row_ids", "weights", "activation_gradients")}
        arrays["sample_ids"] = np.concatenate([f["sample_ids"] + at for f, at in zip(own, starts, strict=False)])
        scalars = {key: case[key] for key in ("combiner", "clip_weight_min", "clip_weight_max")}
        np.savez(f"{table}.npz", table_name=table, **arrays, **scalars)
        batches.append(f"{table}.npz")
    cli("update", "store", *batches)
    assert_as_expected(cli, case)
    assert "sparsecore placement" in cli("update", "store", JAX / "csr" / f"{name}.npz", code=2).err


@pytest.mark.parametrize(
    ("multiply", "expected"), [(False, [0.00939585, 0.19, -0.0983106]), (True, [-0.179988, 0.19, 0.170169])]
)
def test_tensorflows_buffers_by_hand(cli, tmp_path, multiply, expected):
    (tmp_path / "l.toml").write_text('[[tables]]\nname = "t"\nrows = 16\ndim = 8\noptimizer = "ftrl"')
    values = {"parameters": 0.5, "accumulators": 0.1, "linears": 0.2}
    np.savez("initial.npz", **{f"t/{slot}": np.full((16, 8), value, np.float32) for slot, value in values.items()})
    batch = example(multiply_linear_by_learning_rate=multiply)
    batch["num_sc_per_device"] = batch.pop("cores_per_device")
    np.savez("batch.npz", **batch | {"activation_gradients": batch["activation_gradients"].repeat(8, axis=1)})
    cli("configure", "store", "--layout", "l.toml", "--num-devices", 1, "--cores-per-device", 2)
    cli("load", "store", "initial.npz")
    cli("update", "store", "batch.npz")
    cli("retrieve", "store", "out.npz")
    found = tables_in("out.npz")
    np.testing.assert_allclose([found[f"t/{slot}"][5, 0] for slot in values], expected, rtol=1e-5)
    assert np.flatnonzero(found["t/accumulators"][:, 0] > 0.11).tolist() == [2, 3, 4, 5, 7]
    assert (
        "contradicts"
        in cli("update", "store", "batch.npz", "--set", f"multiply_linear_by_lr={not multiply}", code=2).err
    )


def test_a_table_name_picks_one_table_of_the_stack(cli, loaded):
    case = loaded(STACKED)
    outcome = cli("update", "store", JAX / "csr" / f"{STACKED}.npz", "--table-name", "b")
    assert 'leaves out its gradients for "a", "c"' in outcome.err
    cli("retrieve", "store", "out.npz")
    found = tables_in("out.npz")
    np.testing.assert_allclose(found["b/linears"], case["expected/b/linears"], rtol=1e-4, atol=1e-4)
    assert_same_bits(below("a/", found), below("initial/a/", case))


@pytest.mark.parametrize("name", CASES)
def test_once_ignores_what_is_outside_the_segments(cli, loaded, monkeypatch, name):
    case = loaded(name)
    cli("update", "store", JAX / "csr" / f"{name}.npz", "--once", "k")
    monkeypatch.setattr("embedckpt.updates.batch_file._DIGEST_WINDOW", 404)  # which cuts segments in two
    case["sorted_gains"][case["sorted_token_ids"] == GAP] = 7
    if case["enable_minibatching"]:
        case["row_pointers"][:, -1] ^= 1
    np.savez("again.npz", **case)
    assert cli("update", "store", "again.npz", "--once", "k", "--json").json["already_applied"]
    case["sorted_gains"][-1, 0] += 1
    np.savez("other.npz", **case)
    assert "other contents" in cli("update", "store", "other.npz", "--once", "k", code=2).err
    assert_as_expected(cli, case)


def test_the_number_of_minibatches_is_not_guessed(cli, loaded):
    count = "num_minibatches_per_physical_sparse_core"
    case = loaded(next(name for name in CASES if recorded(name)[count].max() > 1))
    del case[count]
    np.savez("batch.npz", **case)
    assert f"put {count} in the batch" in cli("update", "store", "batch.npz", code=2).err


def poked(name, index, value):
    def change(case):
        case[name][index] = value

    return change


def respecified(old, new):
    return lambda case: case.update(embedding_spec=str(case["embedding_spec"]).replace(old, new))


def into_padding(case):
    case["sorted_token_ids"][0][case["sorted_token_ids"][0] < 48] = 15


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (respecified("shard_rotation: 4", "shard_rotation: 1"), 'shard_rotation of table "b"'),
        (respecified("vocab_size: 33", "vocab_size: 34"), 'shape of table "b"'),
        (respecified('table_name: "b"', 'table_name: "x"'), "about the tables"),
        (respecified("stack_name", "stack_nam"), "has no field"),
        (lambda case: case.update(num_devices=8, num_sc_per_device=2), "another topology"),
        (lambda case: case.update(num_devices=2), "another topology"),
        (lambda case: case.update(num_sc_per_device=0), "another topology"),
        (lambda case: case.update(num_devices=4.5), "num_devices has the wrong type"),
        (lambda case: case.update(table_name="a_b"), 'no stack "a_b"'),
        (lambda case: case.update(learning_rate=[0.1, 0.2]), "learning_rate is not one value"),
        (lambda case: case.update(learning_rate=-1), "learning_rate is out of range"),
        (lambda case: case.update(activation_gradients=case["activation_gradients"][..., :5]), "wrong shape"),
        (lambda case: case.pop("sorted_gains"), "lacks the array sorted_gains"),
        (poked("row_pointers", (1, 3), 10**6), "row_pointers[1, 3] runs past"),
        (poked("activation_gradients", (2, 1, 0), np.nan), "activation_gradients[2, 1, 0] is not finite"),
        (into_padding, "is in padding"),
    ],
)
def test_a_bad_batch_changes_nothing(cli, loaded, change, said):
    case, before = loaded(STACKED), files_below("store")
    change(case)
    np.savez("bad.npz", **case)
    outcome = cli("update", "store", JAX / "csr" / f"{STACKED}.npz", "bad.npz", code=2)
    assert said in outcome.err
    assert "bad.npz" in outcome.err
    assert files_below("store") == before
