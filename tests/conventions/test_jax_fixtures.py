"""What Orbax and jax-tpu-embedding wrote, through other formats, topologies and stores."""

from pathlib import Path

import numpy as np
import pytest

from tests.checkpoints import Case, assert_same_bits, tables_in
from tests.jax_checkpoints import FTRL, LAYER, MIXED, UNSTACKED, Saved, expected_of, topology
from tests.orbax_checkpoints import FIXTURES, bits, read_all
from tests.paths import JAX, SHAKESPEARE

STACKED = Case("sparsecore-stacked")

every_fixture = pytest.mark.parametrize("source", [JAX / name for name in FIXTURES], ids=FIXTURES)
needs_shakespeare = pytest.mark.skipif(not SHAKESPEARE.exists(), reason="the Shakespeare checkpoints are not here")


def assert_holds(cli, checkpoint, expected):
    cli("convert", checkpoint, "check.npz", "--overwrite")
    assert_same_bits(tables_in("check.npz"), expected)


@every_fixture
def test_a_trip_through_every_format_and_topology(cli, source):
    expected = expected_of(source)
    assert_holds(cli, source, expected)
    for output, flags in [
        ("a", topology(1, 2)),
        ("b.safetensors", []),
        ("c", ["--to", "orbax", *topology(8, 4)]),
        ("d.h5", []),
        ("e", ["--to", "orbax", "--sharding", "none"]),
        ("f", ["--to", "tf", *topology(2, 4)]),
        ("g", ["--to", "orbax"]),
        ("h", ["--to", "tf", "--sharding", "mod", "--num-shards", 3]),
        ("i", ["--to", "orbax"]),
    ]:
        cli("convert", source, output, *flags)
        assert_holds(cli, source := output, expected)
    assert_same_bits(Saved("g").logical(), expected)


@every_fixture
@pytest.mark.parametrize(
    "flags",
    [["--sharding", "div", "--num-shards", 3], ["--sharding", "mod", "--num-shards", 5], topology(4, 2)],
    ids=str,
)
def test_a_store_gives_back_what_was_loaded(cli, source, flags):
    cli("configure", "store", "--from", source, *flags)
    cli("load", "store", source)
    cli("retrieve", "store", "back")
    (before, values), (after, found) = read_all(source), read_all("back")
    assert (after.tensors, after.attributes) == (before.tensors, before.attributes)
    assert_holds(cli, "back", expected_of(source))
    stacks = [key for key in values if "stacked-" in str(source) and ".embedding_table." in key]
    assert bits({k: v for k, v in found.items() if k not in stacks}) == bits(
        {k: v for k, v in values.items() if k not in stacks}
    )


def test_a_spec_configures_a_store_whose_shards_travel_as_orbax(cli):
    for store in ("first", "second"):
        cli("configure", store, "--layout", MIXED / "7/embedding_spec/proto.pbtxt")
    cli("load", "first", MIXED)
    for shard in range(4):
        cli("retrieve", "first", f"shard{shard}", "--num-shards", 4, "--shard-id", shard)
        cli("load", "second", f"shard{shard}")
    assert_holds(cli, "second", expected_of(MIXED))


def test_a_store_converts_to_its_own_topology(cli):
    cli("convert", FTRL, "store", "--to", "store", *topology(2, 2))
    cli("convert", "store", "out", "--to", "orbax")
    assert Saved("out").spec == Saved(FTRL.parent / "converted").spec
    assert_same_bits(Saved("out").logical(), expected_of(FTRL))


@pytest.mark.parametrize("source", [FTRL, UNSTACKED], ids=["stacked", "unstacked"])
def test_it_equals_the_official_conversion_outside_padding(cli, source):
    report = cli("convert", source, "out", *topology(2, 2), "--json").json
    ours, theirs = Saved("out"), Saved(FTRL.parent / "converted")
    assert ours.spec == theirs.spec
    assert ours.leaves.keys() == theirs.leaves.keys()
    for place, values in theirs.leaves.items():
        is_padding = np.isnan(theirs.leaves[(*place[:5], "table")]) if place[:4] == LAYER else np.False_
        assert np.array_equal(ours.leaves[place][~is_padding], values[~is_padding])
        assert (ours.leaves[place][is_padding] == np.float32(0.1 * (place[-1] == "accumulator"))).all()
    assert len(report["warnings"]) == (source == UNSTACKED)
    assert {fate["key"] for fate in report["tensors"]} == {tensor.key for tensor in read_all(source)[0].tensors}


@needs_shakespeare
def test_shakespeare_equals_its_published_conversion(cli):
    source, published = SHAKESPEARE / "checkpoint-2x2x2.tgz", SHAKESPEARE / "converted-2x2x1.tgz"
    report = cli("convert", source, "out", "--num-devices", 4, "--device-kind", "v5p", "--json").json
    assert (report["warnings"], report["assumptions"]) == ([], [])
    assert bits(read_all("out")[1]) == bits(read_all(published)[1])
    for checkpoint in (source, published, "out"):
        assert_holds(cli, checkpoint, expected_of(source))


def test_tensorflow_stacks_get_the_usual_names(cli):
    report = cli("convert", STACKED.path, "out", "--to", "orbax", "--json").json
    assert_same_bits(Saved("out").logical(), STACKED.expected)
    for topic in ("JAX's rules", "no features", "embedding_layer", "only the step"):
        assert topic in " ".join(report["assumptions"])
    cli("convert", "out", "again", *topology(1, 2))
    assert Saved("again").below("optimizer").keys() == {("step", "value")}
    cli("convert", "again", "back", "--to", "tf", *topology(2, 4))
    assert_holds(cli, "back", STACKED.expected)
    assert "step.value" not in cli("inspect", "back").out


def test_like_gives_the_tree_the_spec_and_the_dense_weights(cli):
    cli("convert", FTRL, "tf", "--to", "tf", *topology(1, 4))
    fresh = Saved(FTRL.parent / "converted")
    fresh.leaves = {place: np.ones_like(values) for place, values in fresh.leaves.items()}
    cli("convert", "tf", "out", "--like", fresh.write(Path("fresh")))
    out = Saved("out")
    assert (out.spec, out.leaves.keys()) == (fresh.spec, fresh.leaves.keys())
    assert_same_bits(out.logical(), expected_of(FTRL))
    assert (out.leaves["model", "dense", "kernel", "value"] == 1).all()


def test_an_optimizer_that_jax_lacks_is_refused_by_name_but_a_plain_tree_holds_it(cli):
    case = Case("tf1-four-optimizers")
    command = ["convert", case.path, "out", "--to", "orbax", *case.source_flags]
    assert "no momentum optimizer" in cli(*command, *topology(1, 4), code=2).err
    report = cli(*command, "--json").json
    assert_holds(cli, "out", case.expected)
    others = {fate["key"] for fate in report["tensors"] if fate["action"] == "copied"}
    assert others == {tensor["key"] for tensor in cli("inspect", "out", "--json").json["other_tensors"]}
    cli(*command, *topology(1, 4), "--weights-only", "--overwrite")
    assert_same_bits(Saved("out").logical(), {k: v for k, v in case.expected.items() if k.endswith("/parameters")})


def test_pending_gradients_have_no_place_in_a_stack(cli):
    values = np.ones((4, 2), "f4")
    np.savez("in.npz", **{"t/parameters": values, "t/gradient_accumulators": values})
    outcome = cli("convert", "in.npz", "out", "--to", "orbax", *topology(1, 4), code=2)
    assert "gradient_accumulators" in outcome.err
