"""The page in Chromium: over cycles and a ledger that the test chooses, and once over real pilots."""

import re
from dataclasses import replace
from urllib.parse import urlencode

import pytest
from browser import chromium
from playwright.sync_api import Error, expect
from queues import LEAVING

from cycles import GROUP, Script, ended, jobs, running, schedd, served, slot
from lab.host import wait_for
from provisioner.model import Cause
from provisioner.planning.results import Pause
from provisioner.pool.job_listing import Alike, QueuePart
from provisioner.pool.schedd import Job
from provisioner.reasons import Why
from provisioner.reporting.explain import NotFound, explain_job, explain_pilot, find_pilot, parse_job
from provisioner.reporting.job_list import job_list
from provisioner.reporting.report import to_json
from provisioner.service import daemon
from provisioner.service.replies import Refusal, Reply, json_reply
from recorded import ALICE, BOB, HEADER, LOG, NASTY, OLGA, date, recorded

NASTY_SHOWN = '<img src=x onerror="document.title=1">"\'[bold]\\n<3>forged\\u{1b}[2J\\u{9b}\\u{202e}'
# The texts whose contrast with their background is below that of WCAG's level AA.
FAINT = """() => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const light = (colour) => {
    pen.fillStyle = colour;
    pen.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((n) => ((n / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
  };
  const hasText = (node) => [...node.childNodes].some((child) => child.data?.trim());
  return [...document.querySelectorAll("body *")].filter(hasText).filter((node) => {
    const ratio = light(getComputedStyle(node).color) / light(behind(node));
    return Math.max(ratio, 1 / ratio) < 4.5;
  }).map((node) => node.textContent);
}"""


@pytest.fixture
def page():
    with chromium() as page:
        yield page


def stand_in_for_the_schedd_and_the_backend(server, user=ALICE):
    """All jobs are this user's, and job 7.0 is in the first class."""

    def listing(request):
        cycle = server.daemon.latest
        if "#" in request.query["q"]:
            return json_reply(to_json(job_list(cycle, {"ap1": None}, None, request.viewer)))
        classes = [(user, each) for each in cycle.snapshot.queues[0].classes]
        held = Alike(user=user, status=5, universe=5, jobs=2, first_job="9.0", hold_reason=f"café {NASTY}")
        part = QueuePart(classes=classes, others=[held], is_complete=True)
        return json_reply(to_json(job_list(cycle, {"ap1": part}, None, request.viewer)))

    def explaining(request):
        cycle, query = server.daemon.latest, request.query
        if pilot := request.viewer.sees_all and find_pilot(cycle, query.get("pilot")):
            return json_reply(to_json(explain_pilot(cycle, pilot, [NASTY], LOG)))
        if "pilot" in query:
            raise Refusal(404 if request.viewer.sees_all else 403, "not here")
        job_id, first = parse_job(query["job"]), cycle.snapshot.queues[0].classes[0]
        answer = Job(1, 5, "", first) if job_id.cluster == 7 else None
        try:
            return json_reply(to_json(explain_job(cycle, job_id, {"ap1": answer})))
        except NotFound as error:
            raise Refusal(404, str(error)) from None

    server.routes.table |= {"/jobs": listing, "/explain": explaining}


def cells(page, card):
    rows = page.locator(f"#{card} tbody tr")
    expect(rows.first).to_be_visible()
    return [row.locator("td").all_inner_texts() for row in rows.all()]


def test_it_follows_the_service_and_keeps_what_the_reader_is_doing(page, monkeypatch):
    script = Script(step=1, quota={"pilots": 3})
    with served(script) as server:
        page.goto(server.url)
        verdict, stale = page.locator("#verdict"), page.locator("main.stale")
        expect(verdict).to_contain_text("The first cycle has not ended yet")
        server.show(script.next(acted=False))
        expect(verdict).to_have_text("All is well: no job is waiting")
        expect(page.locator("#role")).to_contain_text("Standby")

        def show(count, *more):
            server.show(script.next([jobs(count), *more], [running("p", script.now)], {"p": slot(4)}))
            expect(verdict).to_contain_text(f"Nothing is failing, but limits hold back {count - 2:,} jobs")

        show(1200)
        expect(page.locator(".figure b")).to_have_text(["1,200", "1,198", "1", "1"])
        expect(page.locator("#reasons")).to_contain_text("Raise quota.pilots.")
        expect(page.locator(".legend")).to_contain_text("Idle jobs (right axis)")
        expect(page.locator("#role, #pauses")).to_have_count(0)
        heights = [float(point.split(",")[1]) for point in page.get_attribute("polyline", "points").split()]
        assert heights[-1] < heights[0]  # the line rises

        page.set_viewport_size({"width": 1200, "height": 400})
        page.get_by_role("searchbox").fill("half typ")
        row = page.locator("#reasons tr", has_text="quota.pilots")
        row.get_by_role("link").focus()
        page.evaluate("row => getSelection().selectAllChildren(row.cells[2])", row.element_handle())
        state = "[document.activeElement.href, getSelection().toString(), scrollY > 200]"
        before = page.evaluate(state)
        assert "view=jobs" in before[0] and "The quota of pilots" in before[1] and before[2]
        show(1300, jobs(2000, "b", no="Arch || X"), jobs(7, "c", no="OpSys"))  # a row comes above it
        assert page.evaluate(state) == before
        expect(page.locator("#reasons tr", has_text="no_match").locator("p")).to_have_text(
            [re.compile(r"^2000 job.*Arch \|\| X"), re.compile("^7 job.*OpSys")]
        )
        page.locator("#unserved summary").evaluate("summary => summary.click()")
        show(3000, jobs(2000, "b", no="Arch"))  # the rows change places
        expect(page.locator("#reasons .tag").first).to_have_text("quota.pilots")
        assert page.evaluate(state) == before
        expect(page.locator("#unserved table")).to_be_visible()
        expect(page.get_by_role("searchbox")).to_have_value("half typ")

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
        page.get_by_role("link", name="Usage").click()
        expect(page.locator("main")).to_contain_text("The ledger is only in memory")
        server.routes.table["/pilots"] = lambda _: Refusal(503, "the disk is full").reply
        server.show(script.next(pilots=[ended("gone", script.now)]))
        page.get_by_role("link", name="Pilots").click()
        expect(page.locator("#ended")).to_contain_text(re.compile("The disk is full.*still keep.*gone"))


