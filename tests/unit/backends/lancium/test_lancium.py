"""The Lancium backend against the stand-in server."""

import codecs
import json
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from lab.lancium import Lancium, Reply
from provisioner.backend import (
    BackendError,
    Cause,
    Changed,
    Group,
    Launch,
    NoCapacity,
    Pilot,
    Program,
    Refusal,
    Rejected,
    Shape,
    State,
)
from provisioner.config.loading import SettingsError, validate
from provisioner.testing import BackendContract, Site, make_backend, silent_server, wait_for
from renaming import RenamedBackend
from slow_server import BODY_FOREVER, HEADERS_FOREVER, slow_server

TOKEN = "pool.t0ken.s3cret"
PROGRAM = Program(
    "me/pilot",
    {},
    "/token",
    "/pilot",
    3600,
    30,
    None,
    ("sh", "../../../pilot.sh"),
    token_path_env="TOKEN_FILE",
)
LAUNCH = Launch(Pilot("contract-1", Group("site", "default", Shape(2, 4096, 1024))), PROGRAM)
CALLS_IN_A_LAUNCH = 6  # sign in, list, create, declare, upload, submit


class LanciumSite(Site):
    token, can_be_priced = TOKEN, True

    def __init__(self, server, folder):
        self.server, self.token_file = server, folder / "pool.token"
        self.token_file.write_text(TOKEN)
        (folder / "pilot.sh").write_text("until [ -e end ]; do sleep 0.02; done; . ./end")

    def settings(self):
        return self.server.backend_settings(self.token_file)

    def backend(self, **changes):
        return make_backend({**self.settings(), **changes})

    def program(self):
        return PROGRAM

    def jobs(self):
        return [job for job in list(self.server.jobs.values()) if job["status"] != "delete pending"]

    def pilots(self):
        return [job["name"].split(" name:")[1].split()[0] for job in self.jobs()]

    def job(self, name):
        return self.jobs()[self.pilots().index(name)]

    def start(self, name):
        self.server.start(self.job(name))

    def finish(self, name, last_line, exit_code):
        draft = self.server.working_directory(self.job(name)) / "draft"
        draft.write_text(f"seq 5000; echo '{last_line}'; exit {exit_code}")
        draft.rename(draft.with_name("end"))

    def drain_file(self, name):
        job = self.job(name)
        [path] = (each["value"] for each in job["environment"] if each["variable"] == "PILOT_DRAIN_FILE")
        file = self.server.working_directory(job) / path
        return file.read_text() if file.exists() else ""

    @contextmanager
    def refusing(self):
        self.server.submit_status = 503
        yield NoCapacity

    @contextmanager
    def hanging(self):
        with silent_server() as port:
            yield {"url": f"http://127.0.0.1:{port}"}

    def uploaded(self, job):
        return (self.server.working_directory(job) / "pool.token").read_text()


@pytest.fixture
def site(tmp_path):
    with Lancium(tmp_path / "lancium", {"me/pilot": lambda _: []}, start_jobs=False) as server:
        yield LanciumSite(server, tmp_path)


class TestContract(BackendContract, RenamedBackend):
    pass


@contextmanager
def cut_off(server, calls, last_arrives):
    """The server hears no more from the service after so many calls, as if it had been killed."""
    heard = []

    def intercept(request, answer):
        heard.append(request)
        if len(heard) <= calls:
            return answer()
        if last_arrives and len(heard) == calls + 1:
            answer()
        return None

    before, server.intercept = server.intercept, intercept
    yield
    server.intercept = before


def test_a_launch_makes_the_calls_that_the_crash_test_covers(site):
    site.backend().launch(LAUNCH)
    assert len(site.server.calls) == CALLS_IN_A_LAUNCH


@pytest.mark.parametrize("retried", [False, True])
@pytest.mark.parametrize("last_arrives", [False, True])
@pytest.mark.parametrize("calls", range(CALLS_IN_A_LAUNCH))
def test_a_crash_at_any_call_leaves_no_orphan_and_no_duplicate(site, calls, last_arrives, retried):
    with cut_off(site.server, calls, last_arrives), pytest.raises(BackendError) as error:
        site.backend().launch(LAUNCH)
    assert not isinstance(error.value, Refusal)
    made = site.pilots()
    restarted = site.backend()
    assert [pilot.name for pilot in restarted.observe().pilots] == made  # it counts from the first call
    restarted.launch(LAUNCH) if retried else restarted.maintain()
    expected = [("queued", 1, f"{TOKEN}\n")] if made or retried else []
    assert [(job["status"], len(job["input_files"]), site.uploaded(job)) for job in site.jobs()] == expected


@pytest.mark.parametrize("calls", range(5, CALLS_IN_A_LAUNCH + 2))
def test_a_crash_while_clearing_a_refused_job_is_no_refusal_and_leaves_no_orphan(site, calls):
    site.server.submit_status = 402
    with cut_off(site.server, calls, False), pytest.raises(BackendError) as error:
        site.backend().launch(LAUNCH)
    assert not isinstance(error.value, Refusal)
    assert site.pilots() == ["contract-1"]
    site.backend().maintain()
    assert site.pilots() == []


