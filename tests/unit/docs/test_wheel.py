"""The wheel holds all that the program and docs/install.md need."""

import re
import sys
from dataclasses import astuple
from zipfile import ZipFile

from lab import host
from lab.install_check import Page
from paths import ROOT

SHARED = ("configs", "constraints.txt", "deploy", "images/pilot", "systemd")


def tracked(*paths):
    names = host.run("git", "-c", f"safe.directory={ROOT}", "ls-files", *paths, cwd=ROOT).splitlines()
    return [name for name in names if (ROOT / name).exists()]


def test_a_wheel_that_is_built_from_the_source_archive_has_every_file(tmp_path):
    host.run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    [file] = tmp_path.glob("*.whl")
    data = file.name.removesuffix("-py3-none-any.whl") + ".data/data/share/pilot-provisioner"
    expected = {name.removeprefix("backends/"): name for name in tracked("provisioner", "backends")}
    expected |= {f"{data}/{name}": name for name in tracked(*SHARED)}
    assert {"provisioner/reporting/page/index.html", f"{data}/systemd/pilot-provisioner@.service"} < {
        *expected
    }
    with ZipFile(file) as wheel:
        for name, source in expected.items():
            assert wheel.read(name) == (ROOT / source).read_bytes(), name
            mode = wheel.getinfo(name).external_attr >> 16
            assert mode & 0o100 == (ROOT / source).stat().st_mode & 0o100, name


def test_the_install_page_names_only_such_files_and_install_check_knows_its_blocks():
    page = Page.read()
    named = re.findall(r"\$files/(\S+)", "".join(astuple(page)))
    assert named
    assert all(name.startswith(SHARED) and list(ROOT.glob(name)) for name in named)
    assert "pilot-provisioner@two" in page.instance
