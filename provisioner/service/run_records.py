"""Reads each schedd's job runs in the background, and says for which times they are not known."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from provisioner import sources
from provisioner.engine import Cycle
from provisioner.ledger.records import Cursor, Gap, Source, Unfinished
from provisioner.pool.collector import Schedd
from provisioner.pool.reader import PoolReader
from provisioner.pool.run_reader import RunReader
from provisioner.service.launches import name_pattern
from provisioner.service.unknown_jobs import UnknownJobs
from provisioner.usage import JobRun

CYCLES_BETWEEN = 4  # poll intervals between a schedd's readings,
LONGEST_INTERVAL = 60  # but no more seconds than this
NEW_SCHEDD = 60  # it may have run jobs for so long before it was listed
UNKNOWN_PILOTS = 2 * 86400  # the pilots of an unread backend may be so old
RECENT = 600  # a schedd that was read so shortly before a stop was still in use
RETIRED = 3600  # a schedd that was not read for so much longer than another may be gone for good

UNREAD = "its jobs have not been read since then"

Write = Callable[[Sequence[JobRun], Mapping[Source, Cursor], Sequence[Gap]], None]


@dataclass
class _Followed:
    reader: RunReader
    reading: sources.Source[None]
    began: float = -math.inf  # the last reading, by the monotonic clock
    was_read: bool = False  # until the last leader stopped. True only in the first cycle after that
    has_gap: bool = True  # the ledger may have one that starts at the reader's `complete_until`


class RunRecords:
    def __init__(self, unfinished: Unfinished, write: Write) -> None:
        self._write, self._unknown_jobs = write, UnknownJobs(unfinished.runs)
        self._schedds: dict[str, _Followed] = {}
        stopped = max((cursor.until for cursor in unfinished.cursors.values()), default=0)
        for source, cursor in unfinished.cursors.items():
            if source.kind == "schedd":
                running = (run for run in unfinished.runs if run.schedd == source.name)
                self._follow(source.name, RunReader(*cursor, running))
                self._schedds[source.name].was_read = stopped - cursor.until < RECENT

    def _follow(self, name: str, reader: RunReader) -> None:
        self._schedds[name] = _Followed(reader, sources.Source("schedd", name))

    def refresh(self, cycle: Cycle, pool: PoolReader) -> tuple[dict[Source, Cursor], list[Gap]]:
        """Starts the readings that are due. Returns the cursors of new schedds, and the open gaps."""
        now, cursors = cycle.snapshot.now, {}
        if new := pool.schedds.keys() - self._schedds.keys():
            listed = (pilot for each in cycle.snapshot.backends.values() for pilot in each.pilots)
            earlier = UNKNOWN_PILOTS if cycle.snapshot.unread else NEW_SCHEDD
            since = min([now - earlier, *(p.started for p in listed if p.started and not p.inherited)])
            for name in new:
                self._follow(name, RunReader(since))
                cursors[Source("schedd", name)] = Cursor(since)
        poll = cycle.settings.service.poll_interval
        interval = max(poll, min(CYCLES_BETWEEN * poll, LONGEST_INTERVAL))
        answering = {each.name for each in cycle.sources if each.kind == "schedd" and each.ok}
        for name in answering & pool.schedds.keys() & self._schedds.keys():
            each = self._schedds[name]
            due = each.began + max(interval, each.reader.least_interval) - poll / 2
            if time.monotonic() >= due and not each.reading.busy:
                each.began, pilots = time.monotonic(), name_pattern(cycle.settings.service.name)
                each.reading.refresh(partial(self._read, each, pool, pool.schedds[name], pilots))
        gaps = list(self._open_gaps(cycle, pool, interval))
        if cycle.snapshot.pool.ok:
            read_until = min((self._schedds[name].reader.until for name in pool.schedds), default=now)
            gaps += self._unknown_jobs.look(cycle.evidence.pilots.active, now, read_until)
        return cursors, gaps

    async def _read(self, each: _Followed, pool: PoolReader, schedd: Schedd, pilots: str) -> None:
        reader, source = each.reader, Source("schedd", schedd.name)
        since = reader.complete_until
        runs, missing = await reader.read(partial(pool.usage_queries.call, schedd.name, 0), schedd, pilots)
        self._unknown_jobs.note(runs)
        gaps = [Gap(source, *one) for one in missing]
        if reader.problem:
            gaps.append(Gap(source, since, reader.until, reader.problem))
        elif each.has_gap:
            gaps.append(Gap(source, since, since, ""))  # this removes it
        each.has_gap = bool(reader.problem)
        longest = {gap.start: gap for gap in sorted(gaps, key=lambda gap: gap.end)}
        self._write(runs, {source: Cursor(reader.until, reader.position)}, list(longest.values()))

    def _open_gaps(self, cycle: Cycle, pool: PoolReader, interval: float) -> Iterator[Gap]:
        """Of the schedds whose reading is overdue. A later reading removes each, or shortens it."""
        now, active = cycle.snapshot.now, cycle.evidence.pilots.active
        newest = max((each.reader.until for each in self._schedds.values()), default=0)
        for name, each in self._schedds.items():
            reader, was_read, each.was_read = each.reader, each.was_read, False
            if now - reader.until > 2 * max(interval, reader.least_interval) and (
                name in pool.schedds
                or was_read
                or (not cycle.snapshot.pool.ok and newest - reader.until < RETIRED)
                or any(run.pilot in active for run in reader.running.values())
            ):
                each.has_gap = True
                yield Gap(Source("schedd", name), reader.complete_until, now, reader.problem or UNREAD)

    def warnings(self, pool: PoolReader) -> Iterator[str]:
        if gap := self._unknown_jobs.gap:
            yield f"usage is not recorded in full: {gap.why}"
        for name, each in self._schedds.items():
            if name in pool.schedds and (problem := each.reading.error or each.reader.problem):
                yield f"schedd {name}: the usage of its jobs is not recorded in full: {problem}"

    async def finish(self) -> None:
        await sources.wait_for([each.reading for each in self._schedds.values()], None)

    async def stop(self) -> None:
        """Later cycles start new readings."""
        await sources.cancel(each.reading.task for each in self._schedds.values())
