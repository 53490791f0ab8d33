"""TensorFlow checkpoints (tensor bundles), read and written without TensorFlow."""

from embedckpt.formats.bundle.finding import open_reader, recognises

__all__ = ["open_reader", "recognises"]
