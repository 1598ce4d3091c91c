#!/bin/sh
if [ "$(date +%s)" -ge "$1" ]; then echo "the target has risen"; else echo "too early"; fi
