#!/bin/sh
awk '$3 == "good" { printf "JOB t%s search.sub\nVARS t%s from=\"%s\" to=\"%s\"\n", $1, $1, $1, $2 }' segments.txt >search.dag
