#!/bin/sh
memory=$(awk '$1 == "Memory" { print $3 }' "$_CONDOR_MACHINE_AD")
[ "$memory" -ge 1200 ] || exit 2
echo "assembled with $memory MiB"
