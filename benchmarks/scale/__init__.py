"""Speed and memory at scale, on the lab: `make bench`."""
