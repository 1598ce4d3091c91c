#!/usr/bin/perl
# Print the share of G and C among the bases on standard input.
use strict;
use warnings;
use List::Util qw(sum);

my @lines = grep { !/^>/ } <STDIN>;
printf "%.0f%%\n", 100 * sum(map { tr/GC// } @lines) / sum(map { tr/ACGT// } @lines);
