import shutil
import sys

import numpy as np
import pytest

import embedckpt
from embedckpt_cli.drawing import Pen
from tests.checkpoints import FOUR, PLAIN_CASES, Case, random_bits

STACKED = Case("sparsecore-stacked")


def save(path, others=None, **tables):
    """A bare npz file. `user_momenta` is the slot `momenta` of table `user`."""
    np.savez(path, **{key.replace("_", "/", 1): values for key, values in tables.items()}, **(others or {}))
    return path


def slots(report):
    return {f"{table['name']}/{slot['name']}": slot for table in report["tables"] for slot in table["slots"]}


def side(letter, case):
    return [f"--{letter}-layout", case.config] if case.config else []


@pytest.fixture
def weights():
    return np.random.default_rng(0).normal(size=(200, 6)).astype(np.float32)


@pytest.mark.parametrize("case", [*PLAIN_CASES, STACKED], ids=lambda case: case.name)
def test_conversions_equal_their_source(cli, case):
    names = ["--source-table", "item"] if case.name == "bfloat16" else []
    outputs = {
        "out.h5": [],
        "store": ["--to", "store", "--sharding", "mod", "--num-shards", 7],
        "cores": ["--num-devices", 2, "--cores-per-device", 2],
    }
    for output, flags in outputs.items():
        cli("convert", case.path, output, *flags, *case.source_flags, *names)
        report = cli("diff", case.path, output, *side("a", case), "--json").json
        assert report["equal"]
        assert set(slots(report)) == set(case.expected)
        assert all(slot["compared_rows"] == len(case.expected[key]) for key, slot in slots(report).items())
    cli("diff", "store", "cores")


def test_descriptions_count_only_for_one_arrangement(cli):
    cli("convert", STACKED.path, "half", "--num-devices", 2, "--cores-per-device", 2)
    cli("convert", "half", "back", "--num-devices", 4, "--cores-per-device", 4)
    cli("convert", STACKED.path, "copy.npz")
    assert "_CHECKPOINTABLE_OBJECT_GRAPH" in cli("diff", STACKED.path, "half", "--json").json["set_aside"]
    assert "set aside" in cli("diff", STACKED.path, "half").out
    cli("diff", STACKED.path, "back")
    report = cli("diff", STACKED.path, "copy.npz", "--json").json
    assert report["set_aside"] == []
    assert "_CHECKPOINTABLE_OBJECT_GRAPH" in [tensor["name"] for tensor in report["other_tensors"]]


def test_changed_rows_are_found_by_id_across_placements(cli, weights):
    changed = weights.copy()
    changed[[3, 150, 199], [0, 5, 2]] += np.float32([0.5, 4, 1])
    save("a.npz", user_parameters=weights, user_momenta=weights)
    cli("convert", save("b.npz", user_parameters=weights, user_momenta=changed), "b", "--to", "tf", "--num-devices", 2,
        "--cores-per-device", 4)  # fmt: skip
    report = cli("diff", "a.npz", "b", "--json", code=1).json
    found = slots(report)["user/momenta"]
    assert (report["ok"], report["equal"], slots(report)["user/parameters"]["status"]) == (False, False, "equal")
    assert (found["changed_rows"], found["first_ids"], found["max_difference_id"]) == (3, [3, 150, 199], 150)
    assert found["max_difference"] == pytest.approx(4)
    assert np.flatnonzero(found["strip"]).tolist() == [0, 48, 63]
    assert slots(cli("diff", "a.npz", "b", "--atol", 2, "--json", code=1).json)["user/momenta"]["first_ids"] == [150]
    assert cli("diff", "a.npz", "b", "--atol", 4.1, "--quiet").out == ""
    assert "3 of 200 rows changed" in cli("diff", "a.npz", "b", "--quiet", code=1).out


def test_the_strip_is_drawn_on_a_terminal_only(cli, weights, monkeypatch):
    save("a.npz", user_parameters=weights)
    weights[-1] += 1
    save("b.npz", user_parameters=weights)
    assert "█" not in cli("diff", "a.npz", "b.npz", code=1).out
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert f"0 │{'·' * 63}█│ 199" in cli("diff", "a.npz", "b.npz", code=1).out
    monkeypatch.setattr(sys, "stdout", type("Ascii", (), {"encoding": "ascii"}))
    assert Pen.for_stdout().skyline([0, 1, 100], "red") == "|_.@|"


