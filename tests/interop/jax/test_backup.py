"""Real Orbax restores what `backup restore` gives back."""

import numpy as np
import orbax.checkpoint as ocp


def test_a_step_with_several_items(cli, tmp_path):
    table = np.random.default_rng(0).random((20_000, 32), np.float32)
    with ocp.CheckpointManager(tmp_path / "train") as manager:
        for step in (1, 2):
            table[::100] += 1
            state = {"embed": {"embedding": table}, "dense": np.full((9000, 32), step, np.float32), "step": step}
            manager.save(
                step, args=ocp.args.Composite(state=ocp.args.StandardSave(state), notes=ocp.args.JsonSave({"a": step}))
            )
            manager.wait_until_finished()
            report = cli("backup", "create", "repo", "train", "--json").json
    assert report["added_bytes"] < state["dense"].nbytes + table.nbytes / 50
    cli("backup", "restore", "repo", "out")
    with ocp.CheckpointManager(tmp_path / "out") as manager:
        assert manager.latest_step() == 2
        found = manager.restore(2)
    assert (found["notes"], found["state"]["step"]) == ({"a": 2}, 2)
    assert np.array_equal(found["state"]["embed"]["embedding"], table)
    assert np.array_equal(found["state"]["dense"], state["dense"])
