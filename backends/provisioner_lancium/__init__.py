"""Pilots as jobs of the Lancium Compute API. See docs/backends/lancium.md."""

from provisioner_lancium.backend import LanciumBackend

__all__ = ["LanciumBackend"]
