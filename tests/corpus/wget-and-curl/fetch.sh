#!/bin/bash
# Print the lines of the sample that are not in the reference.
set -euo pipefail
wget --quiet "$1/reference.txt.gz"
gunzip reference.txt.gz
curl --silent --fail "$1/sample.txt" | grep -vxFf reference.txt
