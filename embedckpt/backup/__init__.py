"""Backup repositories: snapshots of any source, each a whole array per piece and the rows that changed since."""
