#!/bin/sh
tar -czf input.tar.gz masses.txt
