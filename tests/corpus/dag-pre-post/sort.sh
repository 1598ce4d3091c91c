#!/bin/sh
set -e
tar -xzf input.tar.gz
sort -n masses.txt >sorted.txt
tar -czf output.tar.gz sorted.txt
