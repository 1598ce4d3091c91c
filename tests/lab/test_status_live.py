"""A real service, as its operator sees it: on the page, in the terminal, in the log and in Prometheus."""

import contextlib
import json
import subprocess

import requests
import yaml
from browser import chromium
from playwright.sync_api import expect
from queues import LEAVING, wait_for_history

from lab import host, programs
from lab.daemons import new_port
from lab.host import CHECKOUT, wait_for

DEPLOY = CHECKOUT / "deploy"
# In ClassAd syntax: markup, quotes, a line break, and an escape that clears the screen.
HOSTILE = r'"<img src=x onerror=alert(1)>\"\n<3>forged\033[2J"'


def test_the_alert_rules_pass_their_tests():
    host.run(*programs.command("promtool"), "test", "rules", DEPLOY / "alerts-test.yaml")


@contextlib.contextmanager
def prometheus(folder, target):
    """Yields a function that waits for the values of a query. After one slow scrape there are none."""
    address = f"127.0.0.1:{new_port()}"
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(DEPLOY / "alerts.yaml")],
        "scrape_configs": [{"job_name": "pilots", "static_configs": [{"targets": [target]}]}],
    }
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(settings))
    line = [*programs.command("prometheus"), "--config.file=prometheus.yaml", "--storage.tsdb.path=tsdb"]
    session = requests.Session()
    session.trust_env = False

    def values(text):
        reply = session.get(f"http://{address}/api/v1/query", params={"query": text}, timeout=30)
        assert reply.ok, reply.text
        return [float(row["value"][1]) for row in reply.json()["data"]["result"] if row["value"][1] != "NaN"]

    with subprocess.Popen(
        [*line, f"--web.listen-address={address}", "--log.level=warn"], cwd=folder
    ) as process:
        try:
            yield lambda text: wait_for(lambda: values(text), text)
        finally:
            process.kill()


def test_a_working_service_from_every_side(sandbox, pool, service):
    token = pool.condor(
        "condor_token_create", "-identity", "reader@lab", "-authz", "READ", "-lifetime", "7200"
    )
    token_file = host.write_secret(sandbox.folder / "short.token", token)
    changes = {"pool": {"token_file": str(token_file)}} | LEAVING
    backend = {"quota": {"pilots": 1}, "price": {"cpu_hour": 1}, "budget": {"cost": 1000}}
    service.configure(changes | {"backends": {"lab": backend}}).start()
    with prometheus(sandbox.folder, service.settings["service"]["listen"]) as query:
        assert query("provisioner_time_to_first_job_seconds_count") == [0]
        pool.submit(f"executable = /bin/true\nrequirements = TARGET.Arch == {HOSTILE}\nqueue")
        pool.submit(f"executable = /bin/true\nMY.Size = {HOSTILE}\nrequest_memory = Size\nqueue")
        pool.submit("executable = /bin/sleep\narguments = 8\nqueue 2")
        hostile_jobs_show_as_text(service)

        query('provisioner_pilots_ended_total{cause="idle"} > 0')
        host.run(*programs.command("promtool"), "check", "metrics", input=service.get("/metrics").text)
        for panel in json.loads((DEPLOY / "dashboard.json").read_text())["panels"]:
            for target in panel["targets"]:
                text = target["expr"].replace("$job", "pilots")
                assert query(text.replace("$__rate_interval", "1h").replace("$__range", "1h"))
        assert query("provisioner_jobs_run_total > 0") == [len(wait_for_history(pool, 2))] == [2]
        assert query("provisioner_time_to_first_job_seconds_count") == [1]
        [held], [used] = (query(f'provisioner_{n}_seconds_total{{resource="cpu"}}') for n in ("held", "used"))
        assert 0 < used < held
        assert query('ALERTS{alertname="ProvisionerTokenExpiring", alertstate="firing"}')

    # The ended pilot is kept on the cluster, and a restart does not account for it again.
    assert service.stop() == 0
    service.start()
    wait_for(lambda: (s := service.status())["ended"] and len(s["history"]["time"]) > 2, "a few cycles")
    [line] = [line for line in service.log().splitlines() if " ended: " in line]
    assert "cause=idle" in line and "jobs_run=2" in line
    assert token.strip() not in service.log() + service.get("/status").text + service.get("/metrics").text


def hostile_jobs_show_as_text(service):
    for reason in ("no_match", "unsizable"):
        wait_for(lambda reason=reason: f"wait: {reason}" in service.log(), f"the log to tell of {reason}")
    for text in (service.log(), service.command("status").stdout):
        assert text.count("<img src=x onerror=alert(1)>") == text.count("<3>forged") == 2
        assert all(line.isprintable() and not line.startswith("<3>") for line in text.split("\n"))
    with chromium() as page:
        page.goto(service.url)
        expect(page.locator("#reasons tr", has_text="<img src=x onerror=alert(1)>")).to_have_count(2)
        assert page.locator("img").count() == 1  # our own icon
