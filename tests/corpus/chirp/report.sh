#!/bin/bash
set -euo pipefail
condor_chirp fetch events.txt copy.tmp
grep -c muon copy.tmp >count.tmp
condor_chirp set_job_attr MuonsFound "$(cat count.tmp)"
condor_chirp put count.tmp muons.txt
rm ./*.tmp
