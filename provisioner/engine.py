"""One cycle: observe, learn, fit, plan, act."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from provisioner.config.settings import Settings
from provisioner.model import Snapshot
from provisioner.planning import Plan
from provisioner.sources import SourceState
from provisioner.state import Evidence


@dataclass(frozen=True)
class Cycle:
    """What one cycle saw and decided. Nothing changes it later, so any thread may read it."""

    settings: Settings
    snapshot: Snapshot
    evidence: Evidence
    plan: Plan
    sources: tuple[SourceState, ...] = ()
    acted: bool = False  # False in a dry run, and on a replica that is not the leader
    seconds: float = 0
    errors: Mapping[str, str] = field(default_factory=dict)  # backend -> its latest failed launch or removal
    launches: Mapping[str, int] = field(default_factory=dict)  # backend -> all that it has accepted
    token_expiry: Mapping[str | None, float] = field(default_factory=dict)  # by backend; None is the pool's

    def answered(self, kind: str) -> bool:
        return any(source.ok for source in self.sources if source.kind == kind)