def test_a_create_that_arrives_after_its_retry_is_cleared(site):
    late, backend = [], site.backend()
    direct = site.server.intercept
    site.server.intercept = lambda call, answer: (
        late.append(answer) if call[:2] == ("POST", "/jobs") else answer()
    )
    with pytest.raises(BackendError):
        backend.launch(LAUNCH)
    site.server.intercept = direct
    backend.launch(LAUNCH)
    [create] = late
    assert create().status == 201
    assert len(backend.observe().pilots) == 1
    backend.maintain()
    assert [job["status"] for job in site.jobs()] == ["queued"]


def test_another_backends_half_made_launch_is_neither_counted_nor_touched(site):
    with cut_off(site.server, 3, False), pytest.raises(BackendError):
        site.backend().launch(LAUNCH)
    other = make_backend(site.settings(), "other")
    other.maintain()
    assert other.observe().others == ()
    assert [job["status"] for job in site.jobs()] == ["created"]


def test_missing_billing_and_a_missing_image_are_rejections_that_say_so(site):
    site.server.submit_status = 402
    with pytest.raises(Rejected, match="billing"):
        site.backend().launch(LAUNCH)
    with pytest.raises(Rejected, match="image store"):
        site.backend().launch(replace(LAUNCH, program=replace(PROGRAM, image="me/typo")))
    assert site.pilots() == []


def test_the_access_token_is_reused_renewed_early_and_replaced_when_refused(site, monkeypatch):
    def sign_ins():
        backend.observe()
        return site.server.calls.count("POST /access_tokens")

    backend = site.backend()
    assert [sign_ins(), sign_ins()] == [1, 1]
    site.server.tokens.clear()
    assert sign_ins() == 2
    monkeypatch.setattr("provisioner_lancium.api.RENEW_AFTER", 0)
    site.server.calls.clear()
    backend.observe()
    assert site.server.calls == ["POST /access_tokens", "GET /jobs"]


@pytest.mark.parametrize("key", ["wrong-key", "wrong-key\nsecond line", "wrong-key\u2019", ""])
def test_a_bad_key_names_its_file_and_is_not_shown(site, key):
    site.server.key_file.write_text(key)
    with pytest.raises(Rejected, match=r"api\.key") as error:
        site.backend().observe()
    assert "wrong-key" not in str(error.value)


def test_secret_files_may_be_saved_by_any_editor(site):
    site.server.key_file.write_bytes(codecs.BOM_UTF8 + f" {site.server.key}\r\n".encode())
    site.token_file.write_text(f"{TOKEN}\r\n", encoding="utf-16")
    site.backend().launch(LAUNCH)
    assert site.uploaded(site.job("contract-1")) == f"{TOKEN}\n"


def test_a_read_is_retried_and_a_strange_reply_is_never_an_empty_list(site):
    backend = site.backend()
    backend.launch(LAUNCH)
    replies = [Reply(502)]
    site.server.intercept = lambda _, answer: replies.pop() if replies else answer()
    assert len(backend.observe().pilots) == 1
    for body in (b"<html>Sign in</html>", {}, {"jobs": None}, {"jobs": [1]}):
        replies.append(Reply(200, body))
        with pytest.raises(BackendError, match="`url`"):
            backend.observe()


def test_pilots_offer_the_whole_blocks_that_are_billed(site):
    flavors = {
        "ladder": {"max": {"cpus": 13, "memory": "64Gi", "disk": "60Gi"}},
        "gpu": {
            "gpu": "k80",
            "qos": "low",
            "shapes": [{"cpus": 1, "memory": "15Gi", "disk": "1500Mi", "gpus": 2}],
        },
    }
    backend = site.backend(flavors=flavors, account="physics")
    ladder, gpu = backend.flavors()
    assert ladder.shapes == tuple(Shape(2 * n, 4096 * n, 10240 * n) for n in (1, 2, 4, 6))
    assert gpu.shapes == (gpu.max,) == (Shape(8, 16384, 2048, 2),)
    program = replace(PROGRAM, deadline=5, env={"TEXT": "a 'b'\n$(c), d"})
    backend.launch(Launch(Pilot("contract-1", Group("site", "gpu", gpu.max)), program))
    [job] = site.jobs()
    assert (
        job["resources"].items()
        >= {"core_count": 8, "memory": 16, "scratch": 2, "gpu": "k80", "gpu_count": 2}.items()
    )
    assert (job["qos"], job["account"], job["max_run_time"]) == ("low", "physics", 600)
    assert {"variable": "TEXT", "value": "a 'b'\n$(c), d"} in job["environment"]
    assert TOKEN not in json.dumps(job)
    assert not backend.settings.withdraw


def test_check_names_what_is_not_offered(site):
    backend = site.backend(flavors={"big": {"gpu": "h100", "shapes": [{"cpus": 80}]}})
    launch = Launch(Pilot("p", Group("site", "big", backend.flavors()[0].max)), PROGRAM)
    assert [finding.problem for finding in backend.check([launch]) if finding.problem] == [
        "gpu 'h100' is not offered",
        "no machine is large enough: core_count 80 is over 72, memory 160 is over 128",
    ]


