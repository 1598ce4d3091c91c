#!/bin/bash
# Print how many words a compressed text has, and its most frequent word.
set -euo pipefail
gzip --decompress --stdout "$1" | tr '[:upper:]' '[:lower:]' | grep -oE '[a-z]+' >"$TMPDIR/words"
echo "$(wc -l <"$TMPDIR/words") words"
sort "$TMPDIR/words" | uniq -c | sort -k1,1nr -k2 | awk 'NR == 1 { print $2 ": " $1 " times" }'
