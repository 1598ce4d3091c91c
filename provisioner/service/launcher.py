"""Sends the granted launches to one backend, and reports how each went. The planner decides on pauses."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from provisioner.backend import Backend, Refusal
from provisioner.model import Launch, Pilot
from provisioner.service.call_log import CallLog
from provisioner.service.open_backend import NotLeader, OpenBackend
from provisioner.service.pending import PendingLaunches
from provisioner.sources import cancel


@dataclass
class _LaunchThread:
    """One thread sends many launches, to save event loop wake-ups."""

    launch: Launch  # the one in flight
    began: float
    timed_out: bool = False


class Launcher:
    def __init__(
        self, opened: OpenBackend, pending: PendingLaunches, calls: CallLog, is_read: Callable[[], bool]
    ) -> None:
        self._opened, self._pending, self._calls, self._is_read = opened, pending, calls, is_read
        self._runtime = opened.runtime
        self._needs_maintenance = type(opened.backend).maintain is not Backend.maintain
        self._unsent: deque[Launch] = deque()
        self._lock = threading.Lock()  # for `_unsent`
        self._task: asyncio.Task[None] | None = None

    def send(self, launches: Sequence[Launch]) -> None:
        """Returns at once. The launches count against the quotas from now on."""
        self._pending.add(launch.pilot for launch in launches)
        with self._lock:
            self._unsent.extend(launches)
        if (launches or self._needs_maintenance) and (not self._task or self._task.done()):
            self._task = asyncio.create_task(self._run())

    def drop_unsent(self, which: Callable[[Pilot], bool] = lambda _: True) -> None:
        """The next plan grants them again if they are still needed."""
        with self._lock:
            kept: deque[Launch] = deque()
            for launch in self._unsent:
                if which(launch.pilot):
                    self._pending.discard(launch.pilot.name)
                else:
                    kept.append(launch)
            self._unsent = kept

    async def _run(self) -> None:
        if self._needs_maintenance and self._is_read() and not self._calls.launches_in_flight:
            await self._maintain()
        # The first goes alone, so that a backend that fails every launch gets only one.
        if launch := self._take():
            await self._run_thread(launch, only_this=True)
        while self._unsent and self._is_read():
            await asyncio.gather(*(self._keep_sending() for _ in range(self._opened.backend.concurrency)))
        self.drop_unsent()  # an unread backend gets no launches

    async def _maintain(self) -> None:
        opened = self._opened
        try:
            await opened.call_one_at_a_time("maintain", opened.as_leader(opened.backend.maintain))
            self._calls.clear("maintain")
        except NotLeader:
            pass
        except Exception as error:
            self._calls.failed("maintain", error)

    async def _keep_sending(self) -> None:
        while launch := self._take():
            await self._run_thread(launch, only_this=False)

    async def _run_thread(self, first: Launch, *, only_this: bool) -> None:
        """Until the thread has nothing left to send, or a launch gets no answer."""
        thread = _LaunchThread(first, self._runtime.monotonic())
        call = self._opened.start(partial(self._send_in_thread, thread, only_this))
        while not call.done():
            if (left := thread.began + self._opened.timeout - self._runtime.monotonic()) <= 0:
                thread.timed_out = True
                self._report_failure(thread.launch, self._opened.no_answer())
                return
            await asyncio.wait([call], timeout=left)

    def _take(self) -> Launch | None:
        with self._lock:
            if not (self._unsent and self._is_read()):
                return None
            self._calls.launches_in_flight.add(self._unsent[0].pilot.name)
            return self._unsent.popleft()

    def _send_in_thread(self, thread: _LaunchThread, only_this: bool) -> None:
        while True:
            error = self._call_backend(thread.launch)
            if thread.timed_out:  # it has been reported already
                return
            if isinstance(error, NotLeader):
                self.drop_unsent()
            elif error:
                self._report_failure(thread.launch, error)
            else:
                self._calls.launch_accepted(thread.launch.pilot, self._runtime.now())
            if only_this or not (launch := self._take()):
                return
            thread.began, thread.launch = self._runtime.monotonic(), launch

    def _call_backend(self, launch: Launch) -> Exception | None:
        opened, name = self._opened, launch.pilot.name
        try:
            opened.as_leader(opened.backend.launch, launch)()
        except Refusal as refusal:
            self._pending.discard(name)
            return refusal
        except Exception as error:  # the backend may still carry out the request
            return error
        finally:
            self._pending.expect_by(name, self._runtime.monotonic() + 2 * opened.timeout)
            self._calls.launches_in_flight.discard(name)
        return None

    def _report_failure(self, launch: Launch, error: Exception) -> None:
        result = self._calls.launch_failed(launch.pilot, self._runtime.now(), error)
        self.drop_unsent(lambda pilot: result.whole_backend or pilot.group == result.group)

    async def finish(self) -> None:
        if self._task:
            await self._task

    async def stop(self) -> None:
        """Launches in flight go on, and stay pending."""
        self.drop_unsent()
        await cancel([self._task])
