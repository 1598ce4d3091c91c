"""Tests every connection, credential and right, and gives the remedy for each failure."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from provisioner import name_service, sources
from provisioner.backend import DEFAULT_FLAVOR, Finding, make_backend
from provisioner.config.settings import Settings
from provisioner.engine import Cycle
from provisioner.errors import CallError, error_text
from provisioner.ledger.checking import check_ledger
from provisioner.model import FlavorId
from provisioner.pool import collector
from provisioner.pool.access import UNREACHABLE, PoolError, read_tokens, tokens_in
from provisioner.pool.policy import MATCH_LIMIT
from provisioner.pool.reader import access_of
from provisioner.pool.workers import Workers
from provisioner.reporting import drains
from provisioner.reporting.making import make_report
from provisioner.service import identity
from provisioner.service.backends import Connection
from provisioner.service.history_check import check_histories
from provisioner.service.launches import example_launch
from provisioner.service.provisioner import Provisioner

_PILOT_TOKEN = "the pilots' token"
_NEW_IMAGE = "build the image from this version's images/pilot, and set [pilot] image to it"
_NEW_READ_TOKEN = "make one with `condor_token_create -identity provisioner@POOL -authz READ`"
_NEW_PILOT_TOKEN = (
    "make a new one with `condor_token_create -identity pilot@POOL -authz READ -authz ADVERTISE_MASTER"
    " -authz ADVERTISE_STARTD`, and check that the collector's ALLOW_ADVERTISE_* settings allow that identity"
)


def check_offline(settings: Settings) -> Iterator[Finding]:
    yield Finding("settings")
    yield from identity.findings(settings.service)
    yield from _user_modes(settings)
    if settings.users and settings.users.passwd_file:
        try:
            known = name_service.read_files(settings.users.passwd_file, settings.users.group_file)
            yield Finding(f"[users] passwd_file: {len(known.by_name)} accounts", known.problem, warning=True)
        except CallError as error:
            yield Finding("[users] passwd_file", str(error))
    if settings.pool.token_file:
        try:
            read_tokens(settings.pool.token_file)
            yield Finding("[pool] token_file")
        except PoolError as error:
            yield Finding("[pool] token_file", str(error), _NEW_READ_TOKEN)


def _user_modes(settings: Settings) -> Iterator[Finding]:
    """Says whether the jobs of each flavor share an account. Neither mode is a fault."""
    for name, backend in settings.backends.items():
        for flavor in (FlavorId(name, each) for each in backend.flavors or [DEFAULT_FLAVOR]):
            policy = settings.policy(flavor)
            if policy.flavor.as_user:
                can = "cannot" if policy.pilot.separate_users else "can"
                mode = f"jobs run as their user, who {can} get the pilots' token"
                mode += f" (separate_users = {str(policy.pilot.separate_users).lower()})"
            elif policy.pilot.separate_users:
                mode = "each job has its own account, and cannot get the pilots' token"
                mode += " (separate_users = true)"
            else:
                mode = "jobs share one account, and can get the pilots' token (separate_users = false)"
            yield Finding(f"flavor {flavor}: {mode}")
            if policy.pilot.job_images:
                yield Finding(f"flavor {flavor}: the authors of all `job_images` can get the pilots' token")


def _old_images(cycle: Cycle) -> Iterator[Finding]:
    old = Counter(
        live.pilot.group.flavor_id
        for live in cycle.evidence.pilots.active.values()
        if live.slot and not live.slot.image_version and not live.pilot.inherited
    )
    for flavor, count in old.items():
        if cycle.settings.policy(flavor).pilot.profile == "native":
            yield Finding(
                f"flavor {flavor}: image",
                f"{count} of its pilots run an older image. There, jobs have no HOME, PATH or ssh, and a fast"
                " overrun of memory or disk is not held",
                _NEW_IMAGE,
                warning=True,
            )


def _old_pilots(cycle: Cycle) -> Iterator[Finding]:
    """Those that cannot drain, although their backend could ask them."""
    old = Counter(
        (live.pilot.group.flavor_id, cause, live.pilot.drainable)
        for live in cycle.evidence.pilots.active.values()
        if not (live.pilot.inherited or cycle.snapshot.backends[live.pilot.group.backend].cannot_drain)
        and (cause := drains.obstacle(live, cycle))
    )
    for (flavor, cause, is_image), count in old.items():
        problem = f"{count} of its pilots cannot be asked to drain: {cause}"
        remedy = _NEW_IMAGE if is_image else "wait until they end, or end them with `provisioner drain --now`"
        yield Finding(f"flavor {flavor}: draining", problem, remedy, warning=True)


async def check_online(settings: Settings) -> list[Finding]:
    provisioner = Provisioner(settings, lambda: None)
    try:
        cycle = await provisioner.complete_cycle()
        connections = provisioner.backends.connections.values()
        found = await asyncio.gather(*(_backend(each, cycle) for each in connections))
        histories = await check_histories(provisioner.pool)
    finally:
        await provisioner.close()
    fair_share = _fair_share(cycle)
    told = (fair_share.problem, *cycle.warnings)  # these have findings of their own
    warnings = (text for text in make_report(cycle).warnings if text not in told)
    notes = [Finding("service", text, warning=True) for text in warnings]
    schedds = _schedd_limits(cycle, {name: each.problem for name, each in provisioner.pool.policies.items()})
    backends = (finding for some in found for finding in some)
    return [
        *_pool(cycle),
        *schedds,
        *histories,
        *[fair_share] * cycle.answered("collector"),
        *backends,
        *_old_images(cycle),
        *_old_pilots(cycle),
        *notes,
        *_election(settings),
        *await asyncio.to_thread(lambda: list(check_ledger(settings))),
    ]


def _pool(cycle: Cycle) -> Iterator[Finding]:
    for source in cycle.sources:
        if source.kind in ("backend", "ledger"):
            continue
        error = source.error or ""
        if source.kind == "accounts":
            remedy = "repair the files that [users] names, or the name service of this host"
        elif error.startswith((UNREACHABLE, "no answer")):
            remedy = "check the address, that the daemon runs, and that no firewall is in the way"
        elif source.kind == "collector":
            remedy = f"set [pool] token_file to a token of this pool: {_NEW_READ_TOKEN}"
        else:
            remedy = (
                "give [pool] token_file a token that it accepts, read it anonymously with"
                ' authentication = "optional", or leave it out with exclude_schedds'
            )
        yield Finding(f"{source.kind} {source.name}", error, remedy if error else "")


def _fair_share(cycle: Cycle) -> Finding:
    accounting = cycle.snapshot.pool.accounting
    if not (problem := accounting.problem):
        groups = accounting.policy.groups.values()
        closed = [each.name for each in groups if each.dynamic and not (each.surplus or each.regroup)]
        if accounting.other_cpus or not closed:
            return Finding("negotiator: fair share")
        return Finding(
            "negotiator: fair share",
            f"the pool has only pilots, and group {closed[0]} has a dynamic quota and takes no surplus. "
            "Its jobs get few pilots or none, unless the other groups have jobs too",
            "give such groups static quotas, or set GROUP_ACCEPT_SURPLUS = true",
            warning=True,
        )
    remedy = (
        "check that the negotiator runs, grants READ to [pool] token_file, and weighs slots by their CPUs"
    )
    return Finding("negotiator: fair share", problem, remedy, warning=True)


def _schedd_limits(cycle: Cycle, problems: Mapping[str, str]) -> Iterator[Finding]:
    for queue in cycle.snapshot.queues:
        subject = f"schedd {queue.schedd}: limits"
        if most := queue.match_limit:
            yield Finding(
                subject,
                f"{MATCH_LIMIT} is {most}, so it claims at most {most} pilots for a submitter in each"
                f" negotiation cycle of {cycle.snapshot.pool.period:.0f} s; pilots are started at that rate",
                f"set {MATCH_LIMIT} = 0, or to a larger number, on the schedd; or give flavors large"
                " `shapes`, as one match fills a whole pilot",
                warning=True,
            )
        if problem := problems.get(queue.schedd):
            yield Finding(
                subject,
                f"{problem}; so pilots may be started that it will not use",
                "give [pool] token_file a token with which the schedd grants READ",
                warning=True,
            )


async def _backend(connection: Connection, cycle: Cycle) -> list[Finding]:
    opened, reader = connection.opened, connection.reader
    backend = opened.backend
    launches = [example_launch(flavor, cycle.settings) for flavor in reader.observation().flavors]
    token = opened.start(backend.pilot_token)
    try:
        found = await opened.call(lambda: list(backend.check(launches)), 10 * backend.settings.timeout)
    except Exception as error:
        found = [Finding("check", error_text(error), "check the backend's address and credentials")]
    if reader.source.error and not any(each.problem and not each.warning for each in found):
        found.append(
            Finding("listing pilots", reader.source.error, "check its address, credentials and rights")
        )
    is_told = any(each.problem and "drain" in each.subject for each in found)  # by the backend's own check
    if reader.is_read and not is_told and (cause := reader.observation().cannot_drain):
        remedy = "to empty it, set `paused = true` and wait until its pilots end"
        found.append(Finding("draining", f"no pilot can be asked to drain: {cause}", remedy, warning=True))
    try:
        text = await sources.answer(token, opened.timeout)
    except Exception as error:
        found.append(Finding(_PILOT_TOKEN, error_text(error), "set the backend's `token_file` to it"))
    else:
        found += [] if text is None else await _pilot_token(text, cycle)
    return [replace(each, subject=f"backend {backend.name}: {each.subject}") for each in found]


async def _pilot_token(text: str, cycle: Cycle) -> list[Finding]:
    if not (tokens := tokens_in(text)):
        return [
            Finding(
                _PILOT_TOKEN, "it is not a token, which is one line with two dots in it", _NEW_PILOT_TOKEN
            )
        ]
    reachable = [source.name for source in cycle.sources if source.kind == "collector" and source.ok]
    if not reachable:
        return []
    access = access_of(cycle.settings.pool)
    only_tokens = (*access.config, ("SEC_CLIENT_AUTHENTICATION_METHODS", "IDTOKENS"))
    workers = Workers(replace(access, anonymous=False, token_file=None, tokens=tokens, config=only_tokens))
    try:
        workers.refresh_token()
        await workers.call(access.timeout, collector.may_advertise, reachable[0])
    except PoolError as error:
        return [Finding(_PILOT_TOKEN, f"collector {reachable[0]} refuses it: {error}", _NEW_PILOT_TOKEN)]
    finally:
        await workers.close()
    return [Finding(_PILOT_TOKEN)]


def _election(settings: Settings) -> Iterator[Finding]:
    if name := settings.service.leader_election:
        try:
            make_backend(settings, name).lease("check", 1)
        except Exception as error:
            yield Finding("[service] leader_election", error_text(error), "name another backend")
