"""Writing edits files and vocabularies, and what an edit should give, in plain NumPy."""

import math
from pathlib import Path

import ml_dtypes
import numpy as np
import tomli_w

import embedckpt

MASK = 2**64 - 1


def write_edits(folder, **tables):
    """`old_vocabulary` and `new_vocabulary` are lists of tokens, which go into files beside the edits."""
    for number, edit in enumerate(tables.values()):
        for key in edit.keys() & {"old_vocabulary", "new_vocabulary"}:
            (Path(folder) / f"{key}{number}.txt").write_text("".join(f"{token}\n" for token in edit[key]))
    named = {
        name: {key: f"{key}{number}.txt" if key.endswith("_vocabulary") else value for key, value in edit.items()}
        for number, (name, edit) in enumerate(tables.items())
    }
    path = Path(folder) / "edits.toml"
    path.write_text(tomli_w.dumps({"tables": named}))
    return path


def arrays_of(checkpoint, **options):
    """Every slot of a checkpoint or a store in id order, in its own dtype."""
    path = Path(f"{checkpoint}-read.npz")
    report = embedckpt.convert(checkpoint, path, overwrite=True, tables_only=True, **options)
    with np.load(path) as file:
        return {f"{t.name}/{s.name}": file[f"{t.name}/{s.name}"].view(s.dtype) for t in report.tables for s in t.slots}


def splitmix(state, index):
    z = (state + (index + 1) * 0x9E3779B97F4A7C15) & MASK
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & MASK
    return z ^ z >> 31


def normal(seed, row, column):
    """As the manual gives it."""
    high, low = divmod(splitmix(splitmix(splitmix(seed, 0), row), column), 2**32)
    return math.sqrt(-2 * math.log((high + 0.5) / 2**32)) * math.cos(2 * math.pi * low / 2**32)


def rounded(values, dtype):
    """To nearest even, straight from float64."""
    values = np.asarray(values, np.float64)
    if dtype == "bfloat16":
        fraction, exponent = np.frexp(values)
        return np.ldexp(np.rint(fraction * 256) / 256, exponent).astype(ml_dtypes.bfloat16)
    return values.astype(dtype)


def old_ids_of(edit, rows):
    if "old_vocabulary" not in edit:
        return [row if row < rows else -1 for row in range(edit.get("rows", rows))]
    before, after, new_before, new_after = (
        edit.get(f"{table}_oov_{end}", edit.get(f"oov_{end}", 0))
        for table in ("old", "new")
        for end in ("before", "after")
    )
    numbers = {token: before + number for number, token in enumerate(edit["old_vocabulary"])}
    first = range(before) if before == new_before else [-1] * new_before
    last = range(rows - after, rows) if after == new_after else [-1] * new_after
    return [*first, *(numbers.get(token, -1) for token in edit["new_vocabulary"]), *last]


def expected_after(arrays, **tables):
    """For float32 tables of SGD, Adagrad, Momentum and FTRL, each staying as it is or entering Adagrad or FTRL."""
    result = {key: values for key, values in arrays.items() if key.rpartition("/")[0] not in tables}
    for name, edit in tables.items():
        if not edit.get("drop"):
            slots = {key.rpartition("/")[2]: v for key, v in arrays.items() if key.rpartition("/")[0] == name}
            result |= {f"{edit.get('rename', name)}/{slot}": v for slot, v in _edited(slots, edit).items()}
    return result


def _edited(old, edit):
    (rows, dim), dtype = old["parameters"].shape, edit.get("dtype", "float32")
    old_ids = np.array(old_ids_of(edit, rows))
    is_new = old_ids[:, None] < 0
    fresh = old["parameters"].mean(0, np.float64) if edit.get("new_rows") == "mean" else 0
    if edit.get("new_rows") == "normal":
        fresh = edit["stddev"] * np.array(
            [[normal(edit["seed"], r, c) for c in range(dim)] for r in range(len(old_ids))]
        )
    initial = {"parameters": fresh, "accumulators": 0.1, "momenta": 0, "linears": 0}
    slots = {"adagrad": ["accumulators"], "ftrl": ["accumulators", "linears"]}.get(edit.get("optimizer"), old)
    new = {
        slot: np.where(is_new, np.float64(initial[slot]), old[slot][old_ids])
        if slot in old
        else np.full((len(old_ids), dim), initial[slot])
        for slot in ("parameters", *slots)
    }
    new = {slot: rounded(values, dtype) for slot, values in new.items()}
    if "linears" in new:
        w, a = (new[slot].astype(np.float64) for slot in ("parameters", "accumulators"))
        given = edit.get("hyperparameters", {})
        rate, l1, l2, beta = given.get("learning_rate", 1), *(given.get(name, 0) for name in ("l1", "l2", "beta"))
        with np.errstate(invalid="ignore"):
            derived = rounded(0 - w * ((np.sqrt(a) + beta) / rate + 2 * l2) - np.sign(w) * l1, dtype)
        new["linears"] = np.where(is_new | ("linears" not in old), derived, new["linears"])
    return new
