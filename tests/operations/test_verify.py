import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import embedckpt
from tests.checkpoints import FOUR, Case
from tests.paths import JAX, SHAKESPEARE

ROWS = 60


def table(*slots, dim=4):
    """Slots as training could leave them, in which the ids from 40 on were never looked up."""
    rng = np.random.default_rng(0)
    arrays = {slot: rng.uniform(-1, 1, (ROWS, dim)).astype(np.float32) for slot in ("parameters", *slots)}
    for slot in slots:
        if slot in ("accumulators", "ms", "velocities", "last_hit_step"):
            arrays[slot] += 2
        arrays[slot][40:] = 0.1 if slot == "accumulators" else 0
    return arrays


def save(arrays, path="in.npz", **others):
    np.savez(path, **{f"t/{slot}": values for slot, values in arrays.items()}, **others)
    return path


def found(cli, path, *flags, code):
    report = cli("verify", path, *flags, "--json", code=code).json
    return [(each["kind"], each["slot"] or each["tensor"], each["first_ids"]) for each in report["findings"]]


def flip(path, position):
    data = bytearray(Path(path).read_bytes())
    data[position] ^= 0x10
    Path(path).write_bytes(data)


@pytest.mark.parametrize("to", [[], ["--to", "store", "--sharding", "mod", "--num-shards", 7], ["--to", "orbax"]])
@pytest.mark.parametrize(
    ("slots", "slot", "value", "kind"),
    [
        ((), "parameters", np.nan, "nan"),
        (("momenta",), "momenta", -np.inf, "infinity"),
        ((), "parameters", -1.7e38, "huge"),
        (("accumulators",), "accumulators", -1e-9, "negative"),
        (("momenta", "velocities"), "velocities", -1, "negative"),
        (("ms", "mom", "mg"), "ms", 0, "negative_variance"),
        (("last_hit_step",), "last_hit_step", 101, "future_step"),
    ],
)
def test_each_kind_of_bad_value(cli, slots, slot, value, kind, to):
    arrays = table(*slots)
    assert cli("verify", save(arrays, global_step=100), "--quiet").out == ""
    arrays[slot][[3, 31], 2] = value
    path = save(arrays, global_step=100)
    if to:
        cli("convert", path, path := "out", *to)
    assert found(cli, path, code=1) == [(kind, slot, [3, 31])]
    assert "2 rows, ids 3, 31" in cli("verify", path, code=1).out


def test_a_signalling_nan_hides_no_other_flaw(cli):
    weights = np.ones((5, 4), np.float32)
    weights[0, 3], weights.view(np.uint32)[4, 3] = 1e37, 0x7F800001
    np.savez("t.npz", **{"t/parameters": weights})
    assert {(each.kind, each.first_ids) for each in embedckpt.verify("t.npz").findings} == {
        ("nan", (4,)),
        ("huge", (0,)),
    }


def test_nan_hides_no_other_flaw(cli):
    arrays = table("accumulators")
    arrays["accumulators"][:4, 0] = np.nan, -1, np.inf, 3e38
    kinds = {kind: ids for kind, _, ids in found(cli, save(arrays), code=1)}
    assert kinds == {"nan": [0], "negative": [1], "infinity": [2], "huge": [3]}


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("rho", [0.9, 0.99])
def test_rounding_is_no_negative_variance(dtype, rho):
    from embedckpt.analysis.values import TableCheck
    from embedckpt.layout.table import Table

    gradient = (10 ** np.random.default_rng(0).uniform(-30, 2, (200, 4))).astype(dtype)
    ms, mg, rate, check = (
        gradient * 0,
        gradient * 0,
        dtype(1 - rho),
        TableCheck(Table("t", 200, 4, "centered_rmsprop"), 1),
    )
    for _ in range(2000):
        ms, mg = ms + (gradient * gradient - ms) * rate, mg + (gradient - mg) * rate
    assert (ms.astype(float) < mg.astype(float) ** 2).any()
    check.add(range(200), {"ms": ms, "mg": mg})
    assert not check.flaws


def test_a_step_is_compared_as_float32_holds_it(cli):
    arrays = table("last_hit_step")
    arrays["last_hit_step"][0] = 2**24 + 3
    cli("verify", save(arrays, global_step=2**24 + 3))
    assert "no global step" in cli("verify", save(arrays)).err


