"""What a real schedd will start: deferred jobs, cool-downs, and its own limits."""

import asyncio
import time

import pytest
from queues import NOWHERE, backend, jobs, pilots, reasons, wait_for_history, wait_for_reasons

from lab.host import wait_for
from provisioner.config.loading import load
from provisioner.planning.timing import date
from provisioner.pool.collector import read_pool
from provisioner.pool.policy import Policy
from provisioner.pool.queue_reading import read_queue
from provisioner.pool.reader import PoolReader
from provisioner.pool.schedd import JobQuery, NotMaterialized
from provisioner.pool.slots import Request


def details(report):
    return {row["reason"]: row["detail"] for row in report["reasons"]}


def as_version(pool, schedd, version):
    """Lists the same daemon under another name and version. It answers as before, and enforces no more."""
    [ad] = pool.ads("schedd", f'Name == "{schedd.name}"')
    name = f"v{version}-{schedd.name}"
    text = (
        f'MyType = "Scheduler"\nName = "{name}"\nMachine = "{ad["Machine"]}"\n'
        f'MyAddress = "{ad["MyAddress"]}"\nScheddIpAddr = "{ad["MyAddress"]}"\n'
        f'CondorVersion = "$CondorVersion: {version} 2026-01-01 BuildID: 1 $"\n'
    )
    pool.condor("condor_advertise", "UPDATE_SCHEDD_AD", input=text)
    wait_for(lambda: pool.ads("schedd", f'Name == "{name}"'), f"{name} to be listed")
    return {"pool": {"schedds": name}}


def test_a_deferred_job_has_a_pilot_that_waits_for_it(pool, namespace, service):
    """It cannot be matched for 30 s. Its pilot is launched at once, and has an idle limit of 10 s."""
    service.configure({"pilot": {"idle_timeout": "10s"}}).start()
    start = int(time.time()) + 40
    deferral = f"deferral_time = {start}\ndeferral_prep_time = 5\ndeferral_window = 600"
    pool.submit(f"executable = /bin/date\narguments = +%s\noutput = began\n{deferral}\nqueue")
    [pod] = wait_for(lambda: pilots(namespace), "a pilot")
    [job] = wait_for_history(pool.schedd, 1)
    assert pod["metadata"]["name"] in job["LastRemoteHost"]
    late = int((pool.schedd.home() / "began").read_text()) - start
    print(f"claimed {start - job['JobCurrentStartDate']} s before its time, and began {late} s after it")
    assert late >= 0


def test_each_job_with_a_time_gets_its_own_true_reason(pool, service):
    now = int(time.time())
    pool.submit(jobs(3, f"deferral_time = {now + 7200} + $(Process)"))
    pool.submit(jobs(1, "deferral_time = QDate + 9000"))
    pool.submit(jobs(1, f"deferral_time = {now - 100}"))
    pool.submit(jobs(1, f"deferral_time = {now + 7200}", 'requirements = TARGET.Arch == "ppc64le"'))
    pool.submit(jobs(1, f"deferral_time = {now - 100}", "deferral_window = 7200"))
    pool.submit(jobs(1, "deferral_time = time() + 60"))
    pool.submit(jobs(1, "deferral_time = time() + 7200"))  # it never comes nearer
    month = (time.gmtime().tm_mon + 5) % 12 + 1
    pool.submit(jobs(1, "cron_minute = 30", f"cron_month = {month}", "on_exit_remove = false"))
    cooling = pool.submit(jobs(2))
    for proc, until in enumerate((now + 7200, now - 100)):
        pool.condor("condor_qedit", f"{cooling}.{proc}", f"JobCoolDownExpiration={until}")
    service.configure(backend(**NOWHERE)).start()
    expected = {"deferred": 5, "deferral_missed": 1, "no_match": 2, "pilot_on_its_way": 3, "cool_down": 1}
    assert details(wait_for_reasons(service, **expected))["cool_down"] == f"until {date(now + 7200)}"

    def explained(job):
        [row] = service.json("explain", job)["waiting"]
        return row["reason"], row["detail"]

    assert explained("1.2") == ("deferred", f"it starts at {date(now + 7202)}")
    assert explained("3.0") == ("deferral_missed", f"it had to start by {date(now - 100)}")
    assert "ppc64le" in explained("4.0")[1]
    assert explained(f"{cooling}.1")[0] == "pilot_on_its_way"


def test_more_times_than_one_reply_holds_leave_room_for_other_jobs(pool, service):
    now = int(time.time())
    pool.submit(jobs(30, f"deferral_time = {now + 7200} + $(Process)"))
    pool.submit(jobs(25, f"deferral_time = {now - 7200} + $(Process)"))
    pool.submit(jobs(2, f"deferral_time = {now + 500}", "request_cpus = 2"), user="bob")
    pool.submit(jobs(3), user="bob")

    async def read(*options):
        reader = PoolReader(load(service.configure({}).settings_file).pool, "default")
        try:
            reader.workers.refresh_token()
            arguments = (pool.address, [pool.address], Request("default"), {})
            [schedd] = (await reader.workers.call(60, read_pool, *arguments)).schedds
            found = await reader.workers.call(60, read_queue, schedd, JobQuery(), Policy(), 0, *options)
        finally:
            await reader.close()
        if not found:
            return None
        assert found.last_cluster == 4
        return sorted((c.count, (c.blocked or [""])[0]) for c in found.queue.classes), found.in_sections

    whole = [(2, ""), (3, ""), (55, "")]
    assert asyncio.run(read(100)) == asyncio.run(read(100, True)) == (whole, False)
    in_sections = [(2, ""), (3, ""), (5, "deferral_missed"), (10, "deferred"), (40, "")]
    assert asyncio.run(read(20)) is None
    assert asyncio.run(read(20, True)) == (in_sections, True)


