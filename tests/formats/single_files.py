"""Writing, reading and damaging checkpoints through any format's module."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise

import numpy as np

from embedckpt.common.dtypes import dtype_name, numpy_dtype
from embedckpt.common.errors import EmbedckptError
from embedckpt.formats.base import Contents, Tensor
from embedckpt.storage.location import Location
from embedckpt.storage.scratch import Scratch


def at(path):
    return Location(str(path))


def opened(module, path):
    return closing(module.open_reader(at(path), None, Scratch()))


def noise(tensor, seed=0):
    """Random bits, NaN payloads and all, as a flat array."""
    top = 2 if tensor.dtype == "bool" else 256
    return np.random.default_rng(seed).integers(0, top, tensor.nbytes, np.uint8).view(numpy_dtype(tensor.dtype))


def in_random_windows(tensors, act, seed=0):
    """Call `act(key, start, stop)` over every element once, in a random order and from several threads."""
    rng = random.Random(seed)
    windows = []
    for tensor in tensors:
        cuts = sorted({0, tensor.size, *(rng.randint(0, tensor.size) for _ in range(5))})
        windows += [(tensor.key, *window) for window in pairwise(cuts)]
    rng.shuffle(windows)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda window: act(*window), windows))


def write(module, path, contents, values, overwrite=False, seed=0):
    with module.open_writer(at(path), contents, overwrite) as writer:
        in_random_windows(contents.tensors, lambda key, a, b: writer.write(key, a, values[key][a:b]), seed)
        writer.publish()


def save(module, path, arrays, **fields):
    tensors = tuple(Tensor(key, dtype_name(array.dtype), array.shape) for key, array in arrays.items())
    write(module, path, Contents("test", tensors, **fields), {key: a.reshape(-1) for key, a in arrays.items()})


def read(module, path):
    """The contents, and every tensor's values: in its shape, or flat if it is encoded."""
    with opened(module, path) as reader:
        tensors = reader.contents.tensors
        values = {tensor.key: np.empty(tensor.size, numpy_dtype(tensor.dtype)) for tensor in tensors}
        in_random_windows(tensors, lambda key, a, b: reader.read(key, a, values[key][a:b]), seed=1)
        reader.check()
    shaped = {t.key: values[t.key].reshape(t.shape) for t in tensors if t.encoded_size is None}
    return reader.contents, values | shaped


def bits(arrays):
    """Arrays in a form that compares bit for bit, whatever their byte order."""
    little = {
        key: np.asarray(a, a.dtype.newbyteorder("<") if a.dtype.byteorder == ">" else None) for key, a in arrays.items()
    }
    return {key: (dtype_name(a.dtype), a.shape, a.tobytes()) for key, a in little.items()}


def survivors(module, path, rounds, seed=0):
    """Flip a bit of the file or cut it, many times over, and yield whatever is read without one of our errors."""
    rng = random.Random(seed)
    original = path.read_bytes()
    for _ in range(rounds):
        data = bytearray(original)
        if rng.random() < 0.15:
            del data[rng.randrange(len(data)) :]
        else:
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        path.write_bytes(data)
        try:
            module.recognises(at(path))
            with opened(module, path) as reader:
                values = {}
                for tensor in reader.contents.tensors:
                    values[tensor.key] = np.empty(min(tensor.size, 10_000), numpy_dtype(tensor.dtype))
                    reader.read(tensor.key, 0, values[tensor.key])
                reader.check()
        except EmbedckptError:
            continue
        yield reader.contents, values
    path.write_bytes(original)
