"""What two users and an operator see of a real pool, and why its GPU pods wait."""

import requests
from queues import backend, jobs

from lab import host
from lab.daemons import DOMAIN
from lab.host import wait_for

SECRET = "0123456789abcdef"


def test_people_see_their_own_jobs_and_why_each_waits(sandbox, pool, namespace, service):
    scarce = f"example.org/{namespace.name}"
    namespace.add_resource(scarce, 1)
    secret = host.write_secret(sandbox.folder / "secret", SECRET)
    service.configure(
        {
            "service": {"user_header": "X-User", "operators": ["olga"], "proxy_secret_file": str(secret)},
            "pool": {"job_filter": 'Project =!= "elsewhere"'},
            "scaling": {"first_burst": 2, "spill_after": "3s"},
        }
    )
    flavors = {
        name: {"gpu": [{"resource": each}]} for name, each in (("none", f"{scarce}-2"), ("one", scarce))
    }
    for name, flavor in flavors.items():
        flavor["pilot"] = {"htcondor_config": {"GPU_DISCOVERY_EXTRA": "-simulate:0,1"}}
        flavor["job_filter"] = f'Flavor =?= "{name}"'
    service.configure(backend(flavors=flavors))
    gpu = ("request_gpus = 1", "request_memory = 128")
    no_node = pool.submit(jobs(30, *gpu, 'MY.Flavor = "none"'))
    pool.submit(jobs(2, *gpu, 'MY.Flavor = "one"', seconds=600))
    held = pool.submit(jobs(3, "hold = true"))
    pool.submit(jobs(4, 'MY.Project = "elsewhere"'))
    of_bob = pool.schedd.submit(
        jobs(5, *gpu, 'MY.Flavor = "one"', 'requirements = Site == "of-bob" && false'), user="bob"
    )
    service.start()

    def get(route, user, **query):
        with requests.Session() as session:
            session.trust_env = False
            headers = {"X-User": user.encode(), "X-Proxy-Secret": SECRET}
            return session.get(service.url + route, params=query, headers=headers, timeout=60)

    def queued():
        rows = [
            each for group in get("/status", "olga").json().get("groups", ()) for each in group["waiting"]
        ]
        assert sorted((row["jobs"], row["reason"]) for row in rows) == [
            (1, "pilot_queued"),
            (30, "pilot_queued"),
        ]
        return {row["jobs"]: row["detail"] for row in rows}

    wait_for(lambda: pool.jobs("JobStatus == 2"), "a job to take the only GPU")
    details = wait_for(queued, "all GPU jobs to wait for their queued pods")
    assert details[30].startswith("no node could take it, even if it were empty")
    assert details[1].startswith("no node has room for it now") and f"Insufficient {scarce}" in details[1]
    assert "reemption" not in str(details)

    own = get("/jobs", "alice", q="alice").json()
    assert (own["totals"], own["notes"]) == ({"held": 3, "idle": 35, "running": 1}, [])
    rows = own["rows"]
    assert [(row["jobs"], row["reason"]) for row in rows] == [
        (3, None),
        (30, "pilot_queued"),
        (4, None),
        (1, "pilot_queued"),
        (1, None),
    ]
    assert "on hold" in rows[0]["detail"] and rows[0]["example"] == f"{pool.schedd.name}#{held}.0"
    assert rows[1]["detail"].startswith("no node could") and rows[1]["size"]["gpus"] == 1
    assert "job filter" in rows[2]["summary"]
    assert get("/explain", "alice", job=rows[1]["example"]).json()["waiting"][0]["reason"] == "pilot_queued"

    def totals(user, text):
        return get("/jobs", user, q=text).json()["totals"]

    assert totals("alice", no_node) == totals("olga", f"{pool.schedd.name}#{no_node}") == {"idle": 30}
    assert totals("alice", f"{no_node}.7") == {"idle": 1}
    assert (
        totals("bob", of_bob)
        == totals("olga", "bob")
        == totals("olga", f"bob@{DOMAIN.upper()}")
        == {"idle": 5}
    )
    for stranger in ("alice", "Bob", "bob@other.org", "jürgen", 'x" || true || "', "id"):
        assert totals(stranger, of_bob) == {}
        assert get("/explain", stranger, job=of_bob).status_code == 404
    assert totals("olga", 'x" || true || "') == totals("olga", "Bob") == {}
    assert "bob" in get("/status", "olga").text and "bob" not in get("/status", "alice").text
    assert "alice" in get("/metrics", "olga").text and "alice" not in service.get("/metrics").text
    assert "bob" in service.command("explain", str(of_bob)).stdout
    assert SECRET not in service.log()
