"""The op-shaped functions."""

import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import embedckpt
from embedckpt import RequestError, ops
from embedckpt.layout.optimizers import OPTIMIZERS
from tests.checkpoints import FOUR, assert_same_bits, random_bits, tables_in

NAMED = [
    ("momentum_parameters", "user", ("parameters", "momenta")),
    ("momentum_parameters_grad_accum_debug", "user", ("parameters", "momenta", "gradient_accumulators")),
    ("centered_rms_prop_parameters", "item", ("parameters", "ms", "mom", "mg")),
    ("frequency_estimator_parameters", "item_frequency", ("parameters", "last_hit_step")),
    ("ftrl_parameters", "country", ("parameters", "accumulators", "linears")),
]
USER = {"num_shards": 4, "shard_id": 3, "table_name": "user"}


@pytest.fixture
def store(tmp_path):
    embedckpt.configure(tmp_path / "store", layout=FOUR.config)
    return tmp_path / "store"


@pytest.mark.parametrize(("name", "table", "slots"), NAMED)
def test_named_ops_keep_the_ops_order_and_every_bit(store, name, table, slots):
    load, retrieve = (getattr(ops, f"{verb}_tpu_embedding_{name}") for verb in ("load", "retrieve"))
    attributes = ["num_shards", "shard_id", "table_id", "table_name", "config"]
    assert list(inspect.signature(load).parameters) == ["store", *slots, *attributes]
    values = random_bits(np.random.default_rng(0), len(slots), *FOUR.expected[f"{table}/parameters"].shape)
    shards = np.array_split(values, 4, axis=1)
    for shard, rows in enumerate(shards):
        load(store, *rows, num_shards=4, shard_id=shard, table_name=table)
    table_id = [each.name for each in embedckpt.inspect(store).tables].index(table)
    for shard, rows in enumerate(shards):
        found = retrieve(store, num_shards=4, shard_id=shard, table_id=table_id)
        assert found._fields == slots
        assert_same_bits(found._asdict(), dict(zip(slots, rows, strict=True)))


@pytest.mark.parametrize("optimizer", [each for each in OPTIMIZERS.values() if each.op], ids=lambda each: each.name)
def test_the_generic_ops_serve_every_optimizer(tmp_path, optimizer):
    layout, store = tmp_path / "layout.toml", tmp_path / "store"
    layout.write_text(f'[[tables]]\nname = "t"\nrows = 2\ndim = 3\noptimizer = "{optimizer.op}"')
    embedckpt.configure(store, layout=layout, sharding="mod", num_shards=3)
    rng = np.random.default_rng(1)
    whole = {slot: random_bits(rng, 2, 3) for slot in ("parameters", *optimizer.slots)}

    def load(shard):
        slots = {slot: whole[slot][shard::3] for slot in reversed(whole)}
        ops.load_tpu_embedding_parameters(store, slots, num_shards=3, shard_id=shard, table_id=0)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(load, range(3)))
    empty = ops.retrieve_tpu_embedding_parameters(store, num_shards=3, shard_id=2, table_id=0)
    assert [(slot, rows.shape) for slot, rows in empty.items()] == [(slot, (0, 3)) for slot in whole]
    embedckpt.retrieve(store, tmp_path / "all.npz")
    assert_same_bits(tables_in(tmp_path / "all.npz"), {f"t/{slot}": rows for slot, rows in whole.items()})


def test_a_plain_load_resets_gradient_accumulators_to_the_marker(store):
    rows = np.ones((25, 5), np.float32)
    ops.load_tpu_embedding_momentum_parameters_grad_accum_debug(store, rows, rows, rows, **USER)
    assert len(ops.retrieve_tpu_embedding_momentum_parameters(store, **USER)) == 2
    ops.load_tpu_embedding_momentum_parameters(store, rows, rows, **USER)
    found = ops.retrieve_tpu_embedding_momentum_parameters_grad_accum_debug(store, **USER)
    assert set(found.gradient_accumulators.view(np.uint32).flat) == {1}


def test_arrays_replace_a_shard_of_a_loaded_checkpoint(store, tmp_path):
    embedckpt.load(store, FOUR.path)
    parameters, momenta = ops.retrieve_tpu_embedding_momentum_parameters(store, **USER)
    ops.load_tpu_embedding_momentum_parameters(store, np.asfortranarray(parameters), -momenta, **USER)
    embedckpt.retrieve(store, tmp_path / "back")
    embedckpt.convert(tmp_path / "back", tmp_path / "all.npz")
    expected = FOUR.expected
    expected["user/momenta"][78:] *= -1
    assert_same_bits(tables_in(tmp_path / "all.npz"), expected)


