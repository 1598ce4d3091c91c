"""What the Slurm backend decides without a cluster. tests/lab/test_slurm.py has the rest."""

import os
import shlex
import shutil
from pathlib import Path

import pytest

from provisioner.backend import BackendError, Cause, Group, Launch, Pilot, Program, Refusal, Shape, State
from provisioner.config.loading import SettingsError, validate
from provisioner.testing import make_backend
from provisioner_slurm.reading import Folder, ended, parse_listing, pilot_of

TABLE = {"type": "slurm", "state_dir": "/home/osg/pilots", "token_file": "token"}
SIGTERM = '{"cause": "sigterm", "jobs_run": 1, "busy_seconds": 1}'


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state_dir": "~/pilots"}, "absolute path"),
        ({"state_dir": "/home/a b"}, "absolute path"),
        ({"state_dir": "/home/%u"}, "absolute path"),
        ({"sbatch_options": ["-C avx512"]}, "one long option"),
        ({"sbatch_options": ["--array=1-9"]}, "tracking of pilots"),
        ({"sbatch_options": ["--cluster=other"]}, "tracking of pilots"),
        ({"sbatch_options": ["--mem=1G"]}, "follows the pilot's shape"),
        ({"time_limit": "48h"}, "90 s early"),
        ({"pilot": {"profile": "prp"}}, "read-only in Apptainer"),
        ({"exclusive": True}, "size in `shapes`"),
        ({"flavors": {"g": {"gpu": "gpu:a100:2"}}}, "without a count"),
        ({"flavors": {"g": {"gpu": "gpu:2"}}}, "without a count"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_load(changes, message):
    document = {"pool": {"collectors": ["cm"]}, "pilot": {"image": "i"}, "backends": {"s": TABLE | changes}}
    with pytest.raises(SettingsError, match=message):
        validate(document, Path("x"))


@pytest.mark.parametrize(
    ("prefix", "message"),
    [(["/no/ssh"], "cannot run /no/ssh"), (["true"], "pass standard input"), (["false"], "exit code 1")],
)
def test_a_prefix_that_does_not_work_is_never_an_empty_cluster(prefix, message):
    with pytest.raises(BackendError, match=message):
        make_backend({**TABLE, "command_prefix": prefix}).observe()


def test_a_flavor_replaces_the_backends_options_and_bad_nodes_are_excluded():
    flavors = {"f": {"partition": "b", "exclusive": False}}
    backend = make_backend({**TABLE, "partition": "a", "qos": "low", "exclusive": True, "flavors": flavors})
    program = Program("example.org/pilot:1", {}, "/token", "/pilot", 3600, 30, None, ("run",))
    words = backend.render(
        Launch(Pilot("p", Group("site", "f", Shape(1, 1, 1))), program, ("n1", "n2"))
    ).split()
    assert {"--partition=b", "--qos=low", "--exclude=n1,n2", "docker://example.org/pilot:1"} <= set(words)
    assert "--exclusive" not in words


@pytest.mark.parametrize(("gpus", "gres"), [(2, "gpu:a100:2,lscratch:50"), (0, "lscratch:50")])
def test_the_operators_gres_and_excluded_nodes_add_to_the_pilots_own(gpus, gres):
    options = ["--gres=lscratch:50", "--exclude=old[1-4]", "--hold"]
    backend = make_backend({**TABLE, "sbatch_options": options, "flavors": {"f": {"gpu": "gpu:a100"}}})
    program = Program("/pilot.sif", {}, "/token", "/pilot", 3600, 30, None, ("run",))
    launch = Launch(Pilot("p", Group("site", "f", Shape(1, 1, 1, gpus))), program, ("n1",))
    words = shlex.split(backend.render(launch).partition("\n")[0])
    chosen = [word for word in words if word.startswith(("--gres", "--exclude", "--hold"))]
    assert chosen == [f"--gres={gres}", "--exclude=n1,old[1-4]", "--hold"]


def test_a_pending_job_is_stuck_only_if_waiting_will_not_help():
    def is_stuck(reason):
        [record] = parse_listing(
            f"site/p/\njob|7|PENDING|10|N/A|N/A||/root/site/p|{reason}\n", "/root"
        ).values()
        return pilot_of(Folder("site", "p"), record).stuck

    never = [
        "QOSMinGRES",
        "QOSMinCpuNotSatisfied",
        "QOSMaxCpuPerNode",
        "AssocMaxMemPerNode",
        "MaxMemPerLimit",
    ]
    never += ["PartitionTimeLimit", "QOSMaxWallDurationPerJobLimit"]
    later = ["Priority", "Resources", "QOSMaxNodePerUserLimit", "QOSMaxGRESPerUser", "AssocMaxJobsLimit"]
    never += ["JobHeldAdmin", "JobHeldUser", "JobHoldMaxRequeue", "DependencyNeverSatisfied"]
    never += ["PartitionInactive", "AssocGrpBillingMinutes", "QOSGrpCPUMinutesLimit", "AssocGrpWallLimit"]
    never += [
        "Job's QOS not permitted to use this partition (gpu allows high not normal)",
        "uid 2002 not in group permitted to use this partition (gpu). groups allowed: staff",
        "Reservation course was deleted",
        "Reservation course is invalid",
        "launch failed requeued held",
        "job requeued in held state",
    ]
    later += ["AssocGrpBillingRunMinutes", "QOSGrpCPURunMinutesLimit", "AssocGrpCpuLimit", "PartitionDown"]
    later += ["Dependency", "Reservation", "ReqNodeNotAvail, Reserved for maintenance"]
    assert list(filter(is_stuck, never + later)) == never


def read(state, claim):
    listing = f"site/p/\nsite/p/id:7\n{claim}\njob|7|{state}|10|20|40|n1|/root/site/p|None\n"
    listing += "job|8|RUNNING|1|2|3|n2|/root-2/site/p|None\n"
    [record] = parse_listing(listing, "/root").values()
    return pilot_of(Folder("site", "p"), record), record


@pytest.mark.parametrize(
    ("state", "output", "cause"),
    [
        ("PREEMPTED", SIGTERM, Cause.PREEMPTED),
        ("PREEMPTED", "", Cause.PREEMPTED),
        ("PREEMPTED", SIGTERM.replace("sigterm", "failed"), Cause.PREEMPTED),
        ("PREEMPTED", SIGTERM.replace("sigterm", "drained"), Cause.DRAINED),
        ("NODE_FAIL", SIGTERM.replace("sigterm", "failed"), Cause.VANISHED),
        ("TIMEOUT", SIGTERM, Cause.DEADLINE),
        ("NODE_FAIL", "", Cause.VANISHED),
        ("PENDING", "", Cause.VANISHED),  # requeued by the site, or by a controller that crashed
        ("COMPLETED", "", Cause.VANISHED),  # and run again
        ("FAILED", "", Cause.FAILED),
        ("OUT_OF_MEMORY", "", Cause.FAILED),
        ("OUT_OF_MEMORY", SIGTERM, Cause.FAILED),
    ],
)
def test_slurms_state_tells_why_a_pilot_ended(state, output, cause):
    pilot, record = read(state, "site/p/claim:started 21 n1")
    assert record.live_job is None
    assert ended(pilot, record, "", output).ending.cause is cause
    assert ended(pilot, record, "", output).ending.overrun == ("memory" if state == "OUT_OF_MEMORY" else "")


def test_a_pilot_that_could_not_note_its_end_has_the_time_that_slurm_gives():
    assert ended(*read("NODE_FAIL", "site/p/claim:started 21 n1"), "", "").ending.at == 40


@pytest.mark.parametrize("state", ["RUNNING", "SUSPENDED", "COMPLETING", "NEW_IN_SLURM_30"])
def test_a_job_that_may_have_run_counts_as_started(state):
    pilot, _ = read(state, "")
    assert (pilot.state, pilot.started, pilot.node) == (State.STARTING, 20, "n1")


@pytest.mark.parametrize("state", ["REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"])
def test_a_held_job_is_stuck_and_its_pilot_has_ended_if_it_ran_before(state):
    assert read(state, "")[0].stuck
    pilot, record = read(state, "site/p/claim:started 21 n1")
    assert record.live_job is None
    assert ended(pilot, record, "0 30", SIGTERM).ending.cause is Cause.SIGTERM


@pytest.mark.parametrize(
    ("state", "claim", "cause"),
    [
        ("CANCELLED", "", Cause.FAILED),
        ("BOOT_FAIL", "", Cause.FAILED),
        ("CANCELLED", "site/p/claim:withdrawn", Cause.WITHDRAWN),
    ],
)
def test_a_job_that_got_a_node_and_never_ran_has_failed_there_unless_we_withdrew_it(state, claim, cause):
    pilot = ended(*read(state, claim), "", "")
    assert (pilot.ending.cause, pilot.node) == (cause, "n1")


def test_another_backends_pilot_is_listed_only_if_this_cluster_knows_it_or_it_has_ended(tmp_path):
    folders = {
        "queued": {"id": "7"},
        "elsewhere": {"id": "8"},
        "ended": {"id": "9", "exit": "3 30"},
        "half-made": {},
    }
    old = tmp_path / "contract/old"
    for name, files in folders.items():
        (old / name).mkdir(parents=True)
        for file, text in files.items():
            (old / name / file).write_text(f"{text}\n")
    (tmp_path / "squeue").write_text(f"#!/bin/sh\necho 'job|7|PENDING|10|N/A|N/A||{old}/queued|Priority'")
    (tmp_path / "squeue").chmod(0o755)
    prefix = ["env", f"PATH={tmp_path}:{os.environ['PATH']}"]
    backend = make_backend({**TABLE, "state_dir": str(tmp_path), "command_prefix": prefix})
    backend.maintain()
    observation = backend.observe()
    others = {pilot.name: pilot for pilot in observation.others}
    assert observation.pilots == ()
    assert {name: (pilot.group.backend, pilot.state) for name, pilot in others.items()} == {
        "queued": ("old", State.QUEUED),
        "ended": ("old", State.ENDED),
    }
    backend.remove(others["ended"])
    assert sorted(folder.name for folder in old.iterdir()) == ["elsewhere", "half-made", "queued"]


@pytest.fixture
def local(tmp_path):
    """Makes backends on this host, whose sbatch accepts every job and whose squeue shows it as pending."""
    pending = f'for f in {tmp_path}/contract/site/*; do echo "job|7|PENDING|10|N/A|N/A||$f|Priority"; done'
    for name, script in {"sbatch": "echo 7", "squeue": pending, "token": "secret"}.items():
        (tmp_path / name).write_text(script if name == "token" else f"#!/bin/sh\n{script}")
        (tmp_path / name).chmod(0o700)
    prefix = ["env", f"PATH={tmp_path}:{os.environ['PATH']}"]
    paths = {"state_dir": str(tmp_path), "token_file": str(tmp_path / "token")}
    return lambda: make_backend({**TABLE, **paths, "command_prefix": prefix})


def launched(backend, **fields):
    program = Program("/images/a&b c.sif", {}, "/token", "/pilot", 3600, 30, None, ("run",), **fields)
    backend.launch(Launch(Pilot("p", Group("site", "default", Shape(1, 1, 1))), program))
    [pilot] = backend.observe().pilots
    return pilot


def test_a_request_to_drain_is_text_in_the_mounted_file_and_survives_a_restart(local, tmp_path):
    pilot = launched(local(), drain_path_env="PILOT_DRAIN_FILE")
    assert (pilot.image, pilot.drainable, pilot.drain) == ("/images/a&b c.sif", True, "")
    with (tmp_path / "contract/site/p/drain").open() as mounted:
        local().drain(pilot, "it's $(false)\nsite/q/id:8")
        assert mounted.read() == "it's $(false) site/q/id:8"
    assert [each.drain for each in local().observe().pilots] == ["it's $(false) site/q/id:8"]


def test_a_program_that_reads_no_request_is_not_drainable(local):
    assert not launched(local()).drainable


def test_a_pilot_of_an_older_service_gets_no_request(local, tmp_path):
    folder = tmp_path / "contract/site/p"
    folder.mkdir(parents=True)
    (folder / "identity").write_text("backend=site&flavor=default&created=10\n")
    [pilot] = local().observe().pilots
    assert (pilot.image, pilot.drainable) == ("", False)
    local().drain(pilot, "operator")
    assert local().observe().pilots == (pilot,)


def replace_command(path, script):
    path.write_text(f"#!/bin/sh\ncd {path.parent}\n{script}")
    path.chmod(0o700)


def test_what_happens_while_squeue_waits_is_read_whole(local, tmp_path):
    backend, site = local(), tmp_path / "contract/site"
    pilot = launched(backend)
    for name in ("removed", "brief"):
        shutil.copytree(site / "p", site / name)
    (site / "p").rename(tmp_path / "p")
    meanwhile = f"""mv p {site}; rm -r {site}/removed
        echo started 20 n1 >{site}/brief/claim; echo 0 30 >{site}/brief/exit
        echo 'job|7|PENDING|10|N/A|N/A||{site}/p|Priority'
        echo 'job|8|CANCELLED|10|20|30|n1|{site}/brief|None'"""
    replace_command(tmp_path / "squeue", meanwhile)
    pilots = {each.name: each for each in backend.observe().pilots}
    assert pilots.keys() == {"p", "brief"}
    assert pilots["p"] == pilot  # without its flavor, no flavor's quota would count it
    assert (pilots["brief"].started, pilots["brief"].ending.cause) == (20, Cause.SIGTERM)


@pytest.mark.parametrize("fault", ["scancel was lost", "sbatch was late"])
def test_a_queued_job_that_can_start_no_container_is_no_supply_and_is_cancelled(local, tmp_path, fault):
    backend, folder = local(), tmp_path / "contract/site/p"
    pilot = launched(backend)
    backend.maintain()
    listed = f"job|7|PENDING|10|N/A|N/A||{folder}|Priority"
    replace_command(
        tmp_path / "squeue", f"case $* in *--name*) echo 7 PENDING {folder};; *) echo '{listed}'; esac"
    )
    if fault == "scancel was lost":
        replace_command(tmp_path / "scancel", "exit 1")
        with pytest.raises(BackendError):
            backend.remove(pilot)
    else:
        shutil.rmtree(folder)
    assert [each.terminating for each in backend.observe().pilots] == [True]
    replace_command(tmp_path / "scancel", 'echo "$@" >cancelled')
    backend.maintain()
    assert (tmp_path / "cancelled").read_text() == "--state=PENDING 7\n"
    assert not folder.exists()


@pytest.mark.parametrize("now", ["", "7 RUNNING $folder"])
def test_a_job_that_leaves_the_queue_just_before_scancel_is_no_error(local, tmp_path, now):
    pilot, folder = launched(local()), tmp_path / "contract/site/p"
    listing = f"folder={folder}; if [ -e asked ]; then echo {now}; else echo 7 PENDING $folder; fi"
    replace_command(tmp_path / "squeue", listing)
    replace_command(tmp_path / "scancel", "touch asked; echo Invalid job id specified >&2; exit 1")
    local().remove(pilot)
    assert not folder.exists()


@pytest.mark.parametrize(
    "said",
    [
        "Unable to contact slurm controller (connect failure)",
        "Message receive failure",
        "Slurm backup controller in standby mode",
        "Controller is in standby mode, try a different controller",
        "Protocol authentication error",
        "Process is shutting down and closing all communications",
    ],
)
def test_a_controller_that_is_not_working_has_rejected_nothing(local, tmp_path, said):
    replace_command(tmp_path / "sbatch", f"echo 'Batch job submission failed: {said}' >&2; exit 1")
    with pytest.raises(BackendError) as error:
        launched(local())
    assert said in str(error.value)
    assert not isinstance(error.value, Refusal)


def test_a_state_folder_that_is_not_mounted_cancels_no_job(local, tmp_path):
    backend, root = local(), tmp_path / "contract"
    assert backend.observe().pilots == ()  # before the first launch, there is no folder and no job
    pilot, folder = launched(backend), root / "site/p"
    listed = f"job|7|PENDING|10|N/A|N/A||{folder}|Priority"
    replace_command(
        tmp_path / "squeue", f"case $* in *--name*) echo 7 PENDING {folder};; *) echo '{listed}'; esac"
    )
    replace_command(tmp_path / "scancel", "touch cancelled")
    root.rename(tmp_path / "unmounted")
    for call in (backend.maintain, backend.observe):
        with pytest.raises(BackendError, match=f"{root} is missing.*mount"):
            call()
        assert not (tmp_path / "cancelled").exists()
    (tmp_path / "unmounted").rename(root)
    assert backend.observe().pilots == (pilot,)
