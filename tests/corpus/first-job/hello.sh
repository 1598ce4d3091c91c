#!/bin/bash
echo "Hello from job $1"
whoami >/dev/null && hostname >/dev/null && date >/dev/null
