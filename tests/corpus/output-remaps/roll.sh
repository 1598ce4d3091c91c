#!/bin/sh
seq "$1" | awk '{ sum += $1 } END { print "mean", sum / NR }' >result.txt
