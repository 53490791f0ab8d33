"""Containers of named tensors. A format knows bytes and checksums, and not what a table is."""
