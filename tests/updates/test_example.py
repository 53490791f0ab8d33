import re
import runpy

import embedckpt
from embedckpt_cli.main import run
from tests.checkpoints import COMMAND, assert_same_bits, tables_in
from tests.paths import ROOT


def test_the_click_model_learns_and_resharding_changes_nothing(tmp_path, capsys, monkeypatch):
    def in_this_process(command, check):
        assert command[: len(COMMAND)] == COMMAND
        assert run(command[len(COMMAND) :]) == 0

    monkeypatch.setattr("subprocess.run", in_this_process)  # it starts a score of commands
    runpy.run_path(ROOT / "examples" / "click_model.py")["main"](tmp_path)
    losses = [float(loss) for loss in re.findall(r"log loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < 0.85 * losses[0]
    for name, shards in (("steady", 4), ("resharded", 8)):
        embedckpt.retrieve(tmp_path / name, tmp_path / f"{name}.npz")
        assert embedckpt.inspect(tmp_path / name).placement.num_shards == shards
    assert_same_bits(tables_in(tmp_path / "resharded.npz"), tables_in(tmp_path / "steady.npz"))
