"""A virtual kubelet hands a pod's variables to Apptainer in a file, and Apptainer may evaluate them."""

import subprocess

from pilot_launcher import Launcher, job

from lab import images
from lab.lancium import in_apptainer


def test_a_pilot_runs_a_job_with_its_variables_passed_as_hpk_passes_them(sandbox, pool, namespace):
    pilots = Launcher(pool, namespace)
    motto = "it's `id` $(id) $HOME"
    backend, launch = pilots.prepare(
        "virtual",
        backend={"hpk": {}, "cpu_request_fraction": 1},
        pilot={"attributes": {"Motto": motto}},
    )
    [container] = backend.template(launch)["spec"]["containers"]
    env = {each["name"]: each["value"] for each in container["env"]} | {"PILOT_TOKEN_FILE": "token"}
    (folder := sandbox.folder / "pod").mkdir()
    (folder / "token").write_text(pool.pilot_token_file.read_text())
    (folder / "env").write_text("".join(f"{name}='{value}'\n" for name, value in env.items()))
    *apptainer, image = in_apptainer(images.PILOT.rootfs())(folder)

    cluster = pool.submit(job("true", job_machine_attrs="Motto"))
    with subprocess.Popen([*apptainer, f"--env-file={folder}/env", image, *launch.program.command]) as pilot:
        try:
            assert pilots.completed(cluster)["MachineAttrMotto0"] == motto
        finally:
            pilot.kill()  # the rest ends with the sandbox
