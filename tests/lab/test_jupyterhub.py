"""The spawner in a real JupyterHub, with its proxy, the idle culler, JupyterLab and Chromium."""

import json
import re

from browser import chromium
from playwright.sync_api import expect
from queues import name, pilots

from lab import node
from lab.access_point import AccessPoint
from lab.host import wait_for
from lab.hub import Hub

OTHERS = [f"student{number}" for number in range(10)]
SMALL = {"memory": "1Gi", "disk": "1Gi", "time": "1h"}
PROFILES = {
    "copied": SMALL,
    "image": {**SMALL, "image": "registry.invalid/not-allowed:1"},
}
STAFF_PROFILES = {"home": {**SMALL, "title": "With <your> home", "submit": {"MY.WantsHome": "true"}}}
CONNECT = "import socket, sys; s = socket.create_connection(sys.argv[1:]); s.send(b'.'); print(s.recv(99))"


def log_in(page, hub, user):
    page.goto(f"{hub.url}/hub/login?next=/hub/home")
    page.get_by_label("Username").fill(user)
    page.get_by_label("Password").fill(hub.password)
    page.get_by_role("button", name="Sign in").click()
    page.wait_for_url("**/hub/home")


def start_in_browser(page, hub):
    page.goto(f"{hub.url}/hub/spawn")
    page.get_by_label("With <your> home").check()
    page.get_by_role("button", name="Start").click()
    expect(page.locator("#progress-log")).to_contain_text("is submitted")


def run_cell(page, code, result):
    expect(page.get_by_text(re.compile(r"Python 3.*\| Idle"))).to_be_visible()
    page.locator(".jp-Notebook .jp-Cell .cm-content").last.fill(code)
    page.keyboard.press("Shift+Enter")
    expect(page.locator(".jp-OutputArea-output").last).to_have_text(result)


def server(hub, user):
    return hub.api("GET", f"/users/{user}").json()["servers"].get("")


def hears(hub, user, words):
    """From the stream that the progress page shows."""
    messages = []
    with hub.api("GET", f"/users/{user}/server/progress", stream=True) as reply:
        for line in filter(None, reply.iter_lines(chunk_size=1)):
            messages.append(json.loads(line.removeprefix(b"data:"))["message"])
            if words in messages[-1]:
                return messages
    raise AssertionError(messages)


def stop(hub, user):
    assert hub.api("DELETE", f"/users/{user}/server").ok
    wait_for(lambda: not server(hub, user), "the server to stop")


