"""Which pilot a job gets, where a flavor has `job_images` or `as_user`."""

import classad2
import pytest

from offers import fit_of
from provisioner import image_names
from provisioner.model import ANY_JOB, MadeFor, SlotAd
from provisioner.pilot import made_for

DIGEST = "sha256:" + "0a" * 32
PYTHON = "docker.io/library/python:3"
ALLOWED = {"job_images": [r"docker\.io/library/python:3", r"reg\.example\.org/lab/.*"]}
IN_CONTAINER = "WantContainer = true; Requirements = TARGET.HasContainer && TARGET.HasDockerURL"


def container(image, more=""):
    return f'ContainerImage = "{image}"; {IN_CONTAINER}{more}'


def docker(image):
    return f'DockerImage = "{image}"; WantDocker = true; Requirements = TARGET.HasDocker'


def fit(job, real=(), as_user=False, **pilot):
    ad = classad2.ClassAd('[RequestCpus=1; RequestMemory=128; RequestDisk=1024; Requirements=true; Cmd="a"]')
    ad.update(classad2.ClassAd(f"[{job}]"))
    return fit_of(ad, real, pilot=ALLOWED | pilot, as_user=as_user)


@pytest.mark.parametrize(
    ("text", "full"),
    [
        ("python", "docker.io/library/python:latest"),
        ("docker://python:3", PYTHON),
        ("library/python:3", PYTHON),
        ("docker.io/python:3", PYTHON),
        ("index.docker.io/library/python:3", PYTHON),
        ("me/tool", "docker.io/me/tool:latest"),
        ("localhost/a", "localhost/a:latest"),
        ("reg:5000/a/b_c:V1.0-x", "reg:5000/a/b_c:V1.0-x"),
        (f"python@{DIGEST}", f"docker.io/library/python@{DIGEST}"),
    ],
)
def test_names_are_completed_as_runtimes_do(text, full):
    name = image_names.parse(text)
    assert str(name) == full
    assert "docker://" + text.removeprefix("docker://") in name.spellings()
    assert {image_names.parse(each) for each in name.spellings()} == {name}


@pytest.mark.parametrize(
    "text",
    ["", "Python", "a b", "a\n", "a/../b", "a:", "-a", "$(x)", 'a"', "a@sha256:0", "é", "a" * 300, "a//b"],
)
def test_other_text_is_no_name(text):
    assert image_names.parse(text) is None


@pytest.mark.parametrize(
    "job",
    [
        container("docker://python:3"),
        container("docker://docker.io/library/python:3"),
        docker("python:3"),
        docker("docker://python:3"),
        f'DockerImage = "python:3"; {IN_CONTAINER}',
    ],
)
@pytest.mark.parametrize("containers", ["off", "required"])
def test_an_allowed_image_gets_a_pilot_inside_it(job, containers):
    found = fit(job, containers=containers)
    assert (found.verdict, found.made_for) == ("yes", MadeFor(PYTHON))


@pytest.mark.parametrize(
    "image",
    [
        "python:2",
        "python",
        f"python:3@{DIGEST}",
        "reg.example.org.evil.net/lab/a",
        "reg.example.org/lab/../x",
    ],
)
def test_another_image_needs_apptainer(image):
    assert fit(container(f"docker://{image}")).reason == "image_not_allowed"
    assert fit(docker(image), containers="required").reason == "image_not_allowed"
    nested = fit(container(f"docker://{image}"), containers="required")
    assert (nested.verdict, nested.made_for) == ("yes", ANY_JOB)


def test_the_detail_has_the_name_that_a_pattern_must_match():
    assert fit(docker("python")).detail == "docker.io/library/python:latest is not in `job_images`"
    assert fit(docker("a b")).detail == "'a b' is not the name of an image"


@pytest.mark.parametrize("job", ["", 'ContainerImage = "docker://python:3"', 'DockerImage = "python:3"'])
def test_a_job_that_wants_no_container_gets_an_ordinary_pilot(job):
    found = fit(job)
    assert (found.verdict, found.made_for) == ("yes", ANY_JOB)


def test_a_file_is_never_taken_for_an_image_in_a_registry():
    assert fit(container("python:3")).reason == "no_match"


def test_a_target_directory_needs_apptainer():
    job = container("docker://python:3", '; ContainerTargetDir = "/work"')
    assert "remove container_target_dir" in fit(job).detail
    nested = fit(job, containers="required")
    assert (nested.verdict, nested.made_for) == ("yes", ANY_JOB)


def test_published_ports_are_refused():
    assert (
        "remove container_service_names" in fit(docker("python:3") + '; ContainerServiceNames = "web"').detail
    )


def test_other_causes_keep_their_reason():
    assert fit(docker("python:3") + "; RequestCpus = 999").reason == "too_large"
    assert fit(docker("python:2") + "; RequestCpus = 999").reason == "too_large"


def test_each_kind_of_pilot_learns_only_from_its_own_ads():
    asked = frozenset({"hasx"})
    ordinary = SlotAd("ordinary", {"start": "true", "hasx": "true"}, asked)
    inside = SlotAd("inside", {"start": made_for.START_IN_IMAGE[0], "hasx": "false"}, asked)
    job = container("docker://python:3", " && TARGET.HasX")
    assert fit(job, [ordinary]).verdict == "unknown"
    assert fit("Requirements = TARGET.HasX", [inside]).verdict == "unknown"
    learned = fit(job, [ordinary, inside])
    assert (learned.learned, learned.made_for) == (True, MadeFor(PYTHON))


def test_only_the_attribute_user_says_whose_pilot_it_is():
    others = 'Owner = "bob"; OsUser = "bob"; AccountingGroup = "bob"; PilotUser = "bob@lab"'
    assert fit(f'User = "alice@lab"; {others}', as_user=True).made_for == MadeFor(user="alice@lab")
    assert fit(f'User = "a@lab"; {docker("python:3")}', as_user=True).made_for == MadeFor(PYTHON, "a@lab")
    assert fit(others, as_user=True).reason == "user_not_allowed"
    assert fit('User = "alice@lab"').made_for == ANY_JOB


def test_an_older_image_cannot_run_as_a_user():
    old = SlotAd("old", {"start": " && ".join(made_for.START_AS_USER)}, frozenset({"pilotrunsasuser"}))
    found = fit('User = "alice@lab"', [old], as_user=True)
    assert found.learned
    assert "the pilot image is too old" in found.detail
