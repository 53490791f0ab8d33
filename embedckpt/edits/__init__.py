"""Migration edits: a source that shows another source's tables resized, remapped, re-optimised, cast or renamed."""
