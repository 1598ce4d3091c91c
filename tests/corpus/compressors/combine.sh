#!/bin/bash
set -euo pipefail
{ bzcat camera.bz2; xzcat radar.xz; zstdcat sonar.zst; } >all.txt
tar --zstd -cf all.tar.zst all.txt
tar -xOf all.tar.zst
