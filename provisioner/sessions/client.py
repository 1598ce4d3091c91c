"""Waiting for a session, extending it and stopping it."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from provisioner.reasons import Reason
from provisioner.sessions import login, waiting
from provisioner.sessions.account import Account
from provisioner.sessions.errors import Ended, NoAnswer, SessionError
from provisioner.sessions.schedd import Schedd
from provisioner.sessions.session import Session, duration_text

PATIENCE = 60
"""For how many seconds a schedd or a running job may give no answer."""
# A slow service must not use up the default threads, which a hub needs for each connection to a server.
_ASKING = ThreadPoolExecutor(max_workers=200)


class Client:
    """For one session. `tell` gets a sentence whenever there is something new to say about a wait."""

    def __init__(self, account: Account, number: int, tell: Callable[[str], None]) -> None:
        self.account, self.schedd, self.number = account, Schedd(account), number
        self.was_entered = False
        self.session: Session | None = None  # as it was last seen
        self._tell, self._told = tell, ""
        self._url: str | None = None
        self._wait: waiting.Wait | None = None
        self._next_question = self._next_renewal = 0.0

    def tell(self, text: str) -> None:
        if text != self._told:
            self._told = text
            self._tell(text)

    async def look_up(self) -> Session:
        """Raises `Ended` if it has, and then takes the job out of the queue."""
        queued = await self.schedd.sessions(self.number)
        session = queued[0] if queued else await self.schedd.past_session(self.number)
        self.session = session or self.session
        if not self.session:
            raise SessionError(f"You have no session {self.number}; `provisioner session list` shows yours.")
        ending = session.ending if session else Ended(f"Session {self.number} has ended.", normally=True)
        if ending and queued:
            await self.discard()
        if ending:
            raise ending
        assert session
        return session

    async def enter(self, start: str = "", patience: float = PATIENCE) -> tuple[Session, login.Place]:
        """Wait until the job runs and answers. `start` is for job.sh."""
        began = answered = time.monotonic()
        while True:
            try:
                session = await self.look_up()
                if session.state == "running":
                    place = await login.enter(self.account, self.number, start)
                    self.was_entered = True
                    return session, place
                await self._say_why(session)
                answered = time.monotonic()
            except NoAnswer:
                if time.monotonic() - answered > patience:
                    raise
                if time.monotonic() - answered > PATIENCE / 4:
                    self.tell("The schedd or the machine does not answer. Still trying.")
            soon = self._wait.is_short if self._wait else True
            await asyncio.sleep(0.5 if soon and time.monotonic() - began < 30 else 2)

    async def _say_why(self, session: Session) -> None:
        if session.state != "waiting":
            self.tell("Copying your files.")
            return
        now = time.monotonic()
        if now >= self._next_renewal:
            await self.schedd.edit(self.number, "PilotSessionSeen", int(time.time()))
            self._next_renewal = now + session.number("PilotSessionUnattended") / 4
        if now >= self._next_question:
            await self._ask_service(session)
        self.tell(f"Waiting: {self._wait.text}" if self._wait else "Waiting for a machine.")

    async def _ask_service(self, session: Session) -> None:
        if self._url is None:
            self._url = await self.schedd.setting(waiting.URL_SETTING)
        job, loop = session.text("GlobalJobId"), asyncio.get_running_loop()
        wait = await loop.run_in_executor(_ASKING, waiting.ask, self._url, job) if self._url else None
        is_same = bool(wait and self._wait and wait.reason == self._wait.reason)
        self._next_question = time.monotonic() + (5 if is_same else 2)
        self._wait = wait or self._wait
        if wait and wait.is_final and is_same:
            await self.discard()
            raise Ended(f"Session {self.number} cannot start. {wait.text}")
        if wait and wait.reason == Reason.PILOT_READY and not is_same:
            await self.schedd.reschedule()  # the negotiator would wait for its interval

    async def extend(self, seconds: int) -> tuple[int, float]:
        """Returns the seconds that were added, and those that are left now."""
        session = await self.look_up()
        if session.state != "running":
            raise SessionError(
                f"Session {self.number} is {session.state}. Only a running one can be extended."
            )
        added, left = int(min(seconds, session.most_extension)), session.time_left(time.time())
        if not added:
            raise SessionError(
                f"Session {self.number} cannot be extended, since its machine ends then."
                f" It has {duration_text(left)} left. Save your work, and start a new one."
            )
        # The schedd comes first, since it may refuse, and would hold a job that ran longer than it knows.
        allowed = session.number("AllowedExecuteDuration")
        await self._allow(allowed + added)
        try:
            if session.has_script:
                await login.call(self.account, self.number, f"limit {session.time + added}")
        except NoAnswer:
            await self._allow(allowed)
            raise
        return added, left + added

    async def _allow(self, seconds: int) -> None:
        await self.schedd.edit(self.number, "AllowedExecuteDuration", seconds, forward=True)

    async def stop(self) -> Ended:
        """Returns when the files are back. The job is asked to end, since a removal gives it little time."""
        try:
            session = await self.look_up()
            if session.state in ("waiting", "starting") or not session.has_script:
                await self.schedd.remove(self.number)
            else:
                with suppress(NoAnswer):  # the job may close the connection before it has answered
                    await login.call(self.account, self.number, "stop")
            since = time.monotonic()
            while True:
                if (await self.look_up()).state == "ending":
                    self.tell("Copying your files.")
                elif time.monotonic() - since > PATIENCE / 2:
                    await self.schedd.remove(self.number)
                await asyncio.sleep(0.5)
        except Ended as ending:
            return ending

    async def discard(self) -> None:
        try:
            await self.schedd.remove(self.number)
        except NoAnswer:
            self.tell(f"Session {self.number} cannot be removed now. It will end by itself.")