def test_a_scientist_an_operator_and_a_provider_under_a_proxy_s_path(page, tmp_path):
    service = {"user_header": HEADER, "operators": [OLGA]}
    script = recorded(tmp_path, service=service, budget={"cpu_hours": 500})
    with served(script) as server:
        classes = [replace(jobs(3, no='Site == "Zürich"'), first_job="7.0")]
        server.show(script.next(classes))
        stand_in_for_the_schedd_and_the_backend(server)
        home, user, main = f"{server.url}/pilots/site/", ALICE, page.locator("main")

        def proxy(route):
            if not route.request.url.startswith(home):
                return route.abort()
            url = route.request.url.replace(home, f"{server.url}/")
            return route.continue_(url=url, headers=route.request.headers | {HEADER: user})

        def follow(name, title, within=page):
            within.get_by_role("link", name=name, exact=True).first.click()
            expect(page.locator("h1")).to_have_text(title)

        page.route("**", proxy)
        page.goto(home)
        expect(page.locator("h1")).to_have_text("Your jobs")
        expect(page.locator("#queue li")).to_contain_text(
            [
                re.compile("2 jobs Held.*café.*What you can doFix the cause"),
                re.compile("3 jobs Cannot start here.*Zürich.*What you can doChange or drop the clause"),
            ]
        )
        expect(page.locator("#usage .figure b")).to_contain_text(["16.0", "\u2013", "8.0", "1.60"])
        page.get_by_role("searchbox").fill(" 7.0 ")
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_have_text("Job ap1#7.0")
        expect(page.locator("h1")).to_be_focused()
        expect(page.locator("#why")).to_contain_text('Site == "Zürich"')
        page.go_back()
        follow("ap1#1.0", "Job ap1#1.0")
        expect(main).to_contain_text("It has run here, and was not found in the queue")
        follow("shared", "Pilot shared")
        expect(page.locator("#runs")).to_contain_text("1 more run is not shown")
        expect(page.locator("#log")).to_contain_text("Only operators see")
        assert "博" not in main.inner_text()
        follow("Usage", "Usage")
        assert [row[0] for row in cells(page, "breakdown")] == [ALICE, "All others", "Idle", "Use not known"]
        page.goto(f"{home}?{urlencode({'view': 'usage', 'user': BOB})}")
        expect(main).to_contain_text("You may see only your own jobs and usage.")

        user = OLGA
        page.goto(home)
        for span in ("1 hour", "1 day"):
            page.get_by_role("link", name=span).click()
            expect(page.get_by_role("link", name=span)).to_have_attribute("aria-current", "true")
            expect(page.locator("#chart polyline")).to_have_count(2)
            expect(page.locator("#chart .gap")).to_have_count(1)
        follow("Pilots", "Pilots")
        follow("Failed", "Pilots")
        expect(page.locator("#ended tbody tr")).to_have_count(1)
        follow("broken", "Pilot broken")
        page.reload()
        expect(page.locator("#timeline b")).to_have_text(
            ["Requested", "Got a node", "Started", "Started its first job", "Ended"]
        )
        expect(page.locator("#log pre span")).to_contain_text(["café ☕", "<img src=x", "out of memory"])
        assert cells(page, "runs")[0][:2] == ["ap1#3.0", BOB]

        follow("Usage", "Usage")
        follow("k", "Usage on k")
        page.get_by_label("From", exact=True).fill(date(0))
        page.get_by_label("to", exact=True).fill(date(1))
        page.keyboard.press("Enter")
        expect(page).to_have_url(f"{home}?view=usage&backend=k&since={date(0)}&until={date(1)}")
        page.reload()
        expect(page.locator(".figure b")).to_have_text(
            ["at least 44.0", "\u2013", "at least 50%", "at least 4.40"]
        )
        assert [row[:3] for row in cells(page, "breakdown")] == [
            [ALICE, "36%", "16.0"],
            [BOB, "9%", "4.0"],
            ["Idle", "50%", "22.0"],
            ["Use not known", "5%", "2.0"],
        ]
        expect(page.locator("#days .gap")).to_have_count(1)
        expect(page.locator("#budgets")).to_contain_text("The limit is 500. The ledger cannot be read")
        page.goto(f"{home}?view=usage&since=2020-01-01&until=2020-01-31")
        expect(main).to_contain_text("No usage is recorded for this period")
        expect(page.locator(".figure")).to_have_count(0)  # a gap is not zero

        page.goto(f"{home}?view=usage&since=yesterday")
        expect(main).to_contain_text("since must be a date")
        usage = server.routes.table["/usage"]
        server.routes.table["/usage"] = lambda _: Reply(429, b"<html>nginx</html>", "text/html")
        follow("30 days", "Usage")
        expect(main).to_contain_text("Too many requests")
        server.routes.table["/usage"] = usage
        expect(page.locator("#breakdown")).to_contain_text(BOB)