@pytest.mark.parametrize("dim", [1, 4])
@pytest.mark.parametrize("initial", [0.1, 0.0, 0.5])
def test_ftrl_rows_that_lost_their_linears(cli, dim, initial):
    arrays = table("accumulators", "linears", dim=dim)
    arrays["accumulators"][40:] = initial
    arrays["linears"][5] = arrays["parameters"][5] = 0
    cli("verify", save(arrays, global_step=9))
    arrays["linears"][[7, 8]] = 0
    assert found(cli, save(arrays, global_step=9), code=1) == [("wiped_weights", "parameters", [7, 8])]


def test_ftrl_without_any_linears_must_be_fresh(cli):
    arrays = table("accumulators", "linears")
    arrays["accumulators"][:], arrays["linears"][:] = 0.1, 0
    cli("verify", save(arrays, global_step=0))
    assert cli("verify", save(arrays, global_step=9), "--json", code=1).json["findings"][0]["rows"] == ROWS
    cli("verify", save(arrays), code=1)
    cli("convert", "in.npz", "object-based", "--to", "tf")
    assert "only just initialised" in cli("verify", "object-based").err


def test_other_tensors_may_be_masks_and_limits(cli):
    mask = np.triu(np.full((4, 4), -np.inf, np.float32), 1)
    assert "taken for a mask" in cli("verify", save(table(), mask=mask, best=np.inf, ids=np.arange(3))).err
    path = save(table(), kernel=np.float16([1, -np.inf]), loss=np.nan)
    assert found(cli, path, code=1) == [("infinity", "kernel", [1]), ("nan", "loss", [0])]


def test_padding_is_not_judged(cli):
    report = embedckpt.verify(JAX / "stacked-ftrl" / "converted")
    assert len(report.tables) == 6
    assert not {finding.kind for finding in report.findings} & {"damage", "nan", "infinity", "huge"}


@pytest.mark.skipif(not SHAKESPEARE.exists(), reason="the TPU-trained Shakespeare checkpoints are not here")
@pytest.mark.parametrize("name", ["checkpoint-2x2x2.tgz", "converted-2x2x1.tgz"])
def test_no_false_alarm_on_what_a_tpu_trained(name):
    report = embedckpt.verify(SHAKESPEARE / name)
    assert (report.status, len(report.tables)) == ("sound", 1)


def test_a_format_without_checksums_says_so(cli):
    cli("convert", save(table()), "out.safetensors")
    outcome = cli("verify", "out.safetensors")
    assert "no checksums" in outcome.out
    assert "no checksums" in outcome.err
    assert cli("verify", "in.npz", "--json").json["checksummed"]


@pytest.mark.parametrize("sharding", ["div", "mod", None])
def test_all_damage_is_placed_and_bad_values_are_found_beside_it(cli, tmp_path, sharding):
    arrays = table("momenta")
    arrays["parameters"][0] = np.nan
    cli("convert", save(arrays), "mod", "--to", "tf", "--sharding", "mod", "--num-shards", 6)
    kept = [path for path in (tmp_path / "mod").iterdir() if "embedckpt" not in path.name]
    (tmp_path / "bare").mkdir()
    for path in kept:
        shutil.copy(path, "bare")
    for path in (tmp_path / "bare").glob("*.data-*"):
        for row in (1, 4):
            if (at := path.read_bytes().find(arrays["momenta"][row].tobytes())) >= 0:
                flip(path, at)
    first, second = (list(range(s, ROWS, 6) if sharding == "mod" else range(10 * s, 10 * s + 10)) for s in (1, 4))
    flags = ["--source-sharding", sharding] if sharding else []
    assert found(cli, "bare", *flags, code=3) == [
        ("damage", "momenta", first),
        ("damage", "momenta", second),
        ("nan", "parameters", [0]),
    ]


