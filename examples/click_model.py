"""Train a small click model by FTRL through the command line, and reshard it halfway.

    python examples/click_model.py [FOLDER]

The model is logistic regression on two features, a user and an ad. Two stores take the same steps. One stays as it
is; the other moves from 4 mod shards to 8 SparseCores halfway. Their weights and slots end up equal, bit for bit.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

TABLES = {"user": 200, "ad": 50}
STEPS, SAMPLES = 4, 4000

TABLE_LAYOUT = """
[[tables]]
name = "{name}"
rows = {rows}
dim = 1
optimizer = "ftrl"
hyperparameters = {{ learning_rate = 0.5, beta = 1.0, l1 = 0.1 }}
"""


def embedckpt(*arguments):
    print("$ embedckpt", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "embedckpt_cli", *map(str, arguments), "--quiet"], check=True)


def click_chance(weights, ids):
    return 1 / (1 + np.exp(-sum(weights[f"{name}/parameters"][ids[name], 0] for name in TABLES)))


def impressions(step):
    """The ids of some users and ads, and whether each pair led to a click."""
    hidden, random = np.random.default_rng(0), np.random.default_rng(step + 1)
    truth = {f"{name}/parameters": hidden.normal(size=(rows, 1)) for name, rows in TABLES.items()}
    ids = {name: random.integers(rows, size=SAMPLES) for name, rows in TABLES.items()}
    return ids, random.random(SAMPLES) < click_chance(truth, ids)


def create(store):
    layout, initial = store.parent / "layout.toml", store.parent / "initial.npz"
    layout.write_text("".join(TABLE_LAYOUT.format(name=name, rows=rows) for name, rows in TABLES.items()))
    values = {"parameters": 0, "accumulators": 0.1, "linears": 0}
    arrays = {f"{t}/{slot}": np.full((n, 1), v, np.float32) for t, n in TABLES.items() for slot, v in values.items()}
    np.savez(initial, **arrays)
    embedckpt("configure", store, "--layout", layout, "--sharding", "mod", "--num-shards", 4)
    embedckpt("load", store, initial)


def train(store, steps):
    for step in steps:
        weights, (ids, clicked) = store.parent / "weights.npz", impressions(step)
        embedckpt("retrieve", store, weights, "--weights-only", "--overwrite")
        with np.load(weights) as arrays:
            chance = click_chance(arrays, ids)
        print(f"step {step}: log loss {-np.log(np.where(clicked, chance, 1 - chance)).mean():.4f}")
        gradients = (chance - clicked).reshape(-1, 1)
        batches = [store.parent / f"{name}.npz" for name in TABLES]
        for name, batch in zip(TABLES, batches, strict=True):
            samples = np.arange(SAMPLES)
            np.savez(batch, table_name=name, sample_ids=samples, row_ids=ids[name], activation_gradients=gradients)
        embedckpt("update", store, *batches, "--once", f"step-{step}")


def main(folder):
    steady, resharded = folder / "steady", folder / "resharded"
    folder.mkdir(parents=True, exist_ok=True)
    create(steady)
    train(steady, range(STEPS // 2))
    embedckpt("convert", steady, resharded, "--to", "store", "--num-devices", 2, "--cores-per-device", 4)
    for store in (steady, resharded):
        train(store, range(STEPS // 2, STEPS))
    embedckpt("diff", steady, resharded)
    print("The resharded run ended with the same weights.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else temporary))
