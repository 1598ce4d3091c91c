"""Pilots inside an image that has no HTCondor, and pilots that have their jobs' owner's account."""

import json
from dataclasses import replace

import pytest
from pilot_launcher import Launcher, job
from queues import backend, pilots, wait_for_history

from lab import node, registry
from lab.cases import USER, Case
from lab.host import CHECKOUT, wait_for
from provisioner.model import Account, Cause, Shape

CASES = [CHECKOUT / "tests/corpus" / name for name in ("container-universe", "docker-universe")]
IMAGES = ("busybox", "debian", "musl", "no-shell", "root")
ROOMY = Shape(8, 2048, 1024)
ALICE = Account("alice", 2001, 2001, (3000, 3001), "/home/alice")
# As if the image had set them. Each of the first five would stop HTCondor or the pilot's scripts.
VARIABLES = {
    "LD_PRELOAD": "/lib/ld-musl-x86_64.so.1",
    "BASH_ENV": "/bin/false",
    "PYTHONHOME": "/nowhere",
    "OPENSSL_CONF": "/bin/sh",
    "_CONDOR_START": "false",
    "ODD": "a 'b' \"c\" $(d) $$ \\ # é",
}


@pytest.fixture
def launcher(pool, namespace):
    return Launcher(pool, namespace)


def submit(pool, text="", user="alice", **commands):
    """`text` comes last. Each job has an output file and a log of its own."""
    files = {"output": "$(Cluster).out", "error": "$(Cluster).err", "log": "$(Cluster).log"}
    commands = {**files, "request_memory": "128M", "request_disk": "16M", **commands}
    lines = [f"{name} = {value}" for name, value in commands.items()]
    return pool.submit("\n".join([*lines, text or "queue"]), user=user)


def output(launcher, cluster):
    home = launcher.pool.schedd.home()
    launcher.completed(cluster)
    assert (home / f"{cluster}.err").read_text() == ""
    return (home / f"{cluster}.out").read_text()


def log_in(pool, cluster, command):
    home = pool.schedd.home()
    login = ("condor_ssh_to_job", "-auto-retry", f"{cluster}.0", command)
    return pool.schedd.condor(
        "timeout", "150", "env", f"--chdir={home}", f"HOME={home}", *login, user="alice"
    )


def test_the_container_jobs_of_the_corpus_run_in_any_image(pool, namespace, service, launcher):
    names = {name: registry.image(name) for name in IMAGES}
    cases = []
    for name, image in names.items():
        for source in CASES:
            cases.append(Case(source, pool.schedd.home(USER) / name))
            cases[-1].submit(pool.schedd, {"IMAGE": image})
    shapes = {"default": {"shapes": [{"cpus": 4, "memory": "2Gi", "disk": "1Gi"}]}}
    [trusted] = registry.trust(namespace)["volumes"]
    hashed = node.run("openssl", "x509", "-hash", "-noout", "-in", registry.CERTIFICATE).strip()
    for_curl = trusted | {"mount_path": f"/etc/ssl/certs/{hashed}.0"}
    settings = backend(volumes=[trusted, for_curl], flavors=shapes)
    service.configure({"pilot": {"job_images": [registry.PATTERN]}, **settings}).start()

    bare = {"docker_image": names["no-shell"]}
    url = f"https://{registry.PUBLIC}/v2/_catalog"
    download = submit(pool, **bare, executable="/bin/cat", arguments="_catalog", transfer_input_files=url)
    linked = submit(pool, docker_image=names["musl"], executable="hello")
    waits = submit(pool, **bare, executable="/.pilot/bin/sleep", arguments=1000)
    done = wait_for_history(pool, len(cases) + 2)

    assert {str(case.folder): case.wrong_files() for case in cases if case.wrong_files()} == {}
    assert "no-shell" in json.loads(output(launcher, download))["repositories"]
    assert log_in(pool, waits, "echo $USER") == "pilot\n"
    assert output(launcher, linked) == "hello from musl\n"
    image_of = {pod["metadata"]["name"]: pod["spec"]["containers"][0]["image"] for pod in pilots(namespace)}
    for ad in done:
        wanted = ad.get("DockerImage") or ad["ContainerImage"].removeprefix("docker://")
        assert (image_of[ad["LastRemoteHost"].partition("@")[2]], ad["NumJobStarts"]) == (wanted, 1)