def test_what_only_one_side_has_is_a_difference(cli, weights):
    save("a.npz", {"bias": weights[0]}, user_parameters=weights, user_momenta=weights, item_parameters=weights)
    save("b.npz", {"step": np.int64(3)}, user_parameters=weights, ad_parameters=weights)
    report = cli("diff", "a.npz", "b.npz", "--json", code=1).json
    assert {each["name"]: each["status"] for each in report["tables"] + report["other_tensors"]} == {
        "user": "different",
        "item": "only_in_a",
        "ad": "only_in_b",
        "bias": "only_in_a",
        "step": "only_in_b",
    }
    assert slots(report)["user/momenta"]["status"] == "only_in_a"
    assert "table ad: only in B" in cli("diff", "a.npz", "b.npz", code=1).out


def test_the_table_options_filter_both_sides(cli, weights):
    save("a.npz", {"bias": weights[0]}, user_parameters=weights, item_parameters=weights)
    save("b.npz", {"bias": weights[1]}, ad_parameters=weights, user_parameters=weights)
    cli("diff", "a.npz", "b.npz", "--table-name", "user", code=1)
    cli("diff", "a.npz", "b.npz", "--table-name", "user", "--tables-only")
    cli("diff", "a.npz", "b.npz", "--table-id", 0, "--tables-only")
    cli("diff", "a.npz", "b.npz", "--table-name", "ad", "--tables-only", code=1)
    assert "did you mean" in cli("diff", "a.npz", "b.npz", "--table-name", "usr", code=2).err


def test_comparing_nothing_is_no_success(cli, weights):
    save("a.npz", {"bias": weights[0]})
    cli("diff", "a.npz", "a.npz")
    assert "nothing to compare" in cli("diff", "a.npz", "a.npz", "--tables-only", code=2).err


def test_shapes_and_dtypes(cli, weights):
    weights = weights.astype(np.float16).astype(np.float32)
    save("a.npz", t_parameters=weights)

    def against(values, *flags, code=1):
        return slots(cli("diff", "a.npz", save("b.npz", t_parameters=values), *flags, "--json", code=code).json)

    grown = against(np.concatenate([weights, weights[:5]]))["t/parameters"]
    assert [grown[key] for key in ("b_shape", "compared_rows", "changed_rows", "rows_only_in_b")] == [
        [205, 6],
        200,
        0,
        5,
    ]
    assert against(weights[:, :5])["t/parameters"]["compared_rows"] == 0
    assert against(weights.astype(np.float16))["t/parameters"]["b_dtype"] == "float16"
    against(weights.astype(np.float16), "--atol", 0, code=0)


def test_other_tensors_of_every_kind(cli, weights):
    others = {"flag": np.array([True]), "name": np.array([b"abc"]), "z": np.complex64([1j]), "none": np.zeros((0, 3))}
    changed = {"flag": np.array([False]), "name": np.array([b"abd"]), "z": np.complex64([3j]), "none": np.zeros((0, 2))}
    cli("diff", save("a.npz", others), save("b.npz", others), "--atol", 1)
    report = cli("diff", "a.npz", save("b.npz", changed), "--atol", 1, "--json", code=1).json
    assert [(t["status"], t["max_difference"]) for t in report["other_tensors"]] == [
        ("different", gap) for gap in (1, None, 2, None)
    ]


def test_unknown_row_order_is_compared_as_saved_or_refused(cli):
    assert "as saved" in cli("diff", FOUR.path, FOUR.path).out
    cli("convert", FOUR.path, "out.npz", *FOUR.source_flags)
    assert "--b-sharding div" in cli("diff", "out.npz", FOUR.path, code=2).err
    cli("diff", "out.npz", FOUR.path, "--b-sharding", "div")
    cli("diff", "out.npz", FOUR.path, "--b-sharding", "mod", code=1)


def test_a_table_is_looked_for_under_its_keys(cli, tmp_path, weights):
    save("plain.npz", {"tower/w": weights, "tower/w_m": -weights})
    (tmp_path / "layout.toml").write_text(
        '[[tables]]\nname = "user"\nrows = 200\ndim = 6\noptimizer = "momentum"\n'
        'keys = { parameters = "tower/w", momenta = "tower/w_m" }\n'
    )
    cli("configure", "store", "--layout", "layout.toml", "--sharding", "mod", "--num-shards", 3)
    cli("load", "store", "plain.npz")
    for sides in (("store", "plain.npz"), ("plain.npz", "store")):
        report = cli("diff", *sides, "--json").json
        assert [slot["compared_rows"] for slot in slots(report).values()] == [200, 200]
        assert report["other_tensors"] == []


