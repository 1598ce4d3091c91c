"""The nodes that new pilots should stay away from."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from provisioner.model import FlavorId, Pilot
from provisioner.state import Evidence
from provisioner.state.black_holes import BlackHole
from provisioner.state.failures import FAILURES_TO_PAUSE, OfMadeFor, OnNode
from provisioner.state.faults import Fault, PilotFailure


class BadNodes(NamedTuple):
    avoided: Mapping[FlavorId, tuple[str, ...]]  # never used
    suspect: Mapping[FlavorId, tuple[str, ...]]  # used only if there is no other
    to_blame_for: frozenset[str]  # pilots whose failure says nothing about their flavor


def find(now: float, avoid_for: float, evidence: Evidence) -> BadNodes:
    found = list(_with_black_holes(evidence))
    to_blame_for: set[str] = set()
    for failures, is_bad in _with_failures(evidence):
        if is_bad:
            to_blame_for.update(each.pilot.name for each in failures)
        if now - failures[-1].at < avoid_for:
            found.append((failures[-1].pilot, is_bad))
    avoided: dict[FlavorId, tuple[str, ...]] = {}
    suspect: dict[FlavorId, tuple[str, ...]] = {}
    for flavor, node, is_bad in sorted({(p.group.flavor_id, p.node, bad) for p, bad in found if p.node}):
        nodes = avoided if is_bad else suspect
        nodes[flavor] = (*nodes.get(flavor, ()), node)
    return BadNodes(avoided, suspect, frozenset(to_blame_for))


def _with_failures(evidence: Evidence) -> Iterator[tuple[Sequence[PilotFailure], bool]]:
    """The failures on each such node, and whether the node is known to be bad."""
    history, streaks = evidence.failures, defaultdict(list)
    for failure in sorted((*history.of_fault(Fault.BROKEN), *_of_made_for(evidence)), key=lambda f: f.at):
        scope = OnNode(failure.pilot.group.flavor_id, failure.pilot.node)
        if scope.node and failure.pilot.created > history.last_success(scope):
            streaks[scope].append(failure)
    for streak in streaks.values():
        if len(streak) >= FAILURES_TO_PAUSE:
            # This node has had no success since the first failure, so such a pilot worked on another node.
            yield (
                streak,
                any(history.last_success(_alike(each.pilot)) >= each.pilot.created for each in streak),
            )


def _alike(pilot: Pilot) -> FlavorId | OfMadeFor:
    return OfMadeFor.of(pilot).all_alike if any(pilot.made_for) else pilot.group.flavor_id


def _of_made_for(evidence: Evidence) -> Iterator[PilotFailure]:
    """Unless the same image or user has worked since, it may be the cause. Then one failure counts."""
    latest = {}
    for failure in evidence.failures.of_fault(Fault.MADE_FOR):
        pilot = failure.pilot
        if evidence.failures.last_success(OfMadeFor.of(pilot)) >= pilot.created:
            yield failure
        elif not failure.blames_job_image:
            latest[pilot.group.flavor_id, pilot.node, evidence.owner_of(pilot)] = failure
    yield from latest.values()


def _with_black_holes(evidence: Evidence) -> Iterator[tuple[Pilot, bool]]:
    """A pilot on each, and whether the node is known to be bad."""
    yield from ((hole.pilot, hole.node_is_bad) for hole in evidence.black_holes.found.values())
    for only, *others in evidence.pilots.by_group.values():
        if not others and evidence.black_holes.is_suspicious(only.pilot.name):
            yield only.pilot, False  # a peer on another node will tell


def warnings(evidence: Evidence) -> Iterator[str]:
    """One for each node with a black hole. Its text does not change, so that it is logged once."""
    by_node: dict[tuple[str, str], BlackHole] = {}
    for hole in evidence.black_holes.found.values():
        by_node.setdefault((hole.pilot.group.backend, hole.pilot.node), hole)
    for (backend, node), hole in by_node.items():
        pilot = f"{hole.pilot.name} on node {node}" if node else hole.pilot.name
        avoided = " New pilots avoid the node." if hole.node_is_bad else ""
        yield (
            f"backend {backend}: jobs end within seconds on pilot {pilot}, but not on other pilots.{avoided}"
            " Check its jobs with condor_history. If they fail, delete the pilot and repair the node"
        )
