"""Our own stored data. docs/store-format.md is its specification."""
