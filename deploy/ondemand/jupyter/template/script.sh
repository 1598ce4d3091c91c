#!/bin/bash
# The log goes straight to the home, so that it can be read while the job runs, and after a removal.
exec >jupyter.log 2>&1
config=$PWD/jupyter_config.py
export SHELL=/bin/bash
cd || exit 1
# A shell starts its background commands with SIGINT ignored, and Jupyter's terminals would inherit that.
exec env --default-signal jupyter-lab --no-browser --config="$config"
