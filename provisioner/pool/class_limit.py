"""Shares the limit on a schedd's job classes among its submitters. Runs in a worker.

A schedd cuts off a long reply in an order of its own, so one submitter's classes can fill it. The query is
then repeated without that submitter. The places go in turns to owners, and then to each owner's accounting
groups, because a job's owner can write any number of those.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

from provisioner.expressions import all_of
from provisioner.pool.classes import GroupedAd
from provisioner.pool.turns import grouped, in_turns

MOST_REPEATS = 3  # for owners, and again for the accounting groups of those that were too large
MOST_SUBMITTERS = 1000  # if a schedd has more, only owners are told apart
_ATTRIBUTES = ("Owner", "AccountingGroup")
_SAFE = re.compile(r'"[\w.@+ -]{0,200}"|undefined', re.ASCII)  # no other text of a job goes into a constraint

_Account = tuple[str, ...]  # the ClassAd text of the first attribute, or of both


class LeftOut(NamedTuple):
    """The jobs of one submitter for whose classes there is no room."""

    jobs: int
    total: GroupedAd  # of all the submitter's jobs


class Reply(NamedTuple):
    groups: list[GroupedAd]
    left_out: list[LeftOut]
    last_cluster: int


def read(
    classes: Callable[[str], list[GroupedAd]],
    totals: Callable[[Sequence[str], int], list[GroupedAd]],
    limit: int,
) -> Reply:
    """`classes` gives up to `limit` grouped ads under a constraint. `totals` groups by some attributes."""
    groups = classes("true")
    if len(groups) < limit:
        return Reply(groups, [], max((each.last_cluster for each in groups), default=0))
    depth = len(_ATTRIBUTES)
    if len(counted := totals(_ATTRIBUTES, MOST_SUBMITTERS)) >= MOST_SUBMITTERS:
        depth, counted = 1, totals(_ATTRIBUTES[:1], -1)
    groups, large = _repeat_without_largest(classes, limit, groups, counted, [()], 1)
    submitters = Counter(account[:1] for account in _jobs(counted, depth))
    if shared := [owner for owner in large if submitters[owner] > 1]:
        groups, _ = _repeat_without_largest(classes, limit, groups, counted, shared, 2)

    by_owner = grouped(groups, lambda each: _account(each, 1))
    turns = in_turns(in_turns(grouped(own, lambda each: _account(each, 2))) for own in by_owner)
    kept = list(islice(turns, limit))
    unread = _jobs(counted, depth) - _jobs(kept, depth)
    left_out = [LeftOut(jobs, each) for each in counted if (jobs := unread.pop(_account(each, depth), 0))]
    return Reply(kept, left_out, max(each.last_cluster for each in (*counted, *kept)))


def _repeat_without_largest(
    classes: Callable[[str], list[GroupedAd]],
    limit: int,
    groups: list[GroupedAd],
    counted: list[GroupedAd],
    scope: list[_Account],
    level: int,
) -> tuple[list[GroupedAd], list[_Account]]:
    """Queries again for the owners (level 1), or for the accounting groups of the owners in `scope` (2).

    Returns all grouped ads so far, and the accounts that were left out of the queries.
    """
    found: dict[_Account, list[GroupedAd]] = defaultdict(list)
    for each in groups:
        found[_account(each, level)].append(each)
    totals = {key: jobs for key, jobs in _jobs(counted, level).items() if key[:-1] in scope}
    large: list[_Account] = []
    for _ in range(MOST_REPEATS):
        largest = max(totals, key=lambda key: len(found[key]), default=None)
        if not largest or not all(map(_SAFE.fullmatch, largest)):
            break
        large.append(largest)
        del totals[largest]
        if all(sum(each.jobs for each in found[key]) >= jobs for key, jobs in totals.items()):
            break
        reply = classes(all_of(_any_of(scope), f"!({_any_of(large)})"))
        for own in grouped(reply, lambda each: _account(each, level)):
            key = _account(own[0], level)
            found[key] = max(own, found[key], key=len)
        if len(reply) < limit:
            break
    return [each for own in found.values() for each in own], large


def _account(group: GroupedAd, level: int) -> _Account:
    return tuple(group.lines.get(name.lower(), "undefined") for name in _ATTRIBUTES[:level])


def _jobs(groups: list[GroupedAd], level: int) -> Counter[_Account]:
    found: Counter[_Account] = Counter()
    for each in groups:
        found[_account(each, level)] += each.jobs
    return found


def _any_of(accounts: list[_Account]) -> str:
    tests = ([f"{name} =?= {text}" for name, text in zip(_ATTRIBUTES, key, strict=False)] for key in accounts)
    return " || ".join(all_of(*each) for each in tests)
