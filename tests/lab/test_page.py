"""The status page in Chromium, over cycles that the test chooses."""

import re
from dataclasses import replace

import pytest
from browser import chromium
from playwright.sync_api import Error, expect

from cycles import GROUP, HOSTILE, Script, ended, jobs, running, schedd, served, slot
from provisioner.model import Cause
from provisioner.planning.results import Pause
from provisioner.reasons import Why
from provisioner.service import daemon


@pytest.fixture
def page():
    with chromium() as page:
        yield page


def test_it_follows_the_service_without_a_reload(page, monkeypatch):
    script = Script(quota={"pilots": 3})
    with served(script) as server:
        page.goto(server.url)
        verdict, stale = page.locator("#verdict"), page.locator("main.stale")
        expect(verdict).to_contain_text("the first cycle has not ended yet")
        server.show(script.next(acted=False))
        expect(verdict).to_have_text("All is well: no job is waiting")
        expect(page.locator("#role")).to_contain_text("Standby")

        server.show(script.next([jobs(1200)], [running("p", script.now)], {"p": slot(4)}))
        expect(verdict).to_have_text("Nothing is failing, but limits hold back 1,198 jobs")
        expect(page.locator(".figure b")).to_have_text(["1,200", "1,198", "1", "1"])
        expect(page.locator("#reasons")).to_contain_text("Raise quota.pilots.")
        expect(page.locator("#legend")).to_contain_text("Idle jobs (right axis)")
        expect(page.locator("#role")).to_be_hidden()
        expect(page.locator("#pauses-section")).to_be_hidden()
        (_, before), (_, after) = (
            point.split(",") for point in page.get_attribute("polyline", "points").split()
        )
        assert float(after) < float(before)  # the line rises

        with monkeypatch.context() as patch:
            patch.setattr(daemon, "STALL", -100)
            expect(verdict).to_contain_text("The service has stalled")
            expect(stale).to_have_count(1)
        server.stop()
        expect(verdict).to_contain_text("The service cannot be reached")
        expect(stale).to_have_count(1)
        server.show(script.next([jobs(1)], unread=True))
        server.start()
        expect(verdict).to_contain_text("backend k cannot be read: it is down")
        expect(stale).to_have_count(0)


def test_any_text_stays_text_and_fits_a_phone_in_light_and_dark(page):
    script, text = Script(), HOSTILE + "W" * 300
    pilots = [
        running("p", script.now, stuck=True, detail=text, node=text, image=text, drain=text, revision="old"),
        ended("q", script.now, Cause.FAILED, text),
    ]
    with served(script) as server:
        for _ in range(2):
            more = {"schedds": [schedd(text, text)], "seen": {"warnings": (text,)}}
            cycle = script.next([replace(jobs(5), submitter=text), jobs(4, "b", no=text)], pilots, **more)
            pause = Pause(GROUP, Why("pilots_unclaimed", text), script.now + 60, "a job starts", "a")
            server.show(replace(cycle, plan=replace(cycle.plan, pauses=(pause,))))
        page.goto(server.url)
        for summary in page.locator("summary").all():
            summary.click()
        for part in (
            "verdict",
            "sources",
            "reasons",
            "submitters",
            "pauses",
            "images",
            "unserved",
            "live",
            "ended",
        ):
            expect(page.locator(f"#{part}")).to_contain_text(
                '<img src=x onerror="document.title=1">"\'[bold]\\n<3>forged\\u{1b}[2J\\u{9b}\\u{202e}'
            )
        expect(page.locator("#live")).to_contain_text(re.compile(r"draining \(<img.*W\), outdated"))
        assert page.locator("img").count() == 1  # our own icon
        with pytest.raises(Error, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>'")

        backgrounds = set()
        for scheme, width in (("light", 1200), ("light", 800), ("dark", 360)):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2
