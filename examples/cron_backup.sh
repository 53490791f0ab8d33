#!/bin/sh
# An hourly backup: snapshot SOURCE, thin out old snapshots, and check what is left.
#
#   17 * * * *  cron_backup.sh /backups /train/ranker ranker
#
# Success prints nothing, so cron sends mail only on failure. It waits up to $WAIT seconds (default: 600) for a
# checkpoint that changes while it is read, or for another job on the same series.
set -eu

if [ $# -ne 3 ]; then
    echo "usage: $0 REPO SOURCE SERIES" >&2
    exit 2
fi
wait=${WAIT:-600}

embedckpt backup create "$1" "$2" --name "$3" --wait "$wait" --quiet
embedckpt backup prune "$1" --name "$3" --keep-last 24 --keep-daily 30 --keep-monthly 12 --wait "$wait" --quiet
embedckpt verify "$1" --quiet