def test_a_job_gets_its_images_entrypoint_and_variables(pool, namespace, launcher):
    image = registry.image("entrypoint", private=True)
    other = {"type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": '{"auths": {}}'}}
    namespace.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "other"}, **other})
    secrets = ["other", registry.add_pull_secret(namespace)]
    settings = {**registry.trust(namespace), "image_pull_secrets": secrets}
    launcher.launch("entry", ROOMY, image=image, backend=settings)
    (pool.schedd.home() / "own.sh").write_text('#!/bin/sh\necho "own $ENTERED $1"\n')
    docker, container = (
        {"universe": "docker", "docker_image": image},
        {"container_image": f"docker://{image}"},
    )
    greet = {"executable": "greet", "arguments": '"\'a  \\ ""é"" it\'\'s\'"'}
    own = {"executable": "own.sh", "transfer_executable": "true", "arguments": "old-style"}
    about = "echo $PATH `whoami` $USER; [ $HOME = $PWD ] && /.pilot/bin/condor_chirp ulog hello"
    expected = {
        submit(pool, **docker): "hello world (entered)\n",
        submit(pool, **container, arguments="greet you", environment="GREETING=hi"): "hi you (entered)\n",
        submit(pool, **container, **greet): 'hello a  \\ "é" it\'s (entered)\n',
        submit(pool, **docker, **greet, docker_override_entrypoint="true"): 'hello a  \\ "é" it\'s\n',
        submit(pool, **docker, **own): "own yes old-style\n",
        submit(pool, job(about), **docker, want_io_proxy="true"): "/opt/tool/bin:/bin pilot pilot\n",
    }
    absent = submit(pool, **docker, executable="absent", docker_override_entrypoint="true")
    too_large = submit(pool, job("fallocate -l 3G large; sleep 1000"), **container)
    others = [
        submit(pool, job("true")),
        submit(pool, job("true"), docker_image=registry.image("busybox")),
        submit(pool, job("true"), **container, container_target_dir="/srv"),
    ]

    assert launcher.disagreements("entry") == {}
    assert {cluster: output(launcher, cluster) for cluster in expected} == expected
    assert "there is no program absent" in launcher.held(absent)
    assert "raise request_disk" in launcher.held(too_large)
    for cluster in others:
        launcher.refused(cluster)
    assert [ad["NumJobStarts"] for ad in pool.jobs("JobStatus == 1")] == [0] * len(others)


def test_a_root_pilot_in_an_image_whose_entrypoint_is_unknown(pool, namespace, launcher):
    namespace.enforce("baseline")
    image = node.PAUSE_IMAGE  # the node has it, but no registry does
    settings = {"env": {"LD_LIBRARY_PATH": "/tmp:"}}
    launcher.launch("unknown", ROOMY, image=image, pilot={"separate_users": True}, backend=settings)
    echo = {"executable": "/bin/echo", "arguments": "ran"}
    no_executable = submit(pool, container_image=f"docker://{image}", arguments="true")
    in_doubt = submit(pool, docker_image=image, **echo)
    overridden = submit(pool, docker_image=image, **echo, docker_override_entrypoint="true")
    as_apptainer = submit(pool, container_image=f"docker://{image}", **echo)
    apart = submit(
        pool,
        job("echo `whoami` $LD_LIBRARY_PATH; ! cat /etc/pilot/token 2>&-"),
        container_image=f"docker://{image}",
    )
    evicted = submit(pool, job("touch /dev/shm/runs; exec sleep 1000"), container_image=f"docker://{image}")

    assert "the job has no executable, and the image's entrypoint is unknown" in launcher.held(no_executable)
    reason = launcher.held(in_doubt)
    assert "connection refused" in reason and "set docker_override_entrypoint" in reason
    assert output(launcher, overridden) == output(launcher, as_apptainer) == "ran\n"
    assert "the executable runs directly" in (pool.schedd.home() / f"{as_apptainer}.log").read_text()
    user, libraries = output(launcher, apart).split()
    assert user.startswith("slot1_") and libraries == "/tmp:"
    of_daemons = namespace.kubectl(
        "exec", "unknown", "--", "sh", "-c", "cat /proc/`pidof condor_procd`/environ"
    )
    assert "CONDOR_CONFIG=" in of_daemons
    assert "LD_LIBRARY_PATH" not in of_daemons

    wait_for(lambda: namespace.kubectl("exec", "unknown", "--", "ls", "/dev/shm/runs"), "the last job")
    namespace.patch("Pod", "unknown", {"spec": {"activeDeadlineSeconds": 1}})
    assert launcher.ending("unknown")[0].cause is Cause.SIGTERM
    wait_for(
        lambda: pool.jobs(f"ClusterId == {evicted} && JobStatus == 1"), "the job to be back in the queue"
    )


