"""Whatever is read from a folder is read from a bucket: the same, in few round trips, and little of it twice."""

import json
import tarfile
import zipfile
from contextlib import closing

import h5py
import numpy as np
import pytest
from safetensors.numpy import save_file

from embedckpt.common.dtypes import numpy_dtype
from embedckpt.common.errors import ConflictError, DamagedDataError
from embedckpt.formats import bundle
from embedckpt.formats.registry import open_checkpoint
from embedckpt.storage.location import Location
from embedckpt.storage.scratch import Scratch
from tests import servers
from tests.checkpoints import FOUR, assert_same_bits, random_bits, run_process, tables_in
from tests.formats.single_files import save
from tests.paths import DATA, JAX, TENSORFLOW


def opened(path):
    return closing(open_checkpoint(Location.parse(path), None, Scratch()))


def everything(path):
    with opened(path) as reader:
        values = {t.key: np.empty(t.size, numpy_dtype(t.dtype)) for t in reader.contents.tensors}
        for key, out in values.items():
            reader.read(key, 0, out[: out.size // 2])
            reader.read(key, out.size // 2, out[out.size // 2 :])
        reader.check()
        return reader.contents, {key: out.tobytes() for key, out in values.items()}


@pytest.mark.parametrize(
    ("folder", "inside"),
    [
        (TENSORFLOW / "tf2-mid-level", ""),
        (TENSORFLOW / "tf2-mid-level", "/ckpt-1"),
        (TENSORFLOW / "tf2-mid-level", "/ckpt-1.index"),
        (TENSORFLOW / "tf2-max-shard-size", "/checkpoint"),
        (TENSORFLOW / "saved-model", "/export"),
        (DATA / "keras/keras3-centered.keras", ""),
        (DATA / "keras/keras2-ftrl.h5", ""),
        (DATA / "keras/keras3-sgd.npz", ""),
        (JAX / "stacked-ftrl/source", ""),
        (JAX / "plain-no-ocdbt/checkpoint", ""),
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_a_fixture_reads_as_it_does_locally(bucket, folder, inside):
    url = servers.upload(folder, f"{bucket}/{folder.name}")
    assert everything(url + inside) == everything(f"{folder}{inside}")


def write_h5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for key, values in arrays.items():
            file.create_dataset(key, data=values, **options)


def write_keras(path, arrays):
    write_h5(path.parent.parent / "weights.h5", arrays)
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(path.parent.parent / "weights.h5", "model.weights.h5")


def write_shards(path, arrays):
    for key, values in arrays.items():
        save_file({key: values}, path.parent / f"{key}.safetensors")
    path.write_text(json.dumps({"weight_map": {key: f"{key}.safetensors" for key in arrays}}))


WRITERS = {
    "stored.npz": lambda path, arrays: np.savez(path, **arrays),
    "deflated.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "fortran.npz": lambda path, arrays: np.savez(path, **{k: np.asfortranarray(a) for k, a in arrays.items()}),
    "plain.h5": write_h5,
    "chunked.h5": lambda path, arrays: write_h5(path, arrays, chunks=(256, 16), compression="lzf"),
    "model.keras": write_keras,
    "one.safetensors": lambda path, arrays: save_file(arrays, path),
    "model.safetensors.index.json": write_shards,
    "tf": lambda path, arrays: save(bundle, path, arrays),
}


@pytest.mark.parametrize("name", WRITERS)
def test_little_is_fetched_twice(bucket, proxy, tmp_path, name):
    arrays = {key: random_bits(np.random.default_rng(0), 24_000, 16) for key in "abc"}
    (folder := tmp_path / "source").mkdir()
    WRITERS[name](folder / name, arrays)
    servers.upload(folder, bucket)
    assert everything(f"{bucket}/{name}")[1] == {key: values.tobytes() for key, values in arrays.items()}
    assert proxy.bytes_down < 1.1 * sum(path.stat().st_size for path in folder.rglob("*"))


def test_an_archive(bucket, tmp_path):
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as archive:
        archive.add(JAX / "stacked-ftrl/source", "source")
    assert everything(servers.upload(tmp_path / "a.tgz", f"{bucket}/a.tgz")) == everything(tmp_path / "a.tgz")


def test_a_source_is_recognised_from_two_listings(bucket, proxy, cli):
    url = servers.upload(FOUR.folder, f"{bucket}/run")
    assert cli("inspect", url, "--source-layout", FOUR.config, "--json").json["format"] == "tf"
    assert sum(request.names("prefix=") for request in proxy.log) == 2
    assert proxy.requests <= 7


def test_the_layout_may_be_in_the_bucket_too(bucket, cli):
    url = servers.upload(FOUR.folder, bucket)
    cli("convert", url, "out.npz", "--source-layout", f"{url}/config.pbtxt", "--tables-only")
    assert_same_bits(tables_in("out.npz"), FOUR.expected)


def test_the_checkpoint_file_may_name_urls(bucket):
    servers.upload(TENSORFLOW / "tf2-mid-level", f"{bucket}/run")
    servers.write(f"{bucket}/best/checkpoint", f'model_checkpoint_path: "{bucket}/run/ckpt-1"'.encode())
    with opened(f"{bucket}/best") as reader:
        assert str(reader.location) == f"{bucket}/run/ckpt-1"
        assert "leads elsewhere" in reader.warnings[0]
    servers.write(f"{bucket}/run/checkpoint", b'model_checkpoint_path: "gs://the-original/ckpt-1"')
    with opened(f"{bucket}/run") as reader:
        assert str(reader.location) == f"{bucket}/run/ckpt-1"


@pytest.fixture
def interleaved(cli, tmp_path):
    """A TensorFlow checkpoint of 8 SparseCores, and its two tables: one too large to be read whole."""
    rng = np.random.default_rng(1)
    tables = {"large": random_bits(rng, 50_001, 13), "small": random_bits(rng, 77, 5)}
    np.savez("plain.npz", **tables)
    named = ("--source-table", "large", "--source-table", "small")
    cli("convert", "plain.npz", "cores", "--to", "tf", *named, "--num-devices", 2, "--device-kind", "v5p")
    return tmp_path / "cores", {f"{name}/parameters": values for name, values in tables.items()}


@pytest.mark.parametrize("faults", [{}, {"errors": 0.1, "resets": 0.1, "seed": 3}], ids=["sound", "faulty"])
def test_interleaved_rows_come_out_in_order(bucket, proxy, cli, interleaved, faults):
    folder, tables = interleaved
    servers.upload(folder, bucket)
    proxy.set(**faults)
    cli("convert", bucket, "out.npz", "--tables-only")
    assert_same_bits(tables_in("out.npz"), tables)
    assert proxy.faults or proxy.bytes_down < 1.1 * sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("change", [servers.remove, lambda url: servers.write(url, b"shorter")])
def test_a_source_that_is_replaced_midway(bucket, tmp_path, change):
    save_file({"a": np.zeros(100_000, np.float32)}, tmp_path / "a.safetensors")
    with opened(url := servers.upload(tmp_path / "a.safetensors", f"{bucket}/a.safetensors")) as reader:
        change(url)
        with pytest.raises(ConflictError):
            reader.read("a", 0, np.empty(10, np.float32))


def test_damage_in_what_was_not_asked_for_is_found(bucket, tmp_path):
    save(bundle, tmp_path / "tf", {"a": np.zeros(100_000, np.float32)})
    [data] = (tmp_path / "tf").glob("*.data-*")
    data.write_bytes(data.read_bytes()[:-1] + b"!")
    with opened(servers.upload(tmp_path / "tf", bucket)) as reader:
        reader.read("a", 500, np.empty(10, np.float32))
        with pytest.raises(DamagedDataError, match="checksum"):
            reader.check()


def test_many_small_tensors(bucket, cli, tmp_path):
    arrays = {f"dense{number:02d}": np.full(20_000, number + 1, np.float32) for number in range(40)}
    save(bundle, tmp_path / "tf", arrays)
    servers.upload(tmp_path / "tf", bucket)
    cli("convert", bucket, "out.npz")
    with np.load("out.npz") as written:
        assert_same_bits({key: written[f"__other__/{key}"] for key in arrays}, arrays)
    for data in (tmp_path / "tf").glob("*.data-*"):
        data.write_bytes(data.read_bytes().replace(arrays["dense07"][:2].tobytes(), bytes(8), 1))
    servers.upload(tmp_path / "tf", bucket)
    assert '"dense07" fails its checksum' in cli("convert", bucket, "other.npz", code=3).err


def test_failures_are_told_apart(bucket, proxy, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    url = servers.upload(DATA / "keras/keras2-ftrl.h5", f"{bucket}/model.h5")
    assert "no such file" in cli("inspect", f"{bucket}/absent", code=2).err
    assert "no such bucket" in cli("inspect", f"{bucket[:5]}no-such-bucket/x", code=2).err
    assert "scratch space" in cli("convert", url, "out.npz", "--scratch", bucket, code=2).err
    assert "--max-memory" in cli("convert", url, "out.npz", "--max-memory", "128MiB", code=2).err
    cli("convert", DATA / "keras/keras2-ftrl.h5", "local.npz", "--max-memory", "128MiB")
    proxy.set(rule=lambda request: servers.Fault.FORBIDDEN)
    assert "refused" in cli("inspect", url, code=5).err
    for first_failure in range(1, 5):
        proxy.set(fail_from=first_failure)
        assert bucket in cli("convert", url, "out.npz", code=5).err
    assert not (tmp_path / "out.npz").exists()


def test_a_profile_is_used_with_no_word_on_stderr(bucket, monkeypatch, tmp_path):
    url = servers.upload(TENSORFLOW / "tf2-mid-level", bucket)
    (tmp_path / "credentials").write_text("[other]\naws_access_key_id = testing\naws_secret_access_key = testing\n")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_PROFILE", "other")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "absent"))
    done = run_process("inspect", url)
    assert (done.returncode, done.stderr) == (0, "")
