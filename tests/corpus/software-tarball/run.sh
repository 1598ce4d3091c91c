#!/bin/bash
set -e
tar -xzf packages.tar.gz
export PYTHONPATH=$PWD/packages
python3 -m kelvin "$1"
