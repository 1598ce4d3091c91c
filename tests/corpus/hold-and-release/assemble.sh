#!/bin/sh
# The argument is the memory that the program may use.
[ "$1" -ge 1200 ] || exit 2
echo "assembled with $1 MiB"
