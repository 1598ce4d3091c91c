#!/bin/bash
set -euo pipefail
find data/raw -name '*.txt' | while read -r file; do
    mkdir -p "$(dirname "${file/raw/calibrated}")"
    awk '{ print $1 - 100 }' "$file" >"${file/raw/calibrated}"
done
