#!/bin/sh
[ "$1" -ge 2 ] || exit 1
echo "done after $1 failures"
