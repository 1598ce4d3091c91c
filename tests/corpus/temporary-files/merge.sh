#!/bin/bash
# Sort more than fits in the buffer, in each usual place for temporary files. Then run a program from there.
set -euo pipefail
for place in "$TMPDIR" /tmp /var/tmp; do
    program=$(mktemp -p "$place")
    printf '#!/bin/sh\ntail -n 1\n' >"$program"
    chmod +x "$program"
    seq 20000 | sort --buffer-size=64K --temporary-directory="$place" | "$program"
    rm "$program"
done
