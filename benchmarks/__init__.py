"""Measurements on the lab; docs/performance.md has the figures."""
