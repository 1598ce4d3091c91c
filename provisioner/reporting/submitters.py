"""The part of a report that is about submitters."""

from collections import Counter

from provisioner.engine import Cycle
from provisioner.planning.situation import Situation
from provisioner.planning.submitter_shares import Standing, standings
from provisioner.reporting.report import ShareRow, SubmitterRow

_NOTHING = Standing(0, 0, 0)


def submitter_rows(cycle: Cycle) -> tuple[SubmitterRow, ...]:
    """Those who have idle jobs, or hold a part of our pilots. The largest come first."""
    situation, jobs = Situation(cycle.snapshot, cycle.settings, cycle.evidence), Counter[str]()
    for each in cycle.plan.waiting:
        jobs[each.job_class.submitter] += each.jobs
    pool, policy = situation.holdings, situation.holdings.policy
    cpus, gpus = (standings(situation, cycle.plan, gpus=each) for each in (False, True))
    on_ours = (name for name, held in pool.in_pool.items() if held != pool.elsewhere.get(name))
    rows = []
    for name in {*jobs, *on_ours} - {""}:
        account, group = policy.account(name), policy.groups.get(policy.group_of(name))
        rows.append(
            SubmitterRow(
                name=name,
                accounting_group=group.name if group else None,
                priority=round(account.priority, 2),
                floor=account.floor or None,
                ceiling=account.ceiling if account.ceiling < float("inf") else None,
                idle_jobs=jobs[name],
                cpus=_share_row(cpus.get(name, _NOTHING)),
                gpus=_share_row(gpus.get(name, _NOTHING)),
            )
        )
    return tuple(sorted(rows, key=lambda row: (-row.gpus.held, -row.cpus.held, -row.idle_jobs, row.name)))


def _share_row(standing: Standing) -> ShareRow:
    return ShareRow(demand=standing.demand, held=standing.held, share=round(standing.share, 1))
