"""`backup create`, `list`, `restore` and `prune`."""

from __future__ import annotations

from embedckpt.operations.backup.create import BackupReport, backup_create
from embedckpt.operations.backup.listing import BackupListReport, backup_list
from embedckpt.operations.backup.prune import PruneReport, backup_prune
from embedckpt.operations.backup.restore import backup_restore

__all__ = [
    "BackupListReport",
    "BackupReport",
    "PruneReport",
    "backup_create",
    "backup_list",
    "backup_prune",
    "backup_restore",
]
