#!/bin/bash
set -euo pipefail
mkdir -p "$HOME/.config/plot"
echo "dpi=300" >"$HOME/.config/plot/settings"
python3 -c 'import pathlib; print(pathlib.Path("~/.config/plot/settings").expanduser().read_text(), end="")'
# This is the job's own directory, so that no other job finds these settings.
cat .config/plot/settings
