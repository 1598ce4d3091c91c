"""Looks up Unix accounts, in this host's name service or in files of the format of /etc/passwd."""

import asyncio
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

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


def read_files(passwd_file: Path, group_file: Path | None) -> Mapping[str, Account]:
    """By name. Raises CallError."""
    return _parse(*((path, _read(path)) for path in (passwd_file, group_file) if path))


def _read(path: Path) -> str:
    try:
        return files.read_text(path, LARGEST_FILE)
    except files.Unreadable as error:
        raise CallError(f"{path} {error}") from None


@lru_cache(maxsize=1)
def _parse(passwd: tuple[Path, str], group: tuple[Path, str] = (Path(), "")) -> dict[str, Account]:
    groups = defaultdict(set)
    for gid, members in _records(*group, *_GROUP):
        for member in members.split(","):
            groups[member.strip()].add(int(gid))
    accounts: dict[str, Account] = {}
    for name, *fields in _records(*passwd, *_PASSWD):  # as in /etc/passwd, the first of a name counts
        accounts.setdefault(name, _with_groups(_account(name, *fields), groups[name]))
    return accounts


def _records(path: Path, text: str, pattern: re.Pattern[str], form: str) -> Iterator[tuple[str, ...]]:
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line and line[0] not in "#+-":  # + and - refer to NIS
            if not (found := pattern.fullmatch(line)):
                raise CallError(f"{path} has a wrong line {number}; write each as {form}")
            yield found.groups()


def _account(name: str, uid: str, gid: str, home: str) -> Account:
    home = home.rstrip("/")
    return Account(name, int(uid), int(gid), home=home if _HOME.fullmatch(home) else "")


def _with_groups(account: Account, groups: set[int]) -> Account:
    return replace(account, groups=tuple(sorted(groups - {account.gid})))
