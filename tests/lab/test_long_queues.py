"""When and what is read of a queue, and attributes that a schedd's grouping hides."""

import asyncio
from collections import Counter

import pytest
from queues import NOWHERE, backend, jobs, pilots, reasons

from lab.host import wait_for
from provisioner.config.loading import load
from provisioner.pool import read_schedule, schedd_reader
from provisioner.pool.reader import PoolReader
from provisioner.pool.schedd import JobQuery


@pytest.fixture
def read_classes(service, monkeypatch):
    """Reads the pool, and gives the job classes. Every schedd counts as slow."""
    monkeypatch.setattr(read_schedule, "NEW_JOBS_SHARE", 1e9)
    job_query = JobQuery('Site =!= "other"', frozenset({"Project"}), waits=(0.1,))
    with asyncio.Runner() as runner:
        reader = PoolReader(load(service.configure({}).settings_file).pool, "default")

        def read(full=False):
            monkeypatch.setattr(read_schedule.ReadSchedule, "is_full_reading_due", lambda *_, **__: full)
            runner.run(reader.read(job_query, frozenset(), False, None))
            assert [source.error for source in reader.states()] == [None, None]
            return reader.queues()[0].classes

        yield read
        runner.run(reader.close())


def test_one_submitters_classes_leave_room_for_the_others(pool, read_classes, monkeypatch):
    monkeypatch.setattr(schedd_reader, "MOST_CLASSES", 20)
    monkeypatch.setattr(read_schedule, "MOST_CLASSES", 20)
    monkeypatch.setattr(read_schedule, "LEAST_NEW_CLASSES", 6)

    def read(full=False):
        """By submitter: the jobs that are read, and those that are only counted."""
        found = {}
        for each in read_classes(full):
            found.setdefault(each.submitter.removesuffix("@lab"), [0, 0])[bool(each.blocked)] += each.count
        return found

    different = "request_disk = 1000 + $(Process)"
    pool.submit(jobs(60, different))
    pool.submit(jobs(9, different, "hold = true"))
    pool.submit(jobs(9, different, '+Site = "other"'))
    assert read(full=True) == {"alice": [20, 40]}

    pool.submit(jobs(3, different), user="bob")
    pool.submit(jobs(100), user="bob")
    assert read(full=True) == {"alice": [16, 44], "bob": [103, 0]}

    # Between full readings too, and nothing is counted twice.
    pool.submit(jobs(30, different, "request_cpus = 2"))
    pool.submit(jobs(2, different, "request_cpus = 2"), user="bob")
    assert read() == read() == {"alice": [20, 70], "bob": [105, 0]}

    # The accounting groups of one owner share that owner's part.
    pool.submit(jobs(1, '+AccountingGroup = "group_a.carol"'))
    assert read(full=True) == {"alice": [13, 77], "group_a.carol": [1, 0], "bob": [105, 0]}
    pool.submit(jobs(40, '+AccountingGroup = "group_a.u$(Process)"'))
    assert read(full=True)["bob"] == [105, 0]


def test_new_jobs_are_seen_between_full_readings_and_none_is_counted_twice(pool, read_classes):
    def read(full=False):
        """The idle jobs, by the first job of their class."""
        found = Counter()
        for each in read_classes(full):
            found[each.first_job] += each.count + each.unmaterialized
        return found

    for text in (jobs(3), jobs(2, "request_cpus = 2"), jobs(4), jobs(1, "hold = true")):
        pool.submit(text)
    assert read() == read() == read() == {"1.0": 7, "2.0": 2}

    pool.submit(jobs(5))
    pool.submit(jobs(2, '+Project = "no"'))  # only our own query names it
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

    # What becomes of the older ones shows at the next full reading.
    pool.condor("condor_hold", "1", "2")
    pool.condor("condor_release", "1")
    pool.condor("condor_qedit", "3.3", "RequestCpus", "4")
    assert read() == expected
    assert read(full=True) == read() == {"1.0": 11, "3.3": 1, "6.0": 1, "6.1": 1}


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


def test_a_submission_or_a_release_gets_its_pod_before_the_poll_interval_is_over(pool, namespace, service):
    anonymous = pool.add_schedd("ap2", anonymous=True)
    wait_for(lambda: len(pool.condor("condor_status", "-schedd", "-af", "Name").split()) == 2, "both schedds")
    held = pool.submit(jobs(1, "hold = true"))
    settings = {"service": {"poll_interval": "1h"}, "pool": {"authentication": "optional"}}
    service.configure(settings | backend(**NOWHERE)).start()
    wait_for(service.status, "the first cycle")
    for count, schedd in enumerate((pool.schedd, anonymous), 1):
        schedd.submit(jobs())
        wait_for(lambda count=count: len(pilots(namespace)) == count, f"a pod for the job on {schedd.name}")
    pool.condor("condor_release", str(held))
    wait_for(lambda: len(pilots(namespace)) == 3, "a pod for the released job")
