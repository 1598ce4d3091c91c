#!/bin/sh
[ "$1" = 0 ] && tar -xzf output.tar.gz
