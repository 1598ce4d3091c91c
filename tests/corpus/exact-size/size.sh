#!/bin/sh
grep -E '^Total(Cpus|Memory) =' "$_CONDOR_MACHINE_AD" | sort