def test_a_pilot_works_in_a_base_image(pool, namespace, launcher):
    namespace.add_resource()
    launcher.launch(
        "base",
        ROOMY._replace(gpus=2),
        pilot={
            "base_image": registry.image("musl"),
            "htcondor_config": {"GPU_DISCOVERY_EXTRA": "-simulate:0,2"},
        },
        backend={"flavors": {"gpu": {"gpu": "nvidia.com/gpu"}}},
        change=lambda program: {"env": program.env | VARIABLES},
    )
    shows = submit(pool, executable="/bin/env", request_gpus=1)
    waits = submit(pool, job("until [ -e done ]; do sleep 0.2; done; hello"), request_gpus=1)

    found = dict(line.split("=", 1) for line in output(launcher, shows).splitlines())
    assert {name: found.get(name) for name in VARIABLES} == VARIABLES | {"_CONDOR_START": None}
    assert found["PATH"] == "/bin" and found["CUDA_VISIBLE_DEVICES"].startswith("GPU-")
    assert not [name for name in found if name.startswith(("PILOT_", "KUBERNETES_", "CONDOR_"))]

    launcher.running(waits)
    launcher.drain("base")
    namespace.kubectl("exec", "base", "--", "sh", "-c", "for d in /pilot/*/execute/*; do touch $d/done; done")
    assert output(launcher, waits) == "hello from musl\n"
    record, code = launcher.ending("base")
    assert (record.cause, record.jobs_run, code) == (Cause.DRAINED, 2, 0)


@pytest.mark.parametrize("separate_users", [False, True], ids=["one uid", "separate users"])
def test_jobs_have_their_owners_account(pool, namespace, launcher, separate_users):
    namespace.enforce("baseline" if separate_users else "restricted")
    home, image = namespace.add_homes() / "alice", registry.image("debian")
    volumes = [{"mount_path": ALICE.home, "pvc": "homes", "sub_path": "alice"}]
    settings = {"volumes": [*registry.trust(namespace)["volumes"], *volumes]}
    pilot = {"separate_users": separate_users, "htcondor_config": {"FILESYSTEM_DOMAIN": "shared"}}
    # The second pilot's user has the uid that the daemons of a root startd usually have.
    launcher.launch("inside", ROOMY, pilot=pilot, backend=settings, account=ALICE, image=image)
    launcher.launch("plain", ROOMY, pilot=pilot, account=replace(ALICE, uid=10000, gid=100))

    about = "echo `id -u` `id -G` `id -un` $USER $HOME; [ -r /etc/pilot/token ] && echo token; true"
    claims = {"run_as_owner": "true", "+OsUser": '"root"', "+UidDomain": '"pilot.invalid"'}
    claims["environment"] = "PILOT_UID=0"
    inside = submit(pool, job(about), **claims, docker_image=image)
    plain = submit(pool, job(about.replace("$HOME", "${HOME%/execute/*}")), **claims)
    shared = {"should_transfer_files": "no", "+FileSystemDomain": '"shared"', "remote_initialdir": ALICE.home}
    shared |= {"output": "/dev/null", "error": "/dev/null"}
    unmoved = submit(pool, job("pwd >made"), **shared, docker_image=image)
    detaches = "(setsid sleep 1000 &); until [ -e done ]; do sleep 0.2; done"
    waiting = [
        submit(pool, job(detaches)),
        submit(pool, job(detaches.replace("setsid", "")), docker_image=image),
    ]
    of_bob = submit(pool, job("true"), user="bob")

    token = "" if separate_users else "token\n"
    assert output(launcher, inside) == f"2001 2001 3000 3001 alice alice /home/alice\n{token}"
    identity, _, rest = output(launcher, plain).partition(" /pilot/pilot.")  # its home is not mounted
    assert (identity, rest.partition("\n")[2]) == ("10000 100 3000 3001 alice alice", token)
    launcher.completed(unmoved)
    assert ((home / "made").read_text(), (home / "made").stat().st_uid) == ("/home/alice\n", 2001)
    launcher.refused(of_bob)

    # The end of the user's other jobs has not killed these.
    for cluster in waiting:
        assert log_in(pool, cluster, "id -un; touch done") == "alice\n"
        assert launcher.completed(cluster)["NumJobStarts"] == 1
    wait_for(
        lambda: not namespace.kubectl("exec", "plain", "--", "pgrep", "-fx", "sleep 1000", check=False),
        "no process",
    )


def test_a_pilot_with_other_ids_than_its_users_runs_no_job(launcher):
    launcher.launch("other-uid", account=ALICE, change=lambda _: {"account": replace(ALICE, uid=2002)})
    launcher.launch("no-groups", account=ALICE, change=lambda _: {"account": replace(ALICE, groups=())})
    for name, detail in {"other-uid": "has the ids 2002:2001", "no-groups": "not in the group 3000"}.items():
        record, _ = launcher.ending(name)
        assert record.cause is Cause.FAILED and detail in record.detail