def test_in_every_view_any_text_stays_text_and_fits_a_phone_in_light_and_dark(page, tmp_path):
    script, text = recorded(tmp_path), NASTY
    pilots = [
        running("p", script.now, stuck=True, detail=text, node=text, image=text, drain=text, revision="old"),
        ended("q", script.now, Cause.FAILED, text),
    ]
    views = {
        "view=overview": "verdict sources reasons submitters pauses images unserved",
        urlencode({"view": "jobs", "q": BOB}): "queue",
        "view=jobs&q=7.0": "why flavors",
        "view=pilots": "live ended",
        "view=pilot&pilot=p": "about events",
        "view=pilot&pilot=broken": "about",
        "view=usage&by=project": "breakdown",
        urlencode({"view": "usage", "backend": text}): "title",
    }
    with served(script) as server:
        for _ in range(2):
            more = {"schedds": [schedd(text, text)], "seen": {"warnings": (text,)}}
            classes = [jobs(4, "b", no=text), replace(jobs(5), submitter=text, ad="[a = 1]")]
            cycle = script.next(classes, pilots, **more)
            pause = Pause(GROUP, Why("pilots_unclaimed", text), script.now + 60, "a job starts", "a")
            server.show(replace(cycle, plan=replace(cycle.plan, pauses=(pause,))))
        stand_in_for_the_schedd_and_the_backend(server, BOB)
        backgrounds = set()
        for query, parts in views.items():
            page.goto(f"{server.url}/?{query}")
            for part in parts.split():
                expect(page.locator("h1" if part == "title" else f"#{part}")).to_contain_text(NASTY_SHOWN)
            expect(page.get_by_text("Loading…")).to_have_count(0)
            for summary in page.locator("summary").all():
                summary.click()
            assert page.locator("img").count() == 1  # our own icon
            assert page.evaluate("[...document.links].every((link) => link.pathname === '/')")
            assert not re.search("undefined|NaN|null|\\[object", page.locator("body").inner_html()), query
            for scheme, width in (("light", 1200), ("light", 901), ("dark", 320)):
                page.emulate_media(color_scheme=scheme)
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width, query
                assert page.evaluate(FAINT) == [], query
                backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2
        with pytest.raises(Error, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>'")


def test_a_real_job_leads_to_its_pilot_which_stays_after_its_end(page, pool, service):
    costs = {"price": {"cpu_hour": 100}, "budget": {"cost": 20_000}}
    service.configure(LEAVING | {"backends": {"lab": costs}}).start()
    pool.submit("executable = /bin/sleep\narguments = 5\nqueue")
    pool.submit('executable = /bin/true\nrequirements = TARGET.Arch == "Zürich"\nqueue 2')
    page.goto(f"{service.url}/?view=jobs&q=alice")
    expect(page.locator("#queue li", has_text="Zürich")).to_contain_text("2 jobs Cannot start here")
    wait_for(lambda: service.get("/pilots").json()["pilots"], "the pilot's end to be in the ledger")
    page.reload()
    page.locator("#runs").get_by_role("link").nth(1).click()
    expect(page.locator("#timeline")).to_contain_text(re.compile("Got a node.*its first job.*Ended"))
    expect(page.locator("#runs")).to_contain_text("alice@")
    expect(page.locator("#log pre")).to_be_visible()
    page.get_by_role("link", name="lab", exact=True).click()
    expect(page.locator("#breakdown")).to_contain_text(re.compile("alice@.*Idle"))
    expect(page.locator("#budgets")).to_contain_text(re.compile(r"[1-9][\d.]* of 20,000.00 spent"))
