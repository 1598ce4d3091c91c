#!/bin/sh
# The lab's GPU is simulated, so ask HTCondor and not nvidia-smi.
awk '$1 == "GPUs_GlobalMemoryMb" { print $3, "MiB" }' "$_CONDOR_MACHINE_AD"
