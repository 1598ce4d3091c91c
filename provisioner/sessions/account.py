"""The user whose sessions these are, and running programs as that user."""

import asyncio
import os
import pwd
import shutil
import signal
import tempfile
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from provisioner.sessions.errors import NoAnswer, SessionError

TIMEOUT = 30
MOST_OUTPUT = 2**20  # a job's owner decides how much it prints


@dataclass(frozen=True)
class Account:
    name: str
    uid: int
    gid: int
    home: Path
    environment: Mapping[str, str]

    @classmethod
    def own(cls) -> Self:
        entry = pwd.getpwuid(os.geteuid())
        return cls(entry.pw_name, entry.pw_uid, entry.pw_gid, Path.home(), dict(os.environ))

    @classmethod
    def named(cls, name: str, min_uid: int) -> Self:
        """Of this process's variables, its programs get only PATH and HTCondor's."""
        try:
            entry = pwd.getpwnam(name)
        except (KeyError, ValueError):
            raise SessionError(f"{name} has no account on this access point. Ask for one.") from None
        if entry.pw_uid < max(min_uid, 1):
            raise SessionError(f"{name} is a system account, which gets no session. Log in as another user.")
        if os.geteuid() not in (0, entry.pw_uid):
            raise SessionError(f"Only root can submit a job as {name}. Ask the administrator.")
        kept = {
            k: v for k, v in os.environ.items() if k in ("PATH", "CONDOR_CONFIG") or k.startswith("_CONDOR_")
        }
        own = {"HOME": entry.pw_dir, "USER": name, "LOGNAME": name}
        return cls(name, entry.pw_uid, entry.pw_gid, Path(entry.pw_dir), kept | own)

    @asynccontextmanager
    async def private_directory(self) -> AsyncIterator[Path]:
        """In /tmp, since the path of a socket must be short."""
        path = Path(tempfile.mkdtemp(prefix="pilot-session.", dir="/tmp"))
        try:
            os.chown(path, self.uid, -1)
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    @asynccontextmanager
    async def running(self, *command: str, **streams: Any) -> AsyncIterator[Process]:
        """At the end of the block, the program has ended, with all that it started."""
        ids: dict[str, Any] = {}
        if self.uid != os.geteuid():
            ids = {"user": self.uid, "group": self.gid, "extra_groups": os.getgrouplist(self.name, self.gid)}
        async with self.private_directory() as scratch:  # condor_ssh_to_job keeps its key in TMP
            options = {"env": {**self.environment, "TMP": str(scratch)}, "cwd": "/", **ids, **streams}
            try:
                process = await asyncio.create_subprocess_exec(*command, start_new_session=True, **options)
            except OSError as error:
                raise SessionError(
                    f"Cannot run {command[0]}: {error.strerror}. Sessions start on an HTCondor access point."
                ) from None
            try:
                yield process
            finally:
                try:
                    await _end(process, signal.SIGTERM)  # on this, ssh restores the terminal
                finally:
                    await _end(process, signal.SIGKILL)

    async def run(self, *command: str, stdin: str = "") -> tuple[int, str, str]:
        """The exit code, the output and the error output."""
        async with self.running(*command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
            assert process.stdin and process.stdout and process.stderr
            process.stdin.write(stdin.encode())
            process.stdin.close()
            try:
                async with asyncio.timeout(TIMEOUT):
                    output, errors = await asyncio.gather(read(process.stdout), read(process.stderr))
                    return await process.wait(), output, errors
            except TimeoutError:
                raise NoAnswer(f"HTCondor did not answer in {TIMEOUT} s.") from None


async def _end(process: Process, number: int) -> None:
    signal_group(process, number)
    with suppress(TimeoutError):
        await asyncio.wait_for(process.wait(), 2)


def signal_group(process: Process, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


async def read(stream: asyncio.StreamReader) -> str:
    try:
        data = await stream.readexactly(MOST_OUTPUT)
    except asyncio.IncompleteReadError as end:
        data = end.partial
    return data.decode(errors="replace")


def summary(errors: str) -> str:
    """A program's error output, short and on one line."""
    return " ".join(errors.split())[:300]
