"""What the ledger must be told of the pilots after each cycle. Pure."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from provisioner.engine import Cycle
from provisioner.ledger.records import Cursor, Gap, PilotRecord, Source, Unfinished
from provisioner.model import Cause, Pilot, State
from provisioner.state.pilots import ActivePilot
from provisioner.usage import JobRun

CLOCK_MARGIN = 60  # between a pilot's creation and the first reading that is sure to list it
KEPT_FOR_THE_LEDGER = 3600  # an ended pilot is removed after this long, even if the ledger cannot be written
REMEMBERED = 86400  # for so long, a job's run can show that a vanished pilot lived longer

VANISHED = "pilots vanished while it was not read, so their last hours may be missing"
NOT_WRITTEN = "pilots were started while the ledger could not be written, and some may be missing"


@dataclass
class Changes:
    pilots: list[PilotRecord] = field(default_factory=list)
    cursors: dict[Source, Cursor] = field(default_factory=dict)
    gaps: list[Gap] = field(default_factory=list)
    ended: list[Pilot] = field(default_factory=list)  # those among the records that the backend still lists


class PilotRecords:
    def __init__(self, unfinished: Unfinished) -> None:
        self.open = {record.name: record for record in unfinished.pilots}
        self._read_at = {s.name: c.until for s, c in unfinished.cursors.items() if s.kind == "backend"}
        self._resumed_from = dict(self._read_at)  # of the backends that have not been read since
        self._active: Mapping[str, ActivePilot] = {}  # those whose records are up to date
        self._ended: set[str] = set()  # likewise
        self._vanished: dict[str, tuple[PilotRecord, float]] = {}  # each with the latest time of its end
        self._last_run_ended: dict[str, float] = {}  # by open pilot

    def has_ended(self, name: str) -> bool:
        """Whether the end of a listed pilot has been given, or was in the ledger already."""
        return name in self._ended

    def changes(self, cycle: Cycle, missed: Iterable[Pilot] = ()) -> Changes:
        """`missed` are ended pilots of earlier cycles that were not given."""
        now, pilots, changes = cycle.snapshot.now, cycle.evidence.pilots, Changes()
        unread = cycle.snapshot.unread
        read_at = {s.name: now - s.age for s in cycle.sources if s.kind == "backend" and s.name not in unread}
        active = pilots.active
        if unread:  # an old reading may list a pilot whose end another leader has recorded
            active = {name: each for name, each in active.items() if each.pilot.group.backend not in unread}
        for name, each in active.items():
            last = self._active.get(name)
            if last is each or (
                last and last.pilot is each.pilot and last.state is each.state and last.listed
            ):
                continue
            if each.listed and not each.pilot.inherited:
                record = self._record(each.pilot, each, now)
                if record != self.open.get(name):
                    self.open[name] = record
                    changes.pilots.append(record)
        self._active = active
        for pilot in {each.name: each for each in (*missed, *pilots.ended.values())}.values():
            if pilot.name not in self._ended and not pilot.inherited and not self._was_recorded(pilot):
                changes.pilots.append(self._record(pilot, None, now))
                changes.ended.append(pilot)
                self.open.pop(pilot.name, None)
        self._ended = set(pilots.ended)
        self._end_vanished(cycle, read_at, changes)
        for backend, at in read_at.items():
            changes.gaps += self._unwritten(backend, cycle)
            changes.cursors[Source("backend", backend)] = Cursor(at)
        self._read_at |= read_at
        return changes

    def _was_recorded(self, pilot: Pilot) -> bool:
        """By an earlier leader. It is not given again: some backends know less of it after a restart."""
        read_at = self._resumed_from.get(pilot.group.backend, 0)
        ended = pilot.ending.at if pilot.ending else 0
        return pilot.name not in self.open and min(pilot.created or ended, ended) < read_at - CLOCK_MARGIN

    def _record(self, pilot: Pilot, active: ActivePilot | None, now: float) -> PilotRecord:
        record, last = record_of(pilot), self.open.get(pilot.name)
        if active:
            record = record._replace(
                registered=now if active.slot else None,
                retiring=now if active.state is State.RETIRING else None,
            )
        if not last:
            return record
        # Some backends give a time as when this process first saw it.
        return record._replace(
            placed=_first(record.placed, last.placed),
            started=_first(record.started, last.started),
            registered=_first(record.registered, last.registered),
            retiring=_first(record.retiring, last.retiring),
        )

    def _end_vanished(self, cycle: Cycle, read_at: Mapping[str, float], changes: Changes) -> None:
        snapshot, pilots = cycle.snapshot, cycle.evidence.pilots
        endings = {pilot.name: pilot.ending for pilot in pilots.just_ended}
        gaps = {}
        for name in self.open.keys() - pilots.active.keys():
            backend = self.open[name].backend
            # If its backend has left the settings, an unread one may be that backend under a new name.
            if backend not in read_at and (backend in snapshot.backends or snapshot.unread):
                continue
            record, ending = self.open.pop(name), endings.get(name)
            seen, gone = self._read_at.get(backend, record.created), read_at.get(backend, snapshot.now)
            cause = ending.cause if ending else Cause.VANISHED if record.started else Cause.WITHDRAWN
            record = record._replace(ended=gone, cause=cause, detail=ending.detail if ending else "")
            if backend not in read_at or gone - seen > 2 * cycle.settings.service.poll_interval + 5:
                last_run = min(self._last_run_ended.get(name, 0), gone)
                record = record._replace(ended=max(seen, record.placed or 0, last_run))
                self._vanished[name] = record, gone
                gaps[backend] = Gap(Source("backend", backend), seen, gone, VANISHED)
            changes.pilots.append(record)
        changes.gaps += gaps.values()

    def _unwritten(self, backend: str, cycle: Cycle) -> Iterator[Gap]:
        """A pilot much newer than the ledger's last reading shows that a leader went on without it."""
        if since := self._resumed_from.pop(backend, None):
            newest = max((pilot.created for pilot in cycle.snapshot.backends[backend].pilots), default=0)
            if newest > since + KEPT_FOR_THE_LEDGER:
                yield Gap(Source("backend", backend), since, cycle.snapshot.now, NOT_WRITTEN)

    def prolonged(self, runs: Iterable[JobRun], now: float) -> list[PilotRecord]:
        """The vanished pilots that these runs show to have lived after they were last seen."""
        self._vanished = {name: each for name, each in self._vanished.items() if now - each[1] < REMEMBERED}
        ends = self._last_run_ended = {
            name: at for name, at in self._last_run_ended.items() if name in self.open
        }
        changed = {}
        for run in runs:
            if run.end and run.pilot in self.open:
                ends[run.pilot] = max(run.end, ends.get(run.pilot, 0))
            if run.end and run.pilot in self._vanished:
                record, gone = self._vanished[run.pilot]
                if (end := min(run.end, gone)) > (record.ended or 0):
                    record = record._replace(
                        placed=record.placed or max(run.start, record.created), ended=end
                    )
                    self._vanished[run.pilot], changed[run.pilot] = (record, gone), record
        return list(changed.values())


def _first(*times: float | None) -> float | None:
    return min(filter(None, times), default=None)


def record_of(pilot: Pilot) -> PilotRecord:
    ending = pilot.ending
    return PilotRecord(
        pilot.name,
        *pilot.group.flavor_id,
        *pilot.group.shape,
        pilot.created,
        pilot.placed,
        pilot.started,
        ended=ending.at if ending else None,
        cause=ending.cause if ending else "",
        detail=ending.detail if ending else "",
        drain=pilot.drain,
        purpose=pilot.purpose,
        node=pilot.node,
        image=pilot.made_for.image or pilot.image,
        for_user=pilot.made_for.user,
    )