def test_a_class_uses_the_hub(sandbox, pool, namespace, service):
    ap = AccessPoint(sandbox.folder, pool, namespace, service, "grace", *OTHERS)
    home = {"as_user": True, "job_filter": "WantsHome =?= true"}
    copied = {"job_filter": "WantsHome =!= true", "quota": {"pilots": 1}, "max": {"cpus": 1}}
    copied["pilot"] = {"separate_users": True}
    namespace.enforce("baseline")
    service.configure(ap.settings(home=home, copied=copied))
    service.configure({"pilot": {"job_images": ["allowed"]}}).start()
    config = {
        "PilotSpawner.profiles": PROFILES,
        "JupyterHub.load_groups": {"staff": {"users": ["grace"]}},
        "Spawner.group_overrides": {
            "more": {"groups": ["staff"], "spawner_override": {"profiles": STAFF_PROFILES}}
        },
        "Spawner.poll_interval": 1,
        "JupyterHub.tornado_settings": {"slow_spawn_timeout": 0},
    }
    hub = Hub(sandbox.folder / "hub", ap, config).start()

    def start(user, profile="copied", **options):
        return hub.api("POST", f"/users/{user}/server", json={"profile": profile, **options})

    for options, words in (
        ({"profile": "large\nqueue"}, "not offered"),
        ({"profile": "home"}, "not offered"),
        ({"cpus": 64}, "The only option"),
        ({"profile": "image"}, "not one that pilots may run in"),
    ):
        assert words in start(OTHERS[0], **options).text or hears(hub, OTHERS[0], words)
    wait_for(lambda: not pool.jobs(), "the refused job to be removed")

    with chromium(script_errors=True) as page:
        log_in(page, hub, "grace")
        start_in_browser(page, hub)
        page.locator(".jp-LauncherCard[data-category=Notebook]").click()
        run_cell(page, "kept = 6 * 7; open('result.txt', 'w').write(str(kept))", "2")
        assert (ap.homes / "grace/result.txt").read_text() == "42"

        # The token is in the server's environment, and nowhere that others can read.
        run_cell(page, "import os; open('token', 'w').write(os.environ['JUPYTERHUB_API_TOKEN']) > 0", "True")
        token = (ap.homes / "grace/token").read_text()
        assert token not in json.dumps(pool.jobs()) + node.run("ps", "-eww", "-o", "args") + hub.log()

        # Terminals start in the server's own directory.
        run_cell(page, "os.readlink(f'/proc/{os.getppid()}/cwd') == os.environ['HOME'] and 'home'", "'home'")
        assert "200 POST /hub/api/users/grace/activity" in hub.log()

        hub.stop()
        assert ap.processes("grace") == {}
        hub.start()
        wait_for(lambda: hub.api("GET", "/user/grace/api/kernels").json(), "the server to be back")
        [ssh] = (pid for pid, args in ap.processes("grace").items() if args.startswith("ssh "))
        node.run("kill", "-KILL", str(ssh))
        wait_for(
            lambda: ssh not in ap.processes("grace") and hub.api("GET", "/user/grace/api").ok, "a new tunnel"
        )
        page.reload()
        run_cell(page, "kept + 1", "43")

        target = hub.api("GET", "/proxy").json()["/user/grace/"]["target"].removeprefix("http://")
        other = ap.start(OTHERS[0], "python3", "-c", CONNECT, *target.split(":"), stdout=-1, text=True)
        assert "403 Forbidden" in other.communicate()[0]

        page.goto(f"{hub.url}/hub/home")
        page.locator("#stop").click()
        wait_for(lambda: not server(hub, "grace"), "the server to stop")
        assert not pool.jobs()
        start_in_browser(page, hub)
        expect(page.locator(".jp-DirListing-content")).to_contain_text("result.txt")

        page.goto(f"{hub.url}/hub/home")
        for pod in pilots(namespace):
            namespace.delete("Pod", name(pod))
        wait_for(lambda: not server(hub, "grace"), "the hub to notice the preemption")
        page.goto(f"{hub.url}/hub/spawn")
        expect(page.get_by_role("status")).to_contain_text("its machine was taken back")

        first, *waiting = OTHERS
        assert start(first).ok
        assert "copied to ~/jupyterhub" in " ".join(hears(hub, first, "Server ready"))
        text = {"type": "file", "format": "text", "content": "mine"}
        assert hub.api("PUT", f"/user/{first}/api/contents/note", json=text).ok
        page.goto(f"{hub.url}/user/{first}/files/note")
        expect(page.locator("body")).to_contain_text(re.compile("403|404"))

    for user in waiting:
        assert start(user).ok
    for user in waiting:
        hears(hub, user, "The quota of pilots is used up")
    assert len(pilots(namespace, "Running")) == 1
    stop(hub, waiting.pop())
    wait_for(lambda: len(pool.jobs("JobStatus == 1")) == len(waiting), "the cancelled start to leave no job")
    pool.condor("condor_hold", "-reason", "too warm", "-constraint", "JobStatus == 1")
    for user in waiting:
        wait_for(lambda user=user: not server(hub, user), "the start to fail")
        hears(hub, user, "held its job: too warm")

    stop(hub, first)
    assert (ap.homes / first / "jupyterhub/note").read_text() == "mine"
    (ap.homes / first / "jupyterhub/note").chmod(0o444)
    assert start(first).ok
    hears(hub, first, "Server ready")
    assert hub.api("GET", f"/user/{first}/api/contents/note").json()["content"] == "mine"
    assert hub.api("PUT", f"/user/{first}/api/contents/note", json=text | {"content": "newer"}).ok

    hub.stop()
    hub.start(cull_after=1)
    wait_for(lambda: not server(hub, first), "the idle culler to stop the server")
    assert not pool.jobs()
    assert (ap.homes / first / "jupyterhub/note").read_text() == "newer"
    pool.schedd.stop("schedd")
    assert "schedd does not answer" in start(first).text or hears(hub, first, "schedd does not answer")
    assert not any(map(ap.processes, ap.users))
    assert "Traceback" not in hub.log()
