"""Looks up Unix accounts, in this host's name service or in files of the format of /etc/passwd."""

import asyncio
import re
import subprocess
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from provisioner import files
from provisioner.errors import CallError
from provisioner.model import Account
from provisioner.sources import start_thread

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")  # it is safe as a part of a path
LARGEST_FILE = 32 * 2**20
TIMEOUT = 30

_ID = "([0-9]{1,10})"
_PASSWD = re.compile(rf"([^:]+):[^:]*:{_ID}:{_ID}:[^:]*:([^:]*):[^:]*"), "name:x:uid:gid:comment:home:shell"
_GROUP = re.compile(rf"[^:]+:[^:]*:{_ID}:([^:]*)"), "name:x:gid:member,member"
_HOME = re.compile(r"(?:/[A-Za-z0-9_][A-Za-z0-9_.@+-]*){1,20}")
_NOT_FOUND = 2  # getent's exit code


class Accounts(NamedTuple):
    by_name: Mapping[str, Account]
    problem: str = ""  # that has cost some of them


async def look_up(name: str) -> Account | None:
    """In another process, since Python's own call stops all threads while it waits for a user's groups."""
    found = _PASSWD[0].fullmatch((await _run("getent", "passwd", "--", name)).strip())
    if not found or found[1] != name:  # getent takes digits for a uid, and some services ignore the case
        return None
    groups = await _run("id", "-G", "--", name)
    return _with_groups(_account(*found.groups()), set(map(int, groups.split())))


async def _run(*command: str) -> str:
    def run() -> subprocess.CompletedProcess[str]:
        return subprocess.run(command, capture_output=True, errors="replace", timeout=TIMEOUT, check=False)

    try:
        done = await asyncio.shield(start_thread(run))
    except subprocess.TimeoutExpired:
        raise CallError(f"`{' '.join(command)}` gave no answer in {TIMEOUT} s") from None
    if done.returncode not in (0, _NOT_FOUND):
        raise CallError(f"`{command[0]}` failed: {done.stderr.strip()}")
    return done.stdout


def read_files(passwd_file: Path, group_file: Path | None) -> Accounts:
    """Raises CallError."""
    return _parse(*((path, _read(path)) for path in (passwd_file, group_file) if path))


def _read(path: Path) -> str:
    try:
        return files.read_text(path, LARGEST_FILE, "replace")  # comments are in any encoding
    except files.Unreadable as error:
        raise CallError(f"{path} {error}") from None


@lru_cache(maxsize=1)
def _parse(passwd: tuple[Path, str], group: tuple[Path, str] | None = None) -> Accounts:
    (users, problem), groups = _records(*passwd, *_PASSWD), defaultdict(set)
    records, of_groups = _records(*group, *_GROUP) if group else ([], "")
    for gid, members in records:
        for member in members.split(","):
            groups[member.strip()].add(int(gid))
    accounts: dict[str, Account] = {}
    for name, *fields in users:  # as in /etc/passwd, the first of a name counts
        accounts.setdefault(name, _with_groups(_account(name, *fields), groups[name]))
    return Accounts(accounts, problem or of_groups)


def _records(path: Path, text: str, pattern: re.Pattern[str], form: str) -> tuple[list[tuple[str, ...]], str]:
    """And what is wrong with the other lines. One person's wrong line must not stop everyone."""
    records, wrong = [], []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line and line[0] not in "#+-":  # + and - refer to NIS
            if found := pattern.fullmatch(line):
                records.append(found.groups())
            else:
                wrong.append(number)
    if not records:  # as while it is being written
        raise CallError(f"{path} has no line of the form {form}; write it again")
    problem = (
        f"{path}: line {wrong[0]} is ignored, of {len(wrong)} in all; write each as {form}" if wrong else ""
    )
    return records, problem


def _account(name: str, uid: str, gid: str, home: str) -> Account:
    home = home.rstrip("/")
    return Account(name, int(uid), int(gid), home=home if _HOME.fullmatch(home) else "")


def _with_groups(account: Account, groups: set[int]) -> Account:
    return replace(account, groups=tuple(sorted(groups - {account.gid})))
