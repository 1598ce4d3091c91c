"""The time from JupyterHub's Start button to JupyterLab's launcher, and to a cell's result, in Chromium."""

import argparse
import re
import shutil
import statistics
import time
from contextlib import closing

from playwright.sync_api import Page, sync_playwright

from lab.access_point import AccessPoint
from lab.daemons import Config
from lab.host import wait_for
from lab.hub import Hub
from lab.sandbox import Sandbox

USER = "timer"
POOLS: dict[str, Config] = {
    "lab": {},
    "default": {
        **{"NEGOTIATOR_INTERVAL": 60, "NEGOTIATOR_CYCLE_DELAY": 20, "NEGOTIATOR_MIN_INTERVAL": 5},
        **{"SCHEDD_INTERVAL": 300, "SCHEDD_MIN_INTERVAL": 5},
    },
}
POOLS["tuned"] = {**POOLS["default"], "NEGOTIATOR_CYCLE_DELAY": 2, "NEGOTIATOR_MIN_INTERVAL": 2}


def one_start(page: Page, hub: Hub) -> tuple[float, float]:
    page.goto(f"{hub.url}/hub/spawn")
    began = time.monotonic()
    page.get_by_role("button", name="Start").click()
    card = page.locator(".jp-LauncherCard[data-category=Notebook]")
    card.wait_for()
    launcher = time.monotonic() - began
    card.click()
    page.get_by_text(re.compile(r"Python 3.*\| Idle")).wait_for()
    page.locator(".jp-Notebook .cm-content").fill("6 * 7")
    page.keyboard.press("Shift+Enter")
    page.locator(".jp-OutputArea-output").wait_for()
    result = time.monotonic() - began
    page.goto("about:blank")
    hub.api("DELETE", f"/users/{USER}/server")
    wait_for(lambda: not hub.api("GET", f"/users/{USER}").json()["servers"], "the server to stop")
    shutil.rmtree(
        hub.ap.homes / USER / ".jupyter", ignore_errors=True
    )  # or it would open this notebook again
    return launcher, result


def measure(page: Page, pool_name: str, runs: int) -> None:
    with closing(Sandbox()) as sandbox:
        pool = sandbox.pool(POOLS[pool_name])
        namespace = sandbox.namespace(pool)
        service = sandbox.service(pool, namespace)
        ap = AccessPoint(sandbox.folder, pool, namespace, service, USER)
        service.configure(ap.settings(home={"as_user": True}) | {"pilot": {"idle_timeout": "10m"}}).start()
        hub = Hub(sandbox.folder / "hub", ap, {}).start()
        page.goto(f"{hub.url}/hub/login?next=/hub/home")
        page.get_by_label("Username").fill(USER)
        page.get_by_label("Password").fill(hub.password)
        page.get_by_role("button", name="Sign in").click()
        page.wait_for_url("**/hub/home")
        times: dict[str, list[tuple[float, float]]] = {"new": [], "waiting": []}
        for _ in range(runs):
            times["new"].append(one_start(page, hub))
            wait_for(lambda: pool.slots() and not pool.slots("DynamicSlot"), "the pilot to be unclaimed")
            times["waiting"].append(one_start(page, hub))
            service.command("drain", "--all")
            wait_for(lambda: not pool.slots() and not namespace.pods(phase="Running"), "the pilot to leave")
        for pilot, pairs in times.items():
            launcher, result = (
                f"{statistics.median(each):.1f} s ({min(each):.1f} to {max(each):.1f})"
                for each in zip(*pairs, strict=True)
            )
            print(f"{pool_name:8} {pilot:8} launcher {launcher}, first result {result}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--pool", action="append", choices=list(POOLS), help="HTCondor's intervals; default: all"
    )
    arguments = parser.parse_args()
    with sync_playwright() as playwright:
        options = ["--disable-background-networking", "--no-proxy-server"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=options).new_page()
        page.set_default_timeout(240_000)
        for name in arguments.pool or POOLS:
            measure(page, name, arguments.runs)


if __name__ == "__main__":
    main()
