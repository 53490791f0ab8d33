"""One module per job. The package root exports their entry points."""
