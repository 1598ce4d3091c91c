"""A budget, with real pilots and the real ledger."""

import pytest
from queues import NOWHERE, backend, jobs, reasons, wait_for_reasons

from lab.host import wait_for
from lab.service import backend_settings


def test_a_budget_limits_pilots_and_drains_them_when_spent(sandbox, pool, namespace, service):
    # A pilot costs 1 a second, and can stay for 10,000 s.
    life = {"lifetime": "9400s", "retirement": "120s", "idle_timeout": "auto"}
    priced = backend(price={"pilot_hour": 3600}, budget={"cost": 25000, "per": "year"}, start_timeout="5m")
    service.configure({"service": {"database": "ledger.db"}, "pilot": life} | priced)
    pool.submit(jobs(5, seconds=3600))
    assert reasons(service.json("plan")) == {"pilot_on_its_way": 2, "budget": 3}

    service.start()
    wait_for(lambda: len(pool.jobs("JobStatus == 2 && NumShadowStarts == 1")) == 2, "two jobs to run")
    [before] = wait_for_reasons(service, budget=3)["budgets"]
    service.kill()
    assert service.json("plan")["budgets"][0]["spent"] > before["spent"] > 1

    other = backend_settings(sandbox.namespace(pool)) | NOWHERE | {"preference": 1, "quota": {"pilots": 1}}
    service.configure({"backends": {"lab": {"budget": {"cost": 1}}, "other": other}}).start()
    wait_for(lambda: [p["drain_reason"] for p in service.status()["live"]].count("budget") == 2, "drains")
    warnings = wait_for_reasons(service, budget=2, pilot_on_its_way=1)["warnings"]
    assert any("(cost = 1 per year) is spent" in text for text in warnings)
    assert len(pool.jobs("JobStatus == 2 && NumShadowStarts == 1")) == 2

    def draining():
        return {slot["PilotName"] for slot in pool.slots("GLIDEIN_ToRetire <= time()")}

    wait_for(lambda: len(draining()) == 2, "both pilots to take no more jobs")  # the kubelet can be late
    pool.condor("condor_rm", "-constraint", "JobStatus == 2")
    wait_for(lambda: service.log().count("drain_reason=budget") == 2, "both pilots to end")
    held = sum(int(part.split()[0]) for part in service.log().split("held_seconds=")[1:])

    def all_agree():
        assert service.status()["budgets"][0]["spent"] == pytest.approx(held, abs=2)
        assert service.json("report")["total"]["cost"] == pytest.approx(held, abs=2)
        return True

    wait_for(all_agree, "the budget, the report and the log to agree")