def test_a_shard_file_is_compared_by_id(cli, weights):
    cli(
        "convert", save("a.npz", t_parameters=weights), "store", "--to", "store", "--sharding", "mod", "--num-shards", 4
    )
    cli("retrieve", "store", "shard.npz", "--num-shards", 4, "--shard-id", 1)
    cli("diff", "shard.npz", "shard.npz")
    weights[[8, 9]] += 1
    found = slots(cli("diff", "shard.npz", save("b.npz", t_parameters=weights), "--json", code=1).json)["t/parameters"]
    assert (found["compared_rows"], found["rows_only_in_b"], found["first_ids"]) == (50, 150, [9])


def test_absent_gradient_accumulators_are_no_pending_gradient(cli, weights):
    pending = np.ones(weights.shape, np.uint32).view(np.float32)
    save("a.npz", t_parameters=weights)
    cli("diff", "a.npz", save("b.npz", t_parameters=weights, t_gradient_accumulators=pending))
    pending[7, 0] = 0
    report = cli(
        "diff", "a.npz", save("b.npz", t_parameters=weights, t_gradient_accumulators=pending), "--json", code=1
    )
    assert slots(report.json)["t/gradient_accumulators"]["first_ids"] == [7]


def test_damage_and_unloaded_tables_are_errors(cli, tmp_path):
    shutil.copytree(FOUR.folder, "bad")
    data = next((tmp_path / "bad").glob("*data-00002*"))
    data.write_bytes(bytes([data.read_bytes()[0] ^ 1]) + data.read_bytes()[1:])
    cli("diff", "bad", "bad", code=3)
    cli("configure", "store", "--layout", FOUR.config)
    assert "never loaded" in cli("diff", "store", "store", code=2).err


def test_the_result_does_not_depend_on_threads_or_windows(tmp_path):
    rng = np.random.default_rng(1)
    a = random_bits(rng, 40_000, 24)
    b = np.where(rng.random(a.shape) < 0.001, random_bits(rng, *a.shape), a)
    paths = save(tmp_path / "a.npz", t_parameters=a), save(tmp_path / "b.npz", t_parameters=b)
    limits = [{"threads": 1}, {"threads": 1, "max_memory": "123MiB"}, {"threads": 4, "max_memory": "204MiB"}]
    first, *rest = (embedckpt.diff(*paths, resources=embedckpt.Resources(**each)) for each in limits)
    assert rest == [first, first]
    assert first.tables[0].slots[0].changed_rows == (a.view("u4") != b.view("u4")).any(axis=1).sum()


def test_an_integer_gets_no_tolerance_against_a_float(cli):
    save("a.npz", {"step": np.int64(5)})
    cli("diff", "a.npz", save("b.npz", {"step": np.float32(5)}), "--atol", 2)
    cli("diff", "a.npz", save("b.npz", {"step": np.float32(6)}), "--atol", 2, code=1)


def test_a_table_that_is_left_out_is_no_other_tensor_on_the_other_side(cli, weights):
    save("a.npz", u_parameters=weights, w_parameters=weights)
    cli("convert", save("b.npz", {"w": weights + 1}, u_parameters=weights), "store", "--to", "store")
    cli("diff", "a.npz", "store", code=1)
    cli("diff", "a.npz", "store", "--table-name", "u")


def test_a_chosen_table_is_compared_though_a_store_has_it_as_other_tensors(cli):
    first, second = (table.name for table in embedckpt.inspect(FOUR.path).tables[:2])
    cli("convert", FOUR.path, "store", "--to", "store", "--source-table", first, "--source-sharding", "div")
    flags = ["--a-sharding", "div", "--tables-only", "--json"]
    report = cli("diff", FOUR.path, "store", "--table-name", first, "--table-name", second, *flags).json
    assert second in [tensor["name"] for tensor in report["other_tensors"]]
    report = cli("diff", FOUR.path, "store", *flags).json
    assert report["other_tensors"] == []
    assert any(second in note for note in report["assumptions"])
