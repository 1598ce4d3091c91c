"""Running the commands of job.sh in a session's job, through condor_ssh_to_job."""

import re
import signal
from asyncio import get_running_loop
from typing import NamedTuple

from provisioner.sessions.account import Account, signal_group, summary
from provisioner.sessions.errors import NoAnswer

# The user's own ssh settings are for other hosts.
_OPTIONS = ("-F", "none", "-oBatchMode=yes", "-oLogLevel=ERROR", "-oServerAliveInterval=15")


class Place(NamedTuple):
    """What a job says about itself."""

    sockets: str  # their directory
    in_home: bool
    is_private: bool  # no other user's job runs under its account
    keeps_shell: bool
    token: str


def command(number: int, verb: str, *ssh_options: str) -> list[str]:
    """The job's shell evaluates `verb`, so it has only words and numbers of ours."""
    remote = f'/bin/sh "$_CONDOR_SCRATCH_DIR/.session/job.sh" {verb}'
    return ["condor_ssh_to_job", f"{number}.0", *_OPTIONS, *ssh_options, remote]


def no_answer(number: int, errors: str) -> NoAnswer:
    return NoAnswer(f"Session {number} cannot be reached. HTCondor says: {summary(errors) or 'nothing'}")


async def call(account: Account, number: int, verb: str, stdin: str = "") -> str:
    code, output, errors = await account.run(*command(number, verb, "-T"), stdin=stdin)
    if code:
        raise no_answer(number, errors)
    return output


async def enter(account: Account, number: int, start: str = "") -> Place:
    output = await call(account, number, "enter", start)
    if not (found := re.search(r"^PLACE (/[\w./-]+) ([01]) ([01]) ([01]) ([0-9a-f]+)$", output, re.M | re.A)):
        raise no_answer(number, output)
    return Place(found[1], found[2] == "1", found[3] == "1", found[4] == "1", found[5])


async def attach(account: Account, number: int, *, has_terminal: bool) -> int:
    """Connect this process's input and output to the session's shell. Returns the exit code."""
    line = command(number, "attach", "-tt") if has_terminal else command(number, "script", "-T")
    loop = get_running_loop()
    async with account.running(*line) as process:
        loop.add_signal_handler(signal.SIGWINCH, signal_group, process, signal.SIGWINCH)
        try:
            return await process.wait()
        finally:
            loop.remove_signal_handler(signal.SIGWINCH)
