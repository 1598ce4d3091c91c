#!/bin/bash
set -euo pipefail
unzip -q survey.zip
cat survey/*.csv | grep -c ',yes$' >yes.txt
zip -q results.zip yes.txt
unzip -p results.zip yes.txt
