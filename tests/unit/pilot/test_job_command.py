"""Which command a job gets in a pilot that runs inside its image. HTCondor writes and reads the ads."""

import json

import classad2
import pytest
from hypothesis import given
from hypothesis import strategies as st

import job_command
from job_command import Image

ENTERS = Image(["enter", "-v"], ["tool", "default"])
UNKNOWN = Image(error="connection refused")
SHELL_FORM = Image(["/bin/sh", "-c", "exec tool"])
OWN = {"Cmd": "tool", "TransferExecutable": False, "Arguments": "a 'b c'"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    for name in ("bin/tool", "bin/enter", "bin/both", "other/tool", "sandbox/both"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch(0o755)
    return root


def answer(root, image, job, directory="sandbox"):
    environment = {
        "_CONDOR_JOB_IWD": f"{root}/{directory}",
        "_CONDOR_SCRATCH_DIR": f"{root}/sandbox",
        "PILOT_JOB_PATH": f"{root}/bin",
    }
    text = job_command.answer(classad2.ClassAd(job).printOld(), image, environment)
    ad = classad2.parseOne(text, classad2.Parser.Old)
    return {name: ad.eval(name) for name in ad}


def command(root, image, job, **options):
    found = answer(root, image, job, **options)
    assert "HookStatusCode" not in found and found["TransferExecutable"] is False
    return f"{found['Cmd'].removeprefix(f'{root}/')} {found['Arguments']}".strip()


@pytest.mark.parametrize(
    ("image", "job", "expected"),
    [
        (Image(), OWN, "bin/tool 'a' 'b c'"),
        (Image(), {**OWN, "Cmd": "both"}, "sandbox/both 'a' 'b c'"),
        (Image(), {"Cmd": "/home/alice/run.sh", "Args": "it's  old"}, "sandbox/run.sh 'it''s' 'old'"),
        (Image(), {"Cmd": "/opt/run", "TransferExecutable": False}, "/opt/run"),
        (Image((), ["tool", "x"]), {"Cmd": ""}, "bin/tool 'x'"),
        (Image((), ["other"]), {"Cmd": "", "Arguments": "tool y"}, "bin/tool 'y'"),
        (ENTERS, OWN, "bin/enter '-v' 'tool' 'a' 'b c'"),
        (ENTERS, {"Cmd": "/home/alice/run.sh"}, "bin/enter '-v' './run.sh'"),
        (ENTERS, {"Cmd": "", "Args": ""}, "bin/enter '-v' 'tool' 'default'"),
        (ENTERS, {"Cmd": "", "Arguments": "'' x"}, "bin/enter '-v' '' 'x'"),
        (ENTERS, {**OWN, "DockerOverrideEntrypoint": True}, "bin/tool 'a' 'b c'"),
        (UNKNOWN, {**OWN, "DockerOverrideEntrypoint": True}, "bin/tool 'a' 'b c'"),
        (SHELL_FORM, {"Cmd": ""}, "/bin/sh '-c' 'exec tool'"),
        (
            Image(["/bin/sh", "-c", 'exec "$0"']),
            {**OWN, "Arguments": ""},
            "/bin/sh '-c' 'exec \"$0\"' 'tool'",
        ),
    ],
)
def test_the_command_is_the_one_that_docker_would_run(root, image, job, expected):
    assert command(root, image, job) == expected


def test_a_jobs_own_path_and_directory_count(root):
    for own in ({"Environment": f"A='x PATH=y' PATH={root}/other"}, {"Env": f"A=1;PATH={root}/other"}):
        assert command(root, Image(), {**OWN, **own}) == "other/tool 'a' 'b c'"
    assert command(root, Image(), {"Cmd": "/home/alice/run.sh"}, directory="home") == "/home/alice/run.sh"


@pytest.mark.parametrize(
    ("image", "job", "reason"),
    [
        (Image(), {"Cmd": ""}, "neither the job nor its image names a command"),
        (Image(), {**OWN, "Cmd": "absent"}, "no program absent"),
        (Image(), {**OWN, "Arguments": classad2.ExprTree('strcat("a")')}, "Arguments is an expression"),
        (UNKNOWN, {**OWN, "DockerOverrideEntrypoint": False}, "(connection refused); set docker_override"),
        (UNKNOWN, {"Cmd": "", "Arguments": "tool", "ContainerImage": "docker://x"}, "has no executable"),
        (SHELL_FORM, OWN, "ignores its arguments"),
    ],
)
def test_a_job_is_held_if_its_command_is_in_doubt(root, image, job, reason):
    found = answer(root, image, job)
    assert found["HookStatusCode"] == 1 and "Cmd" not in found
    assert reason in found["HookStatusMessage"]


@pytest.mark.parametrize("image", [UNKNOWN, SHELL_FORM])
def test_a_container_job_can_run_as_under_apptainer(root, image):
    job = {**OWN, "ContainerImage": "docker://x"}
    assert command(root, image, job) == "bin/tool 'a' 'b c'"
    assert "runs directly" in answer(root, image, job)["HookStatusMessage"]


@given(st.text(st.characters(exclude_characters="\0", codec="utf-8")))
def test_any_text_in_an_entrypoint_stays_one_argument(root, text):
    assert answer(root, Image(["tool", text]), {"Cmd": ""})["Arguments"] == "'{}'".format(
        text.replace("'", "''")
    )


@pytest.mark.parametrize(
    ("entrypoint", "ignores"),
    [
        (["/bin/bash", "-lc", "echo banner"], True),
        (["conda", "run", "bash", "-o", "pipefail", "-ec", "echo banner"], True),
        (["/bin/sh", "-c", "echo banner", "--"], True),
        (["/bin/sh", "-c", "echo a | awk '{print $1}'", "sh"], True),
        (["/bin/sh", "-c", "$@"], True),
        (["/bin/sh", "-c", 'echo "it\'s me"; exec "$@" # that\'s all', "sh"], False),
        (["/bin/sh", "-c", 'exec "$0" "$@"'], False),
        (["/bin/bash", "-c"], False),
        (["/enter.sh", "-c", "settings"], False),
        (["tini", "--"], False),
    ],
)
def test_a_shell_command_that_would_not_run_the_job_is_noticed(entrypoint, ignores):
    assert bool(Image(entrypoint).problem()) == ignores


def test_a_jobs_arguments_are_not_dropped_silently(root):
    assert (
        "ignores its arguments"
        in answer(root, SHELL_FORM, {"Cmd": "", "Arguments": "x"})["HookStatusMessage"]
    )
    told = answer(root, ENTERS, {**OWN, "ContainerImage": "docker://x"})["HookStatusMessage"]
    assert told.startswith("the executable is given to the image's entrypoint enter")


def test_what_install_tree_has_written_is_read(tmp_path):
    (tmp_path / "image.json").write_text(json.dumps({"config": {"Entrypoint": None, "Cmd": ["sh"]}}))
    assert Image.read(tmp_path) == Image((), ["sh"])
    (tmp_path / "image.json").write_text(json.dumps({"config": {"Entrypoint": [""]}}))
    assert Image.read(tmp_path) == Image()
    (tmp_path / "image.json").write_text("")
    line = r'time="now" level=fatal msg="Error parsing image name \"docker://x\": Get \"/v2/\": denied"'
    for said, error in ((f"{line}\nsecond\n", 'Get "/v2/": denied'), ("", "no answer")):
        (tmp_path / "image.error").write_text(said)
        assert Image.read(tmp_path) == Image(error=error)
