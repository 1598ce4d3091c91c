"""Learning and planning: pure functions of the snapshot, the settings, the evidence and the time."""

from provisioner.planning.evidence import Evidence
from provisioner.planning.learning import learn
from provisioner.planning.planner import plan
from provisioner.planning.results import Plan

__all__ = ["Evidence", "Plan", "learn", "plan"]