@pytest.mark.parametrize("name", ["sparsecore-stacked", "tf1-dense-slots", "tf2-max-shard-size"])
def test_a_flipped_byte_anywhere_in_a_checkpoint_is_damage(tmp_path, name):
    folder = shutil.copytree(Case(name).folder, tmp_path / "copy")
    assert embedckpt.verify(folder).status != "damaged"
    for path in folder.glob("*.data-*"):
        size = path.stat().st_size
        for position in {*range(0, size, max(size // 12, 700)), size - 1}:
            flip(path, position)
            assert str(path) in {finding.file for finding in embedckpt.verify(folder).findings}, position
            flip(path, position)


def test_a_slice_that_holds_only_padding_is_read(cli, tmp_path):
    cli("convert", save({"parameters": table()["parameters"][:2]}), "out", "--to", "tf", "--num-devices", 4,
        "--cores-per-device", 2)  # fmt: skip
    for path in (tmp_path / "out").glob("*.data-*"):
        for position in range(0, path.stat().st_size, 200):
            flip(path, position)
            cli("verify", "out", code=3)
            flip(path, position)


def test_what_cannot_be_opened_still_gives_a_report(cli, tmp_path):
    shutil.copytree(FOUR.folder, "copy")
    missing = next((tmp_path / "copy").glob("*data-00002*"))
    missing.unlink()
    report = cli("verify", "copy", "--json", code=3).json
    assert (report["status"], report["format"]) == ("damaged", None)
    assert report["findings"][0]["file"].endswith(missing.name)
    assert "cannot be opened" in cli("verify", "copy", code=3).out
    cli("verify", "nowhere", code=2)


def test_missing_and_misshapen_slots_are_damage(cli):
    arrays = table("accumulators", "linears")
    np.savez("in.npz", **{f"t/{slot}": values for slot, values in arrays.items()})
    cli("convert", "in.npz", "ours.npz")
    with np.load("ours.npz") as ours:
        np.savez("cut.npz", **{key: ours[key] for key in ours.files if key != "t/linears"})
    assert found(cli, "cut.npz", code=3) == [("damage", "linears", [])]
    cli("verify", save({**arrays, "linears": arrays["linears"][1:]}), code=3)


def test_the_result_does_not_depend_on_threads_or_windows(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {
        slot: rng.uniform(0.2, 1, (30_000, 16)).astype("f4") for slot in ("parameters", "accumulators", "linears")
    }
    lost, nans = np.sort(rng.choice(30_000, (2, 25), replace=False))
    arrays["linears"][lost], arrays["parameters"][nans, 3] = 0, np.nan
    path = save(arrays, tmp_path / "in.npz")
    limits = [{"threads": 1}, {"threads": 1, "max_memory": "123MiB"}, {"threads": 4, "max_memory": "204MiB"}]
    for job in (embedckpt.verify, lambda path, resources: embedckpt.inspect(path, stats=True, resources=resources)):
        first, *rest = (job(path, resources=embedckpt.Resources(**each)) for each in limits)
        assert rest == [first, first]
    summary = [(each.rows, each.first_ids, each.last_id) for each in embedckpt.verify(path).findings]
    assert summary == [(25, tuple(ids[:10]), ids[-1]) for ids in (nans, lost)]


@pytest.mark.parametrize(
    ("values", "kind", "ids"),
    [
        (np.float32([np.inf]), "infinity", [0]),
        (np.float32([[-3e38]]), "huge", [0]),
        (np.full(2, -np.inf, np.float32), "infinity", [0, 1]),
        (np.complex64([1, complex(0, np.nan)]), "nan", [1]),
    ],
)
def test_a_ruined_dense_weight_is_neither_limit_nor_mask(cli, values, kind, ids):
    assert found(cli, save(table(), bias=values), code=1) == [(kind, "bias", ids)]


def test_a_slot_of_integers_is_damage(cli):
    assert found(cli, save({**table(), "accumulators": np.ones((ROWS, 4), np.int32)}), code=3)[0][0] == "damage"


@pytest.mark.parametrize("value", [1, np.nan])
def test_a_stack_that_nothing_describes_is_sound_only_if_all_of_it_is(cli, tmp_path, value):
    arrays = table()
    arrays["parameters"][3] = value
    cli("convert", save(arrays), "out", "--to", "orbax", "--num-devices", 2, "--cores-per-device", 2)
    (step,) = (tmp_path / "out").iterdir()
    shutil.copytree(next(step.glob("*/_METADATA")).parent, "bare")
    cli("backup", "create", "backups", "bare")
    for path in ("bare", "backups"):
        if value == 1:
            assert "only searched for NaN" in cli("verify", path).err
        else:
            assert "--source-layout" in cli("verify", path, code=2).err


def test_a_wrong_table_name_hides_no_damage_to_a_repository(cli, tmp_path):
    cli("backup", "create", "backups", save(table()))
    cli("verify", "backups", "--table-name", "other", code=2)
    next((tmp_path / "backups").rglob("zarr.json")).unlink()
    cli("verify", "backups", "--table-name", "other", code=3)