def find_job(service, cluster, proc):
    async def find():
        reader = PoolReader(load(service.settings_file).pool, "default")
        try:
            await reader.read(JobQuery(), frozenset(), False, None)
            [answer] = (await reader.find_job(None, cluster, proc)).values()
        finally:
            await reader.close()
        return answer

    return asyncio.run(find())


def test_a_job_that_its_factory_has_yet_to_make_is_told_from_one_that_is_gone(pool, service):
    service.configure({})
    factory, plain = pool.submit(jobs(50, "max_idle = 2")), pool.submit(jobs(1))
    wait_for(lambda: len(pool.jobs()) == 3, "the factory's first jobs")
    assert find_job(service, factory, 49) == NotMaterialized(made=2, total=50, max_idle=2)
    assert find_job(service, factory, 1).job_class.count == 1
    assert find_job(service, factory, 50).total == 50  # so it will never be made
    assert find_job(service, plain, 1) is None
    pool.condor("condor_hold", str(factory))
    assert find_job(service, factory, 49).paused


def test_a_jobs_failed_starts_are_counted(pool, namespace, service):
    cluster = pool.submit(jobs(1, seconds=600))
    service.configure({}).start()
    wait_for(lambda: pool.slots('Activity == "Busy"'), "the job to run")
    service.stop()
    assert find_job(service, cluster, 0).failed_starts == 0
    namespace.delete("Pod")
    [ad] = wait_for(lambda: pool.jobs("JobStatus == 1"), "the job to be idle again", 60)
    found = find_job(service, cluster, 0)
    assert (found.failed_starts, found.last_failure) == (1, ad.get("VacateReason", ""))


def test_start_vanilla_universe_is_a_requirement_of_every_job(pool, service):
    rule = 'OWNER.JobsHeld < 2 && JOB.Team =!= "red" && (JOB.Team =!= "blue" || SLOT.Arch == "ppc64le")'
    pool.schedd.reconfigure({"START_VANILLA_UNIVERSE": rule})
    pool.submit(jobs(1, '+Team = "red"'))
    pool.submit(jobs(2, '+Team = "blue"'))
    pool.submit(jobs(4))
    pool.submit(jobs(2, "hold = true"), user="bob")
    pool.submit(jobs(8), user="bob")
    expected = {"schedd_policy": 11, "pilot_on_its_way": 4}
    wait_for(lambda: reasons(service.json("plan")) == expected, "the rule to be read")
    assert service.json("explain", "5.0")["waiting"][0]["detail"].startswith("OWNER.JobsHeld < 2 is not true")


def test_without_flock_by_default_only_jobs_that_name_the_pool_count(pool, service):
    far = pool.add_flocking_schedd("far", {"FLOCK_BY_DEFAULT": False})
    far.submit(jobs(3, "request_cpus = 2", seconds=600))
    far.submit(jobs(2, f'+FlockTo = "default, {pool.address}"'))
    service.configure(backend(**NOWHERE)).start()
    assert "FlockTo" in details(wait_for_reasons(service, pilot_on_its_way=2, not_flocking=3))["not_flocking"]


@pytest.mark.htcondor(MAX_CONCURRENT_UPLOADS_PER_USER="10/5")
def test_limits_are_read_from_a_schedd_whose_version_enforces_them(pool, service):
    pool.submit(jobs(100))
    pool.submit(jobs(100), user="bob")
    pool.condor("condor_qusers", "-edit", "bob@lab", "MaxJobsRunning=3")
    service.configure({"scaling": {"first_burst": 1000}, "pilot": {"idle_timeout": "1s"}})
    assert reasons(service.json("plan")) == {"pilot_on_its_way": 200}

    service.configure(as_version(pool, pool.schedd, "25.4.0"))
    assert reasons(service.json("plan")) == {"pilot_on_its_way": 103, "running_limit": 97}

    service.configure(as_version(pool, pool.schedd, "25.11.0"))
    assert reasons(service.json("plan")) == {"pilot_on_its_way": 4, "running_limit": 97, "match_limit": 99}
    [found] = [row for row in service.json("check")["checks"] if row["subject"].endswith(": limits")]
    assert found["result"] == "warning"
    assert "MAX_CONCURRENT_UPLOADS_PER_USER is 2," in found["problem"]
    assert "MAX_CONCURRENT_UPLOADS_PER_USER = 0" in found["remedy"]


def test_a_new_schedd_that_hides_its_records_from_an_anonymous_reader_is_served(pool, service):
    anonymous = pool.add_schedd("ap2", anonymous=True)
    anonymous.submit(jobs(2))
    service.configure(as_version(pool, anonymous, "25.11.0"))
    service.configure({"pool": {"authentication": "optional"}})
    assert reasons(service.json("plan")) == {"pilot_on_its_way": 2}
    assert "its user and project records cannot be read" in service.command("check").stdout
