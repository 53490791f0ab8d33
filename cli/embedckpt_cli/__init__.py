"""The `embedckpt` command: parse, call the library, print."""
