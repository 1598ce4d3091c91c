"""A real pilot on the Lancium stand-in finds a request to drain in its job's working directory."""

from pilot_launcher import job
from queues import wait_for_history

from lab import images
from lab.host import wait_for
from lab.lancium import Lancium, in_apptainer


def test_a_pilot_finishes_its_job_and_takes_no_other(sandbox, pool, service):
    with Lancium(sandbox.folder / "lancium", {"pilot": in_apptainer(images.PILOT.rootfs())}) as server:
        cloud = server.backend_settings(pool.pilot_token_file) | {"pilot": {"image": "pilot"}}
        pool.submit(job("until [ -e /srv/go ]; do sleep 0.2; done"))
        service.configure({"backends": {"lab": None, "cloud": cloud}}).start()
        wait_for(lambda: pool.slots('Activity == "Busy"'), "the job to run")
        assert service.stop() == 0

        service.configure({"backends": {"cloud": {"drain": True}}}).start()
        wait_for(lambda: pool.slots("PartitionableSlot && GLIDEIN_ToRetire <= time()"), "the pilot to retire")
        pool.submit(job("true"))
        [pilot] = server.jobs.values()
        (server.working_directory(pilot) / "go").touch()
        wait_for(lambda: "cause=drained backend=cloud" in service.log(), "the pilot to end")
    assert "drain_reason=setting" in service.log()
    assert [(ad["ClusterId"], ad["NumJobStarts"]) for ad in wait_for_history(pool, 1)] == [(1, 1)]
