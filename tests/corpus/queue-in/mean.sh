#!/bin/sh
awk '{ sum += $1 } END { print sum / NR }' readings.txt >mean.txt
