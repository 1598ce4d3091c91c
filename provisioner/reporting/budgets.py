"""The parts of a report that are about budgets."""

from collections.abc import Iterator

from provisioner.engine import Cycle
from provisioner.reporting.report import BudgetRow
from provisioner.usage import HOUR

WARN_AT = 0.8


def rows(cycle: Cycle) -> Iterator[BudgetRow]:
    now = cycle.snapshot.now
    for backend, balance in cycle.plan.budgets.items():
        for name, limit in balance.budget.limits.items():
            spent, rate = balance.spent and getattr(balance.spent, name), getattr(balance.rate, name)
            runs_out = None
            if spent is not None and spent < limit < spent + rate * (balance.period.end - now) / HOUR:
                runs_out = now + (limit - spent) / rate * HOUR
            yield BudgetRow(
                backend=backend,
                kind=name,
                limit=limit,
                per=balance.budget.per,
                start=balance.period.start,
                end=balance.period.end,
                spent=spent,
                reserved=getattr(balance.reserved, name),
                per_hour=rate,
                runs_out=runs_out,
                warning=_warning(f"backend {backend}", name, limit, balance.budget.per, spent, runs_out),
            )


def _warning(
    owner: str, name: str, limit: float, per: str, spent: float | None, runs_out: float | None
) -> str | None:
    budget = f"its budget ({name} = {limit:.10g} per {per})"
    if not (limit and spent is not None):  # a limit of 0 is meant, and an unread ledger has its own warning
        return None
    if spent >= limit:
        return f"{owner}: {budget} is spent, so its pilots drain; raise it, or wait for the next {per}"
    if spent >= WARN_AT * limit:
        return f"{owner}: {int(100 * spent / limit)}% of {budget} is spent"
    if runs_out:
        return f"{owner}: at the present rate, {budget} will be spent before the {per} ends"
    return None