def test_shards_of_different_dtypes_are_read_only_apart(store, tmp_path):
    embedckpt.load(store, FOUR.path)
    rows = np.ones((25, 5), ml_dtypes.bfloat16)
    ops.load_tpu_embedding_momentum_parameters(store, rows, rows, **USER)
    assert ops.retrieve_tpu_embedding_momentum_parameters(store, **USER).momenta.tobytes() == rows.tobytes()
    with pytest.raises(RequestError, match="different dtypes"):
        embedckpt.retrieve(store, tmp_path / "all.npz")


TEXT = FOUR.config.read_text()


@pytest.mark.parametrize("config", [TEXT, (FOUR.folder / "config.pb").read_bytes()], ids=["text", "binary"])
def test_the_stores_own_config_is_accepted(store, config):
    rows = np.ones((25, 5), np.float32)
    ops.load_tpu_embedding_momentum_parameters(store, rows, rows, **USER, config=config)
    assert ops.retrieve_tpu_embedding_momentum_parameters(store, **USER, config=config).momenta.sum() == 125


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"table_name": ""}, "exactly one"),
        ({"table_id": 0}, "exactly one"),
        ({"table_name": "users"}, "no table"),
        ({"table_name": "", "table_id": 9}, "no table with id 9"),
        ({"table_name": "country"}, "another optimizer"),
        ({"num_shards": 5}, "not the store's"),
        ({"shard_id": 4}, "no such shard_id"),
        ({"shard_id": -1}, "no such shard_id"),
        ({"shard_id": 3.5}, "must be an integer"),
        ({"momenta": [[1], []]}, "momenta"),
        ({"shard_id": 0}, r"\[26, 5\]"),
        ({"momenta": np.zeros((25, 5))}, "float64"),
        ({"momenta": np.zeros(125, np.float32)}, r"\[125\]"),
        ({"config": TEXT.replace("103", "104")}, 'shape of table "user"'),
        ({"config": TEXT.replace("num_hosts: 4", "num_hosts: 2")}, "placement"),
        ({"config": TEXT + "sharding_strategy: MOD"}, "placement"),
        ({"config": TEXT.replace("0.25", "0.5")}, "beta"),
        ({"config": TEXT.replace('"item"', '"thing"')}, "the tables"),
        ({"config": b"\xff\xff"}, "config"),
    ],
)
def test_the_ops_rules(store, changes, words):
    rows = np.zeros((25, 5), np.float32)
    with pytest.raises(RequestError, match=words):
        ops.load_tpu_embedding_momentum_parameters(store, **{"parameters": rows, "momenta": rows, **USER, **changes})
    with pytest.raises(RequestError, match='shard 3 of table "user" was never loaded'):
        ops.retrieve_tpu_embedding_momentum_parameters(store, **USER)


def test_an_op_before_configure_says_so(tmp_path):
    with pytest.raises(RequestError, match="not configured"):
        ops.retrieve_tpu_embedding_momentum_parameters(tmp_path / "store", **USER)


def test_a_process_that_has_retrieved_a_shard_can_still_fork(tmp_path):
    np.savez(tmp_path / "in.npz", **{"t/parameters": np.ones((20_000, 64), np.float32)})
    embedckpt.convert(tmp_path / "in.npz", tmp_path / "store", to="store", sharding="mod", num_shards=16)
    script = """
import os, sys
from embedckpt import ops
def retrieve(shard):
    return ops.retrieve_tpu_embedding_parameters(sys.argv[1], num_shards=16, shard_id=shard, table_id=0)
retrieve(0)
if os.fork() == 0:
    os._exit(int(retrieve(1)["parameters"].sum() != 80_000))
sys.exit(os.wait()[1] != 0)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "store"], check=False).returncode == 0


def test_shard_files_of_two_states_of_a_table_of_arrays_do_not_mix(store, tmp_path):
    embedckpt.configure(tmp_path / "second", layout=FOUR.config)
    for shard, rows in enumerate([26, 26, 26, 25]):
        one, values = {"num_shards": 4, "shard_id": shard}, np.ones((rows, 5), np.float32)
        ops.load_tpu_embedding_momentum_parameters(store, values, values, table_name="user", **one)
        embedckpt.retrieve(store, tmp_path / f"{shard}.npz", table_names=["user"], **one)
        embedckpt.load(tmp_path / "second", tmp_path / f"{shard}.npz")
    with pytest.raises(RequestError, match="different checkpoints"):
        embedckpt.retrieve(tmp_path / "second", tmp_path / "all.npz", table_names=["user"])
