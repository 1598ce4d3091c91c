#!/bin/sh
# The lab's GPU is simulated, so ask HTCondor and not nvidia-smi.
grep -o 'Tesla V100' "$_CONDOR_MACHINE_AD" | sort -u
echo "$CUDA_VISIBLE_DEVICES" | tr , '\n' | grep -c '^GPU-'
