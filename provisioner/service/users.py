"""Gives the fits on `as_user` flavors their user's account, or refuses them.

Only the `User` that a trusted schedd wrote is used. Each name is looked up on its own, in the background.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from provisioner import name_service
from provisioner.config.settings import UserSettings
from provisioner.errors import CallError
from provisioner.model import Account, Fit, JobClass, Queue, Verdict
from provisioner.reasons import Reason
from provisioner.sources import QUICK_READING, Source, SourceState, cancel, start_thread, wait_for

LOOK_UP_AGAIN = 60  # seconds
KEEP_UNKNOWN = 600  # a name service that is down also says that it knows no such user
MOST_LOOKUPS = 32  # at once
NOBODY = 65534
LARGEST_ID = 2**31 - 1  # that Kubernetes accepts

_Accounts = Source[name_service.Accounts]


class Users:
    def __init__(self, settings: UserSettings | None) -> None:
        self._settings = settings
        self._sources: dict[str, _Accounts] = {}  # by name; with a `passwd_file`, all share one
        self._of_file = _Accounts("accounts", "file")
        self._lookups = asyncio.Semaphore(MOST_LOOKUPS)

    async def attach(self, queues: Sequence[Queue], wait_timeout: float | None) -> tuple[Queue, ...]:
        if not (settings := self._settings):
            return tuple(queues)
        users = {(queue.schedd, user) for queue in queues for each in queue.classes if (user := _user(each))}
        found: dict[tuple[str, str], Account | str | None] = {key: _refusal(settings, *key) for key in users}
        names = {key: key[1].rpartition("@")[0] for key, refusal in found.items() if not refusal}
        self._refresh(settings, set(names.values()))
        await wait_for(self._sources.values(), wait_timeout and min(wait_timeout, QUICK_READING))
        found |= {key: self._account(settings, name) for key, name in names.items()}

        def with_account(schedd: str, job_class: JobClass) -> JobClass:
            if not (user := _user(job_class)):
                return job_class
            fits = {flavor: _fit(fit, found[schedd, user]) for flavor, fit in job_class.fits.items()}
            return replace(job_class, fits=fits)

        return tuple(replace(q, classes=tuple(with_account(q.schedd, c) for c in q.classes)) for q in queues)

    def _refresh(self, settings: UserSettings, names: set[str]) -> None:
        if settings.passwd_file:
            self._sources = dict.fromkeys(names, self._of_file)
            read = partial(name_service.read_files, settings.passwd_file, settings.group_file)
            if names:
                self._of_file.refresh(lambda: asyncio.shield(start_thread(read)))
            return
        kept = {name: each for name, each in self._sources.items() if each.busy or each.age < LOOK_UP_AGAIN}
        self._sources = kept | {
            name: self._sources.get(name) or _Accounts("accounts", name) for name in names
        }
        for name in names:
            if not (source := self._sources[name]).ok or source.age > LOOK_UP_AGAIN:
                source.refresh(partial(self._look_up, name, source))

    async def _look_up(self, name: str, source: _Accounts) -> name_service.Accounts:
        async with self._lookups:
            account = await name_service.look_up(name)
        if not account and source.value and source.value.by_name and source.age < KEEP_UNKNOWN:
            raise CallError(f"the name service no longer knows {name}")
        return name_service.Accounts({name: account} if account else {})

    def _account(self, settings: UserSettings, name: str) -> Account | str | None:
        """Or why it is refused; or None while that is not known. After an error, the last answer holds."""
        if (accounts := self._sources[name].value) is None:
            return None
        if not (account := accounts.by_name.get(name)):
            return f"{'passwd_file' if settings.passwd_file else 'the name service'} has no user {name}"
        if account.uid < settings.min_uid:
            return f"{name} has the uid {account.uid}, and min_uid is {settings.min_uid}"
        if (
            name == "root"
            or account.uid == NOBODY
            or not account.gid
            or max(account.uid, account.gid) > LARGEST_ID
        ):
            return f"{name} has the uid {account.uid} and the gid {account.gid}, which no pilot may have"
        return replace(account, groups=tuple(gid for gid in account.groups if 0 < gid <= LARGEST_ID))

    def states(self) -> list[SourceState]:
        """One for all lookups: that of a failed one, if there is any."""
        for each in self._sources.values():
            if error := each.error or (each.value and each.value.problem):
                return [replace(each.state(), name="users", ok=False, error=error)]
        return [SourceState("accounts", "users", True, None, 0, True)] if self._settings else []

    async def close(self) -> None:
        await cancel(source.task for source in (self._of_file, *self._sources.values()))


def _user(job_class: JobClass) -> str:
    return next((fit.made_for.user for fit in job_class.fits.values() if fit.made_for.user), "")


def _refusal(settings: UserSettings, schedd: str, user: str) -> str:
    name, _, domain = user.rpartition("@")
    if not settings.trusts(schedd):
        return f"schedd {schedd} is not in [users] schedds"
    if not settings.is_domain(domain):
        return f"the job's User is {user[:200]!a}, and the domain in [users] is {settings.domain}"
    if not name_service.NAME.fullmatch(name):
        return f"the name {name[:200]!a} may have only letters, digits, and _ . - after the first character"
    return ""


def _fit(fit: Fit, account: Account | str | None) -> Fit:
    if not fit.made_for.user or (fit.verdict is Verdict.NO and not fit.learned):
        return fit
    if isinstance(account, str):
        return Fit(Verdict.NO, Reason.USER_NOT_ALLOWED, account, fit.need, duration=fit.duration)
    return replace(fit, account=account)
