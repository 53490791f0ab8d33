"""What users do today: restore with TensorFlow, deal the rows to shards, save, and make it durable.

Usage: python tensorflow_reshard.py CHECKPOINT OUTPUT SHARDS
"""

import os
import sys
from pathlib import Path

import tensorflow as tf
from tensorflow.python.tpu.tpu_embedding_v3_utils import shard_table


def main(source: str, output: Path, shards: int) -> None:
    reader = tf.train.load_checkpoint(source)
    keys = sorted(reader.get_variable_to_shape_map())
    tensors = [shard_table(shards, tf.constant(reader.get_tensor(key))) for key in keys]
    tf.raw_ops.SaveV2(
        prefix=str(output / "ckpt"), tensor_names=keys, shape_and_slices=[""] * len(keys), tensors=tensors
    )
    for path in (*output.iterdir(), output):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
