"""Try deploy/ondemand with the real HTCondor adapter: python -m lab run python -m lab.ondemand OOD_CORE

OOD_CORE is a checkout of OSC/ood_core. The portal does not run: ondemand.rb stands in for it.
"""

import json
import re
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import requests
import yaml

from lab import node, recipe
from lab.access_point import AccessPoint
from lab.host import CHECKOUT, LabError, say, wait_for
from lab.sandbox import Sandbox

RUBY = recipe.Conda("ruby", ("ruby",))
USER = "olga"
SMALL = {"profile": "small", "hours": "1"}


def check(holds: object, what: str) -> None:
    if not holds:
        raise LabError(f"not true: {what}")
    say(f"ok: {what}")


class Portal:
    def __init__(self, folder: Path, ap: AccessPoint, ood_core: Path) -> None:
        self.ap, self.data = ap, ap.homes / USER / "ondemand"
        library = shutil.copytree(ood_core / "lib", folder / "ood_core")
        deploy = shutil.copytree(CHECKOUT / "deploy/ondemand", folder / "ondemand", symlinks=True)
        script = shutil.copy(Path(__file__).with_name("ondemand.rb"), folder)
        self.app = deploy / "jupyter"
        self.origin = yaml.safe_load((self.app / "site.yml").read_text())["portal"]
        self._ruby = (RUBY.path() / "bin/ruby", "-I", library, script, deploy)

    def run(self, *command: str | Path) -> str:
        process = self.ap.start(USER, *command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        output, errors = process.communicate(timeout=120)
        if process.returncode:
            raise LabError(errors)
        return str(output)

    def __call__(self, *arguments: str | Path) -> Any:
        return json.loads(self.run(*self._ruby, *arguments))

    def session(self, *arguments: str) -> str:
        return self.run(self.ap.programs / "python", "-m", "provisioner", "session", *arguments)

    def launch(self, name: str) -> tuple[str, dict[str, Any]]:
        """Returns the job's id and its connection.yml."""
        job, file = self("submit", self.data / name, json.dumps(SMALL)), self.data / name / "connection.yml"
        has_ended = f"ClusterId == {job}"
        wait_for(lambda: (file.exists() and file.read_text()) or self.ap.pool.history(has_ended), str(file))
        check(file.exists(), f"job {job} wrote connection.yml")
        return job, yaml.safe_load(file.read_text())

    def wait_for_end(self, job: str) -> None:
        wait_for(lambda: self.ap.pool.history(f"ClusterId == {job}"), f"job {job} to end")
        check(self("info", job)["status"] == "completed", f"the adapter shows job {job} as completed")


def try_form(portal: Portal) -> None:
    options = portal("form")["attributes"]["profile"]["options"]
    check([value for _, value in options] == ["small", "gpu"], "the form offers the profiles")
    for name, values, message in (
        ("x", {"profile": "small\nqueue 2"}, "machine is not offered"),
        ("x", {"profile": None}, "machine is not offered"),
        ("x", {"hours": "3"}, "hours is not offered"),
        ("x", {"hours": "1; echo $(id)"}, "hours is not offered"),
        ("x y", {}, "data folder"),
    ):
        try:
            answer = portal("submit", portal.data / name, json.dumps(SMALL | values))
        except LabError as error:
            answer = str(error)
        check(message in answer and not portal.ap.pool.jobs(), f"{values or name!r} is refused")
    job = portal("submit", portal.data / "gpu", json.dumps({"profile": "gpu", "hours": "2"}))
    [ad] = portal.ap.pool.jobs()
    asked = [ad[name] for name in ("RequestCpus", "RequestMemory", "RequestGPUs", "AllowedExecuteDuration")]
    check(asked == [4, 16384, 1, 7200] and "notebook:3" in ad["ContainerImage"], "the job has its profile")
    check(portal("info", job)["status"] == "queued", "the adapter shows it as queued")
    portal("delete", job)
    portal.wait_for_end(job)


def try_jupyter(portal: Portal, job: str, connection: dict[str, Any]) -> None:
    """Does what the card's button does, without the portal's proxy between."""
    card, server = portal("card", portal.data / "first", job), "http://{host}:{port}".format(**connection)
    [action], [password] = re.findall(r'action="(.+?)"', card), re.findall(r'value="(.+?)"', card)
    check(f"session extend {job} " in card, "the card says how to extend")
    base, browser = server + action.removesuffix("/login"), requests.Session()
    browser.trust_env = False  # no proxy
    browser.headers["Origin"] = portal.origin
    (portal.ap.homes / USER / "mine.txt").write_text("mine")
    file = f"{base}/api/contents/mine.txt"
    check(browser.post(server + action, {"password": "x"}).status_code == 401, "a wrong password is refused")
    check(browser.get(file).status_code == 403, "files need a login")
    page = browser.post(server + action, {"password": password})
    check(page.ok and "JupyterLab" in page.text, f"the card's form opens {page.url}")
    check(browser.get(file).json()["content"] == "mine", "Jupyter reads the home")
    del browser.headers["Origin"]
    check(browser.delete(file).status_code == 403, "other requests keep the XSRF check")
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    for origin, status in ((portal.origin, 101), ("https://other.example.org", 403)):
        headers = upgrade | {"Sec-WebSocket-Key": "A" * 22 + "==", "Origin": origin}
        with browser.get(f"{base}/api/events/subscribe", headers=headers, stream=True) as answer:
            check(answer.status_code == status, f"a WebSocket from {origin} gets {status}")
    public = json.dumps(portal.ap.pool.jobs()) + node.run("ps", "-eww", "-o", "args")
    check(password not in public, "the password is in no job ad or command line")


def try_session(portal: Portal) -> None:
    job, connection = portal.launch("first")
    check(portal("info", job) == {"status": "running", "limit": 3600}, "the adapter shows it as running")
    try_jupyter(portal, job, connection)
    [row] = json.loads(portal.session("list", "--json"))["sessions"]
    check((row["kind"], row["state"]) == ("ondemand", "running"), "`session list` shows it")
    portal.session("extend", job, "--by", "30m")
    check(portal("info", job)["limit"] == 5400, "the adapter shows the extension")
    check("could be added" in portal.session("extend", job, "--by", "9h"), "the pilot's end limits it")
    portal.session("stop", job)
    portal.wait_for_end(job)
    files = (file for file in (portal.data / "first").rglob("*") if file.is_file())
    holders = [file.name for file in files if connection["password"] in file.read_text()]
    logs = portal.ap.pool.report() + portal.ap.namespace.report()
    check(holders == ["connection.yml"] and connection["password"] not in logs, "no log has the password")


def try_endings(portal: Portal) -> None:
    job, _ = portal.launch("time-over")
    portal.run("condor_qedit", "-forward", job, "AllowedExecuteDuration", "1")
    portal.wait_for_end(job)

    elsewhere = portal.ap.homes / "not-mounted"
    node.run("install", "-d", "-o", USER, elsewhere)
    portal.wait_for_end(portal("submit", elsewhere, json.dumps(SMALL)))
    check("does not mount" in (elsewhere / "output.log").read_text(), "a missing home is named")

    job, connection = portal.launch("preempted")
    [pod] = (pod for pod in portal.ap.namespace.pods() if pod["status"].get("podIP") == connection["host"])
    portal.ap.namespace.kubectl("delete", "pod", "--wait=false", pod["metadata"]["name"])
    portal.wait_for_end(job)

    (portal.app / "template/script.sh").write_text("#!/bin/bash\nexit 127\n")
    folder = portal.data / "no-jupyter"
    portal.wait_for_end(portal("submit", folder, json.dumps(SMALL)))
    check("Jupyter did not start" in (folder / "output.log").read_text(), "a failed Jupyter is named")


def main(ood_core: Path) -> None:
    with closing(Sandbox()) as sandbox:
        pool = sandbox.pool()
        pool.schedd.reconfigure({"PERIODIC_EXPR_INTERVAL": "5"})
        namespace = sandbox.namespace(pool)
        service = sandbox.service(pool, namespace)
        ap = AccessPoint(sandbox.folder, pool, namespace, service, USER)
        portal = Portal(sandbox.folder, ap, ood_core)
        # The first flavor would be preferred, but has no home.
        settings = ap.settings(shared={}, home={"as_user": True, "preference": 100})
        try:
            try_form(portal)
            service.configure(settings | {"pilot": {"lifetime": "2h", "retirement": "1h"}}).start()
            try_session(portal)
            try_endings(portal)
        except Exception:
            logs = [*portal.data.glob("*/*.log"), *portal.data.glob("*/error.txt")]
            print(sandbox.report(), *(f"=== {log}\n{log.read_text()}" for log in logs), sep="\n")
            raise


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1], "lib/ood_core").is_dir():
        sys.exit(__doc__)
    try:
        main(Path(sys.argv[1]))
    except LabError as error:
        sys.exit(f"lab: {error}")
