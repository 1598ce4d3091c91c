#!/bin/bash
set -euo pipefail
mkdir -p "/tmp/$USER"
work=$(mktemp -d "/tmp/$USER/run.XXXXXX")
trap 'rm -r "$work"' EXIT
seq 1000 >"$work/numbers"
tail -n 1 "$work/numbers"
[ "$USER" = "$(id -un)" ]
