#!/bin/sh
seq 3 | awk '{ print $1 ^ 3 }' >cubes.txt
