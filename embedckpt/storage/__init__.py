"""Bytes at a location. Nothing outside this package opens a path."""
