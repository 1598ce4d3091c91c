"""The rule that docs/architecture.md shows works as it says."""

import re

from paths import ROOT
from provisioner.model import Shape
from provisioner.planning import planner
from scenes import SMALL, Scene


def test_the_example_rule_limits_gpu_pilots_on_a_whole_backend(monkeypatch):
    [source] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S)
    exec(source, module := {})
    monkeypatch.setattr(planner, "RULES", (*planner.RULES, module["limits"]))
    scene = Scene()
    for shape in (SMALL, Shape(1, 1024, 1024, 1), Shape(1, 1024, 1024, 2)):
        scene.jobs(6, shape)
    assert scene.cycle().reasons == {"pilot_on_its_way": 6 + 5, "ramp": 7}


def test_the_files_that_the_page_names_exist():
    text = (ROOT / "docs/architecture.md").read_text()
    names = set(re.findall(r"`([\w/]+\.py)`", text)) - {"gpu_rate.py"}
    paths = [str(path) for top in ("provisioner", "tests") for path in (ROOT / top).rglob("*.py")]
    assert names and [name for name in names if not any(path.endswith(f"/{name}") for path in paths)] == []
