"""The poll loop, its signals and its health checks."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path

from provisioner.backend import make_backend
from provisioner.config.loading import SettingsError, load
from provisioner.config.settings import Settings
from provisioner.engine import Cycle
from provisioner.errors import error_text
from provisioner.ledger.database import Database
from provisioner.reporting.making import make_report
from provisioner.reporting.report import Report
from provisioner.service import reloading, systemd
from provisioner.service.early_cycles import EarlyCycles, is_unfinished
from provisioner.service.leader import Election
from provisioner.service.provisioner import Provisioner
from provisioner.sources import cancel

log = logging.getLogger(__name__)

# How long a cycle waits for a reading. The first must also start the workers and open sessions.
FIRST_WAIT_TIMEOUT = 5
LONGEST_WAIT_TIMEOUT = 2
STALL = 60  # the service is unhealthy if no cycle completes for this long plus three poll intervals


class Daemon:
    def __init__(self, path: Path, settings: Settings, *, dry_run: bool, is_single: bool = False) -> None:
        self.path, self.dry_run = path, dry_run
        self.latest: Cycle | None = None
        self.report: Report | None = None  # of that cycle
        self.reload_error: str | None = None
        self.observers: list[Callable[[Report], None]] = []  # called after each cycle, in the loop's thread
        self.election: Election | None = None
        if settings.service.leader_election and not dry_run:
            self.election = Election(make_backend(settings, settings.service.leader_election))
        # A single cycle does not read the histories for a ledger that ends with it.
        is_kept = not (is_single and Database.of_service(settings.service).is_in_memory)
        self.provisioner = Provisioner(settings, self._term, records=is_kept and not dry_run)
        self.ledger = self.provisioner.ledger  # any thread may use its `read` and its `state`
        self.loop = asyncio.get_running_loop()
        self._monotonic = self.provisioner.runtime.monotonic
        self._progress = self._monotonic()
        self._wake = asyncio.Event()
        self._reload_wanted = False

    def _term(self) -> int | None:
        if self.dry_run:
            return None
        return self.election.term() if self.election else 1

    def is_healthy(self) -> bool:
        """Whether cycles still complete. Safe in any thread."""
        return (
            self._monotonic() - self._progress < 3 * self.provisioner.settings.service.poll_interval + STALL
        )

    def is_ready(self) -> bool:
        """Whether the last cycle could read a collector and a backend."""
        latest = self.latest
        return bool(
            latest and self.is_healthy() and latest.answered("collector") and latest.answered("backend")
        )

    def publish(self, cycle: Cycle, report: Report | None = None) -> None:
        """Gives the cycle's report to all outputs."""
        self.latest, self.report = cycle, report or make_report(cycle)
        for observer in self.observers:
            observer(self.report)

    async def run(self) -> None:
        """Until SIGTERM or SIGINT. Pilots are left running: they end themselves."""
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            self.loop.add_signal_handler(number, stop.set)
        self.loop.add_signal_handler(signal.SIGHUP, self._ask_for_reload)
        tasks = [asyncio.create_task(work) for work in (stop.wait(), self._poll(), self._watchdog())]
        if self.election:
            tasks.append(asyncio.create_task(self.election.run(self._wake)))
        reloading.publish(self.provisioner.settings)
        systemd.notify("READY=1")
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()  # raises the error of a task that ended
        finally:
            systemd.notify("STOPPING=1")
            await cancel(tasks)
            await self.close()
        log.info("stopped")

    async def close(self) -> None:
        under_way = self.provisioner.backends.pending.pilots()
        await self.provisioner.close()
        # The next leader could miss a launch that is under way, unless it waits for the lease to expire.
        if self.election and not under_way:
            await self.election.resign()

    async def once(self) -> Cycle:
        """One cycle that waits for every reading, and for its own launches."""
        election = asyncio.create_task(self.election.run(self._wake)) if self.election else None
        try:
            if election:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), FIRST_WAIT_TIMEOUT)
            self.latest = await self.provisioner.complete_cycle()
            return self.latest
        finally:
            await cancel([election])

    async def _poll(self) -> None:
        wait_timeout: float = FIRST_WAIT_TIMEOUT
        early_cycles, is_early = EarlyCycles(), False
        while True:
            self._wake.clear()
            if self._reload_wanted and await self._reload():
                wait_timeout, early_cycles = FIRST_WAIT_TIMEOUT, EarlyCycles()
            began, interval = self._monotonic(), self.provisioner.settings.service.poll_interval
            unfinished = False
            try:
                cycle = await self.provisioner.cycle(wait_timeout)
                self.publish(cycle, await self.provisioner.runtime.run(partial(make_report, cycle)))
                self._progress, unfinished = self._monotonic(), is_unfinished(cycle)
            except Exception as error:  # health fails if this goes on, and the service is then restarted
                log.error("the cycle failed: %s", error_text(error), exc_info=error)
            wait_timeout = min(LONGEST_WAIT_TIMEOUT, max(0.5, interval / 2))
            earliest = early_cycles.allowed_at(began, self._monotonic(), interval, was_early=is_early)
            is_early = await self._wait(earliest, began + interval, unfinished=unfinished)

    async def _wait(self, earliest: float, latest: float, *, unfinished: bool) -> bool:
        """Until the next cycle. True if it comes early, for new jobs or to finish the last one's work."""

        async def wait_for_work() -> None:
            await asyncio.sleep(earliest - self._monotonic())
            if self.election and self.election.term() is None:  # only the leader can serve them
                await self._wake.wait()
            elif not unfinished:
                await self.provisioner.pool.wait_for_new_jobs()

        work, woken = asyncio.create_task(wait_for_work()), asyncio.create_task(self._wake.wait())
        try:
            left = max(0.001, latest - self._monotonic())
            done, _ = await asyncio.wait([work, woken], timeout=left, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()  # raises its error, if any
            return work in done
        finally:
            await cancel([work, woken])

    async def _watchdog(self) -> None:
        interval = systemd.watchdog_interval()
        while True:
            if interval and self.is_healthy():
                systemd.notify("WATCHDOG=1")
            await asyncio.sleep(interval or 3600)

    def _ask_for_reload(self) -> None:
        self._reload_wanted = True
        self._wake.set()

    async def _reload(self) -> bool:
        self._reload_wanted = False
        systemd.notify("RELOADING=1", f"MONOTONIC_USEC={int(self._monotonic() * 1e6)}")
        try:
            settings = load(self.path)
            reloading.refuse_changes(self.path, settings, reloading.fixed(self.provisioner.settings))
            await self.provisioner.reconfigure(settings)
        except SettingsError as error:
            self.reload_error = "; ".join(error.problems)
            log.error("the new settings are refused, and the old ones stay: %s", self.reload_error)
            systemd.notify("READY=1", "STATUS=The new settings were refused; running on the old ones")
            return False
        self.reload_error = None
        log.info("reloaded the settings from %s", self.path)
        systemd.notify("READY=1", "STATUS=")
        return True
