"""What the report, the terminal and the metrics say of costs and budgets."""

from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from provisioner.cli.tables import report_blocks
from provisioner.cli.terminal import print_blocks
from provisioner.engine import Cycle
from provisioner.model import Shape, Slot
from provisioner.reporting.accounts import Accounts
from provisioner.reporting.making import make_report
from provisioner.reporting.metrics import Metrics
from provisioner.reporting.report import ServiceState, to_json
from provisioner.usage import HOUR, Amounts, Period, Spent
from scenes import AD, proven


def report(spent, pilots=0, **fields):
    """At noon, so 12 hours of the period are left. A pilot costs 2 an hour."""
    scene = proven(price={"cpu_hour": 2}, budget={"cost": 100, "per": "day"})
    scene.cannot_drain = ""
    scene.running(pilots, slot=Slot(AD, Shape(), 1, 1, can_drain=True), **fields)
    scene.add(1)
    known = Spent(Period.around(scene.now, "day"), scene.now, Amounts(cost=spent or 0))
    scene.cycle(spent={} if spent is None else {"b": known})
    return make_report(Cycle(scene.settings, scene.snapshot, scene.evidence, scene.plan, acted=True))


BUDGET = "its budget (cost = 100 per day)"


@pytest.mark.parametrize(
    ("spent", "pilots", "warning"),
    [
        (None, 9, None),
        (79.9, 0, None),
        (76, 1, None),
        (77, 1, f"at the present rate, {BUDGET} will be spent before the day ends"),
        (80, 0, f"80% of {BUDGET} is spent"),
        (99.9, 1, f"99% of {BUDGET} is spent"),
        (100, 1, f"{BUDGET} is spent, so its pilots drain; raise it, or wait for the next day"),
    ],
)
def test_warnings(spent, pilots, warning):
    assert report(spent, pilots).warnings == ((f"backend b: {warning}",) if warning else ())


def test_pilots_that_cannot_drain_are_named():
    assert "2 pilot(s) should drain, but cannot be asked" in report(100, 2, drainable=False).warnings[0]


def test_the_json_and_the_terminal(capsys):
    shown = report(70, 3)
    [row] = to_json(shown)["budgets"]
    assert row | {"warning": None} == {
        **{"backend": "b", "kind": "cost", "limit": 100, "per": "day", "warning": None},
        **{"start": shown.time - 12 * HOUR, "end": shown.time + 12 * HOUR},
        **{"spent": 70, "reserved": 4 * 24, "per_hour": 6, "runs_out": shown.time + 5 * HOUR},
    }
    print_blocks(report_blocks(shown))
    print_blocks(report_blocks(report(None)))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line.startswith("b ")]
    assert lines == ["b cost per day 100 70 96 6 12h", "b cost per day 100 not known 24 0 12h"]


def test_the_metrics():
    shown = [report(85, 3)]
    metrics = Metrics(
        lambda: (
            ServiceState(name="x", now=0, healthy=True, dry_run=False, reload_error=None, lease_error=None),
            shown[0],
        )
    )
    accounts = Accounts(metrics.registry)
    accounts(shown[0])
    accounts(replace(shown[0], time=shown[0].time + 60))

    def values():
        families = text_string_to_metric_families(metrics.text().decode())
        return {each.name.removeprefix("provisioner_"): each.value for f in families for each in f.samples}

    expected = {"budget_limit": 100, "budget_spent": 85, "budget_reserved": 96, "budget_per_hour": 6}
    expected |= {"cost_per_hour": 6, "cost_total": 0.1, "warnings": 0}
    assert {name: values()[name] for name in expected} == expected
    assert values()["budget_end_timestamp_seconds"] == shown[0].time + 12 * HOUR
    shown[0] = report(None)
    assert "budget_spent" not in values() and "budget_limit" in values()
