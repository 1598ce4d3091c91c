"""Planning: a pure function of the snapshot, the settings and the evidence."""

from provisioner.planning.planner import plan
from provisioner.planning.results import Plan

__all__ = ["Plan", "plan"]
