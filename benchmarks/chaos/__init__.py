"""Faults on the lab, with jobs flowing: `make chaos`."""
