#!/bin/sh
seq "$1" "$2" | awk '{ sum += $1 } END { print sum }'
