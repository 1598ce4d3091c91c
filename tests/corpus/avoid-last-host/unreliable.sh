#!/bin/sh
[ "$1" -ge 1 ] || exit 1
echo "done after $1 failure"