def test_output_that_is_not_ready_is_not_taken_for_a_failure(site):
    backend = site.backend()
    backend.launch(LAUNCH)
    site.start("contract-1")
    site.finish("contract-1", '{"cause": "idle", "jobs_run": 1, "busy_seconds": 2}', 0)
    direct = site.server.intercept
    site.server.intercept = lambda call, answer: (
        Reply(202, {"progress": 5}) if "output" in call.path else answer()
    )
    wait_for(lambda: backend.observe().pilots[0].terminating, "the job to end")
    assert backend.observe().pilots[0].state is State.STARTING
    site.server.intercept = direct
    assert backend.observe().pilots[0].ending.cause is Cause.IDLE
    site.server.calls.clear()
    backend.observe()
    assert site.server.calls == ["GET /jobs"]


@pytest.mark.parametrize("status", [202, 403, 500])
def test_output_is_awaited_from_the_first_request_and_not_for_ever(site, monkeypatch, status):
    site.backend().launch(LAUNCH)
    site.start("contract-1")
    site.finish("contract-1", '{"cause": "idle", "jobs_run": 1, "busy_seconds": 2}', 0)
    wait_for(lambda: site.backend().observe().pilots[0].ending, "the job to end")
    site.job("contract-1")["completed_at"] = "2022-07-01T14:00:07.137Z"  # while the service was down
    site.server.intercept = lambda call, answer: Reply(status, {}) if "output" in call.path else answer()
    restarted = site.backend()
    [pilot] = restarted.observe().pilots
    assert (pilot.ending, pilot.terminating) == (None, True)
    monkeypatch.setattr("provisioner_lancium.backend.OUTPUT_TIMEOUT", 0)
    [pilot] = restarted.observe().pilots
    assert "no exit record" in pilot.ending.detail  # and so it holds no quota, and can be removed


def test_a_request_to_drain_survives_a_crash_and_another_process_finds_it(site, monkeypatch):
    def reasons():
        return [pilot.drain for pilot in service.observe().pilots]

    service = site.backend()
    service.launch(replace(LAUNCH, program=replace(PROGRAM, drain_path_env="PILOT_DRAIN_FILE")))
    [pilot] = service.observe().pilots
    with pytest.raises(Changed, match="only once it runs"):
        service.drain(pilot, "operator")
    site.start(pilot.name)
    with cut_off(site.server, 2, False), pytest.raises(BackendError):  # the file is declared, and not sent
        site.backend().drain(pilot, "operator")
    assert reasons() == [""]
    site.server.calls.clear()
    assert (reasons(), site.server.calls) == ([""], ["GET /jobs"])

    monkeypatch.setattr("provisioner_lancium.draining.READ_EVERY", 0)
    (site.server.working_directory(site.job(pilot.name)) / "pilot.drain").write_bytes(b"a job's \xff text")
    assert reasons() == [""]
    site.backend().drain(pilot, "operator")
    replies = [Reply(403), Reply(202, {"progress": 5})]
    site.server.intercept = lambda call, answer: (
        replies.pop() if replies and "drain" in call.path else answer()
    )
    assert [reasons(), reasons(), reasons()] == [[""], [""], ["operator"]]


def test_a_pilot_that_was_started_without_a_drain_file_is_not_drainable(site):
    site.backend().launch(LAUNCH)
    assert [pilot.drainable for pilot in site.backend().observe().pilots] == [False]


def test_a_launch_that_cannot_be_finished_without_the_token_says_so(site):
    with cut_off(site.server, 3, False), pytest.raises(BackendError):
        site.backend().launch(LAUNCH)
    site.token_file.unlink()
    with pytest.raises(Rejected, match=r"pool\.token cannot be read"):
        site.backend().maintain()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"url": None}, "url: is required"),
        ({"url": "http://compute.example.org"}, "use https"),
        ({"url": "compute.example.org"}, "not a base URL"),
        ({"pilot": {"lifetime": "30d"}}, "30 days"),
        ({"flavors": {"g": {"gpu": "nvidia.com/gpu"}}}, 'gpu = "k80"'),
    ],
)
def test_settings_that_cannot_work_are_refused_at_load(changes, message):
    table = {
        "type": "lancium",
        "url": "https://example.org",
        "api_key_file": "k",
        "token_file": "t",
        **changes,
    }
    table = {key: value for key, value in table.items() if value}
    with pytest.raises(SettingsError, match=message):
        validate(
            {"pool": {"collectors": ["cm"]}, "pilot": {"image": "i"}, "backends": {"l": table}}, Path("x")
        )


@pytest.mark.parametrize("start", [HEADERS_FOREVER, BODY_FOREVER])
def test_a_reply_that_never_ends_meets_the_deadline(site, start):
    with slow_server(start) as port, pytest.raises(BackendError, match="no answer in time"):
        site.backend(url=f"http://127.0.0.1:{port}", timeout="500ms").observe()
