"""What is read of a schedd that is resting, and of attributes that its grouping hides."""

import asyncio
from collections import Counter

import pytest
from queues import backend, jobs, reasons

from lab.host import wait_for
from provisioner.config.loading import load
from provisioner.pool import read_schedule
from provisioner.service.cycle import Provisioner


@pytest.fixture
def read(service, monkeypatch):
    """Runs a cycle, and gives the idle jobs by the first job of their class. Every schedd counts as slow."""
    for name, value in {"QUICK_QUERY": 0, "SCHEDD_SHARE": 1e-9, "NEW_JOBS_SHARE": 1e9}.items():
        monkeypatch.setattr(read_schedule, name, value)
    service.configure({"pool": {"job_filter": 'Site =!= "other"'}, "pilot": {"start": 'Project =!= "no"'}})
    with asyncio.Runner() as runner:
        provisioner = Provisioner(load(service.settings_file), lambda: None)

        def cycle(whole=False):
            monkeypatch.setattr(read_schedule, "LONGEST_INTERVAL", 0 if whole else 3600)
            [queue] = runner.run(provisioner.cycle(None)).snapshot.queues
            assert queue.ok
            found = Counter()
            for each in queue.classes:
                found[each.first_job] += each.count + each.unmaterialized
            return found

        yield cycle
        runner.run(provisioner.close())


def test_new_jobs_are_seen_while_the_schedd_rests_and_none_is_counted_twice(pool, read):
    for text in (jobs(3), jobs(2, "request_cpus = 2"), jobs(4), jobs(1, "hold = true")):
        pool.submit(text)
    assert read() == read() == read() == {"1.0": 7, "2.0": 2}

    pool.submit(jobs(5))
    pool.submit(jobs(2, '+Project = "no"'))  # only our START names it
    pool.submit(jobs(9, '+Site = "other"'))  # only our filter does
    pool.submit(jobs(50, "max_idle = 2", "request_cpus = 3"))
    pool.submit(jobs(6, "hold = true"))
    expected = {"1.0": 12, "2.0": 2, "6.0": 2, "8.0": 50}
    assert wait_for(lambda: "8.0" in (found := read()) and found, "the factory's first jobs") == expected
    assert read() == expected

    # Whatever becomes of the new jobs shows at once.
    pool.condor("condor_hold", "5.0")
    pool.condor("condor_release", "9.1")
    pool.condor("condor_qedit", "6.0", "Project", '"yes"')
    pool.condor("condor_rm", "8")
    expected = {"1.0": 12, "2.0": 2, "6.0": 1, "6.1": 1}
    assert read() == expected

    # What becomes of the older ones shows when the rest ends.
    pool.condor("condor_hold", "1", "2")
    pool.condor("condor_release", "1")
    pool.condor("condor_qedit", "3.3", "RequestCpus", "4")
    assert read() == expected
    assert read(whole=True) == read() == {"1.0": 11, "3.3": 1, "6.0": 1, "6.1": 1}


@pytest.mark.parametrize("name", ["Id", "JobCount", "JobIds"])
def test_an_attribute_that_the_grouping_overwrites_keeps_its_value(pool, service, name):
    def planned():
        return reasons(service.json("plan"))

    for count, value in ((1, 70), (2, 71)):
        pool.submit(jobs(count, f"+{name} = {value}", f"requirements = MY.{name} == 71"))
    pool.submit(jobs(4, f"+{name} = Base + 1", "+Base = 70", f"requirements = {name} == 71"))
    pool.submit(jobs(8, f"+{name} = 72"))
    service.configure(backend(quota={"pilots": 0}))
    assert planned() == {"no_match": 1, "quota.pilots": 14}
    service.configure({"pilot": {"start": f"TARGET.{name} != 72"}})
    assert planned() == {"no_match": 9, "quota.pilots": 6}
    service.configure({"pool": {"job_filter": f"{name} == 71"}})
    assert planned() == {"quota.pilots": 6}
