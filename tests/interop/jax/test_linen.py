"""Linen models and `pmap`'s arrays, made by jax-tpu-embedding, saved and restored by Orbax."""

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen
from jax_tpu_embedding.sparsecore.lib.flax.linen import embed
from jax_tpu_embedding.sparsecore.lib.nn import embedding
from jax_tpu_embedding.sparsecore.utils import utils

import embedckpt
from tests.checkpoints import assert_same_bits
from tests.interop.jax.test_convert import EVERY_KIND, Job

TABLES = [*EVERY_KIND[:2], *EVERY_KIND[6:10]]


def mesh_of(job):
    return jax.sharding.Mesh(jax.devices()[: job.devices], "x")


class Lookup(embed.SparseCoreEmbed):
    def __call__(self):
        """The layer is set up as usual. Its lookup would need a TPU."""


def linen_state(job):
    class Model(linen.Module):
        def setup(self):
            self.lookup = Lookup(job.features, "x", mesh_of(job))
            self.dense = linen.Dense(3)

        def __call__(self):
            return self.lookup(), self.dense(np.ones((1, 5)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(utils.NUM_SC_PER_DEVICE_MAP, "cpu", job.cores)
        params = Model().init(jax.random.key(0))["params"]
    return {"params": params, "opt_state": optax.adam(0.1).init(params)}


def linen_variables(state):
    trees = (state["params"], state["opt_state"][0].mu)
    return [linen.unbox(tree)["lookup"][embed.EMBEDDING_PARAM_NAME] for tree in trees]


def pmap_state(job):
    sharding = jax.sharding.NamedSharding(mesh_of(job), jax.sharding.PartitionSpec("x", None, None))
    tables = embedding.get_table_specs(job.features)
    return dict(embedding.init_embedding_variables(jax.random.key(0), tables, sharding, job.cores))


def pmap_variables(state):
    assert all(values.ndim == 3 for values in jax.tree.leaves(state))
    return [jax.tree.map(lambda values: np.asarray(values).reshape(-1, values.shape[-1]), state)]


@pytest.mark.parametrize(
    ("state_of", "variables_of", "devices"), [(linen_state, linen_variables, 2), (pmap_state, pmap_variables, 8)]
)
def test_the_same_tree_on_another_topology_restores_it(tmp_path, state_of, variables_of, devices):
    """The library lays out `pmap`'s arrays only for all of a process's devices, so there just the cores change."""
    before, after, rng = Job(TABLES, 8, 4), Job(TABLES, devices, 2), np.random.default_rng(0)
    state = jax.tree.map(
        lambda old: jax.device_put(rng.random(old.shape, np.float32), old.sharding) if old.ndim else old,
        state_of(before),
    )
    with ocp.CheckpointManager(tmp_path / "in") as manager:
        items = {"state": ocp.args.StandardSave(state), "stacking_proto": ocp.args.ProtoSave(before.spec)}
        manager.save(5, args=ocp.args.Composite(**items))
    embedckpt.convert(tmp_path / "in", tmp_path / "out", num_devices=devices, device_kind="v6e")
    with ocp.CheckpointManager(tmp_path / "out") as manager:
        items = {
            "state": ocp.args.StandardRestore(state_of(after)),
            "stacking_proto": ocp.args.ProtoRestore(type(after.spec)),
        }
        restored = manager.restore(5, args=ocp.args.Composite(**items))
    assert restored.stacking_proto == after.spec
    for found, expected in zip(variables_of(restored.state), variables_of(state), strict=True):
        assert_same_bits(after.logical(found), before.logical(expected))
