#!/bin/sh
# A CI gate for a migration: AFTER must be sound, and hold exactly what BEFORE holds.
#
#   ci_gate.sh BEFORE AFTER [options of `embedckpt diff`]
#
# The reports are left in $REPORTS (default: reports/). The exit code is that of the first check that fails:
# 1 for bad values or differences, 3 for damage, anything else if the question could not be answered.
set -u

if [ $# -lt 2 ]; then
    echo "usage: $0 BEFORE AFTER [options of embedckpt diff]" >&2
    exit 2
fi
before=$1
after=$2
shift 2
reports=${REPORTS:-reports}
mkdir -p "$reports" || exit 5

# check NAME ARGUMENTS...: run a command, keep its JSON, and stop unless it succeeds.
check() {
    embedckpt "$@" --json >"$reports/$1.json" && return
    code=$?
    echo "gate failed: embedckpt $1 exited $code; see $reports/$1.json" >&2
    exit "$code"
}

# verify_after OPTIONS...: verify what `diff` will read as B, by turning its --b- options into those of `verify`.
verify_after() {
    keep=false
    for word; do
        shift
        if $keep; then
            keep=false
            set -- "$@" "$word"
            continue
        fi
        case $word in
        --b-layout* | --b-sharding* | --b-table*) word=--source-${word#--b-} ;;
        --b-*) word=--${word#--b-} ;;
        *) continue ;;
        esac
        case $word in *=* | --allow-mixed) ;; *) keep=true ;; esac
        set -- "$@" "$word"
    done
    check verify "$after" "$@"
}

verify_after "$@"
check diff "$before" "$after" "$@"
echo "gate passed: $after is sound and equals $before"
