"""Everything that the service does with one backend. A slow backend delays only its own actor."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from provisioner.backend import Backend, BackendError, Changed, NoCapacity, Refusal
from provisioner.errors import error_text
from provisioner.model import Group, Launch, LaunchResult, Observation, Pilot
from provisioner.planning.results import Removal
from provisioner.reasons import Why
from provisioner.sources import Source, answer, cancel, start_thread

log = logging.getLogger(__name__)

ERROR_FORGOTTEN = 600
TOKEN_INTERVAL = 600
TALLY_EVERY = 0.5  # during a run of launches

Term = Callable[[], int | None]
"""The number of the present term as leader; None when not leading."""


@dataclass
class _Sent:
    pilot: Pilot
    settled: float = float("inf")  # a reading begun after this that lacks the pilot shows that there is none


@dataclass
class _Lane:
    """A thread that sends launches one after another. Waking the loop between them would be dear."""

    launch: Launch  # the one under way
    began: float = field(default_factory=time.monotonic)
    given_up: bool = False


class NotLeading(Refusal):
    pass


class Actor:
    def __init__(self, backend: Backend[Any], term: Term) -> None:
        self.backend = backend
        self.source = Source[Observation]("backend", backend.name)
        self._results: list[LaunchResult] = []
        self.launches = 0  # that the backend has accepted
        self.errors: dict[str, str] = {}  # the latest, by kind of call, until one succeeds
        self.token: str | None = None
        self._term = term
        self._read_in: int | None = None  # the term in which the last good reading began
        self._sent: dict[str, _Sent] = {}
        self._unsent: deque[Launch] = deque()
        self._unsent_lock = threading.Lock()  # lanes take from it
        self._accepted: deque[tuple[Pilot, bool]] = deque()  # lanes add to it; with whether it was in time
        self._removals: deque[Removal] = deque()
        self._failed_at = 0.0
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._calls: dict[str, asyncio.Future[Any]] = {}
        self._token_due = 0.0

    @property
    def _timeout(self) -> float:
        # The backend keeps its own deadline. This is for one that does not.
        return float(self.backend.settings.timeout) + 2

    async def _call(self, kind: str, function: Callable[[], Any]) -> Any:
        """One call of a kind at a time, so that a backend that hangs gathers no threads."""
        if kind not in self._calls or self._calls[kind].done():
            self._calls[kind] = start_thread(function)
            return await answer(self._calls[kind], self._timeout)
        raise BackendError(f"no answer in {self._timeout:g} s")

    def refresh(self) -> None:
        self.source.refresh(self._observe)

    async def _observe(self) -> Observation:
        began, term, backend = time.monotonic(), self._term(), self.backend
        if term not in (None, self._read_in) and self.source.value:
            await self._call("close", backend.close)  # a new leader trusts no cache
        observation: Observation = await self._call("observe", backend.observe)
        if backend is not self.backend or self._term() not in (None, term):
            return await self._observe()
        if term != self._read_in:  # what was granted in another term may no longer fit the quota
            self.drop_unsent()
        self._read_in = term
        names = {pilot.name for pilot in observation.pilots} if self._sent else set()
        self._sent = {n: sent for n, sent in self._sent.items() if n not in names and sent.settled > began}
        if began >= self._token_due:
            self._token_due = began + TOKEN_INTERVAL
            self._start("token", self._read_token)
        if all(pilot.group.backend == backend.name for pilot in observation.pilots):
            return observation
        # A pilot whose metadata is damaged counts here all the same.
        pilots = (replace(p, group=p.group._replace(backend=backend.name)) for p in observation.pilots)
        return replace(observation, pilots=tuple(pilots))

    async def _read_token(self) -> None:
        try:
            self.token = await self._call("token", self.backend.pilot_token)
        except Exception:  # reading it is a courtesy, for which the rights may be missing
            self.token = None

    @property
    def is_read(self) -> bool:
        return self.source.ok and self._term() in (None, self._read_in)

    def observation(self) -> Observation:
        return self.source.value or Observation(self.backend.flavors())

    def launching(self) -> list[Pilot]:
        return [sent.pilot for sent in self._sent.values()]

    def act(self, launches: Iterable[Launch], removals: Iterable[Removal]) -> None:
        for launch in launches:
            self._sent[launch.pilot.name] = _Sent(launch.pilot)
            self._unsent.append(launch)
        is_recent = time.monotonic() < self._failed_at + ERROR_FORGOTTEN
        self._removals = deque(removals)  # what the last plan left undone is in this one, if it still holds
        for kind, still_matters in (("launch", is_recent), ("remove", self._removals)):
            if not still_matters:
                self.errors.pop(kind, None)
        self._start("launch", self._launch_all)
        self._start("remove", partial(self._in_parallel, self._removals_in_turn))

    def _start(self, kind: str, work: Callable[[], Any]) -> None:
        if kind not in self._tasks or self._tasks[kind].done():
            self._tasks[kind] = asyncio.create_task(work())

    async def _in_parallel(self, work: Callable[[], Any]) -> None:
        await asyncio.gather(*(work() for _ in range(self.backend.concurrency)))

    def _as_leader(self, term: int | None, function: Callable[..., None], *arguments: object) -> None:
        """Runs in the calling thread, so that nothing comes between the test and the call."""
        if term is None or self._term() != term:
            raise NotLeading("this process is no longer the leader")
        function(*arguments)

    async def _launch_all(self) -> None:
        if self.is_read and type(self.backend).maintain is not Backend.maintain:
            try:
                await self._call("maintain", partial(self._as_leader, self._read_in, self.backend.maintain))
                self.errors.pop("maintain", None)
            except Exception as error:
                self._note("maintain", error)
        await self._in_parallel(self._launches_in_turn)

    async def _launches_in_turn(self) -> None:
        while launch := self._take():
            lane = _Lane(launch)
            call = start_thread(partial(self._send, lane))
            call.add_done_callback(partial(self._ended, lane))
            try:
                while not call.done() and (left := lane.began + self._timeout - time.monotonic()) > 0:
                    await asyncio.wait([call], timeout=min(left, TALLY_EVERY))
                    self._tally()
                if not call.done():
                    raise BackendError(f"no answer in {self._timeout:g} s")
                call.result()
            except NotLeading:
                self.drop_unsent()
            except Exception as error:
                self._failed(lane.launch.pilot.group, error)
            finally:
                lane.given_up = True
        if not self.is_read:
            self.drop_unsent()

    def _take(self) -> Launch | None:
        with self._unsent_lock:
            return self._unsent.popleft() if self._unsent and self.is_read else None

    def _send(self, lane: _Lane) -> None:
        """Runs in the lane's thread, until a launch fails or none is left."""
        while True:
            self._as_leader(self._read_in, self.backend.launch, lane.launch)
            self._accepted.append((lane.launch.pilot, not lane.given_up))
            if lane.given_up or not (launch := self._take()):
                return
            lane.launch, lane.began = launch, time.monotonic()

    def _tally(self) -> None:
        while self._accepted:
            pilot, in_time = self._accepted.popleft()
            self._settle(pilot.name)
            if not in_time:
                continue
            self.launches += 1
            self.errors.pop("launch", None)
            self._results.append(LaunchResult(pilot.group, time.time()))

    def _ended(self, lane: _Lane, call: asyncio.Future[None]) -> None:
        self._tally()
        if isinstance(call.exception(), Refusal):
            self._sent.pop(lane.launch.pilot.name, None)
        elif call.exception():
            self._settle(lane.launch.pilot.name)

    def _settle(self, name: str) -> None:
        if name in self._sent:  # a request that we gave up on may still be carried out
            self._sent[name].settled = time.monotonic() + 2 * self._timeout

    def _failed(self, group: Group, error: Exception) -> None:
        refusal = error if isinstance(error, Refusal) else Refusal(error_text(error), reason="launch_failed")
        if not isinstance(error, NoCapacity):
            self._note("launch", error)
        whole_backend = bool(refusal.retry_after) or refusal is not error
        why = Why(refusal.reason, str(refusal))
        self._results.append(LaunchResult(group, time.time(), why, refusal.retry_after or 0, whole_backend))
        self._failed_at = time.monotonic()
        self.drop_unsent(lambda pilot: whole_backend or pilot.group == group)

    def take_results(self) -> list[LaunchResult]:
        results, self._results = self._results, []
        return results

    def drop_unsent(self, which: Callable[[Pilot], bool] = lambda _: True) -> None:
        """The next plan grants them again if it may."""
        with self._unsent_lock:
            for launch in self._unsent:
                if which(launch.pilot):
                    self._sent.pop(launch.pilot.name, None)
            self._unsent = deque(launch for launch in self._unsent if launch.pilot.name in self._sent)

    async def _removals_in_turn(self) -> None:
        while self._removals and self.is_read:
            pilot, reason = self._removals.popleft()
            try:
                call = start_thread(partial(self._as_leader, self._read_in, self.backend.remove, pilot))
                await answer(call, self._timeout)
            except (Changed, NotLeading):
                continue
            except Exception as error:
                self._note("remove", error)
                self._removals.clear()  # a backend that refuses is not asked again in this cycle
            else:
                self.errors.pop("remove", None)
                if reason != "ended":
                    log.info("withdrew pilot %s, which was %s", pilot.name, reason)

    def _note(self, kind: str, error: Exception) -> None:
        if kind not in self.errors:
            log.warning("backend %s: %s failed: %s", self.backend.name, kind, error_text(error))
        self.errors[kind] = error_text(error)

    def reconfigure(self, backend: Backend[Any]) -> None:
        """Launches that are under way still count."""
        start_thread(self.backend.close)
        self.backend = backend
        self._calls, self._token_due = {}, 0
        self.source.error = self.source.error or "its settings have just changed"

    async def finish(self) -> None:
        await asyncio.gather(*self._tasks.values())

    async def close(self) -> None:
        await cancel([self.source.task, *self._tasks.values()])
        await asyncio.wait([start_thread(self.backend.close)], timeout=1)
