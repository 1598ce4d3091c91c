"""The runbook has every alert and every reason, and nothing else."""

import ast
import re

import yaml

from paths import ROOT
from provisioner.backend import Refusal
from provisioner.model import Cause
from provisioner.reasons import WORDING, Reason, wording_of

RULES = yaml.safe_load((ROOT / "deploy/alerts.yaml").read_text())["groups"][0]["rules"]


def rows(section):
    """By the word in their first cell."""
    text = (ROOT / "docs/runbook.md").read_text().partition(f"\n## {section}\n")[2].partition("\n## ")[0]
    found = re.findall(r"^\| `([\w.]+)` \|(.*)\|$", text, re.MULTILINE)
    return {word: [cell.strip() for cell in rest.split(" | ")] for word, rest in found}


def reasons_in(path):
    """Those given to a refusal or a ceiling, as text or through a constant of the module."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    assigned = {}
    for node in (node for node in nodes if isinstance(node, ast.Assign)):
        names, values = (getattr(side, "elts", [side]) for side in (node.targets[0], node.value))
        assigned.update(zip(map(ast.unparse, names), values, strict=False))
    given = [assigned.get("reason")]
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        name = ast.unparse(call.func)
        if name in ("Ceiling", "Refusal", "Rejected", "NoCapacity"):
            given += [each.value for each in call.keywords if each.arg == "reason"]
            given += call.args[: name == "Ceiling"]
    values = (assigned.get(node.id) if isinstance(node, ast.Name) else node for node in given)
    return {node.value for node in values if isinstance(node, ast.Constant) and node.value}


def test_every_reason_has_its_kind_its_meaning_and_a_remedy():
    paths = ROOT.glob("backends/**/*.py")
    documented = rows("Reasons")
    assert WORDING.keys() == set(Reason)
    assert documented.keys() == {*Reason, Refusal.reason}.union(*map(reasons_in, paths))
    for reason, (kind, meaning, remedy) in documented.items():
        assert kind == wording_of(reason).kind, reason
        assert kind != "fault" or wording_of(reason).operator, reason
        assert meaning and remedy, reason
    assert {reason: documented[reason][1] for reason in WORDING} == {r: w.meaning for r, w in WORDING.items()}


def test_the_runbook_names_each_setting_and_command_that_the_services_remedy_names():
    documented = rows("Reasons")
    for reason, wording in WORDING.items():
        for code in re.findall(r"`(?:provisioner )?([^` ]+)", wording.operator):
            assert code in documented[reason][2], reason


def test_every_alert_has_its_severity_a_remedy_and_a_test():
    documented = rows("Alerts")
    severities = {rule["alert"]: rule["labels"]["severity"] for rule in RULES}
    assert {alert: severity for alert, (severity, _, remedy) in documented.items() if remedy} == severities
    tested = re.findall(r'alertname="(\w+)"', (ROOT / "deploy/alerts-test.yaml").read_text())
    assert set(tested) == set(severities)


def test_alerts_select_only_reasons_that_exist():
    selectors = re.findall(r'reason[=!]~?"([^"]+)"', " ".join(rule["expr"] for rule in RULES))
    assert selectors and set("|".join(selectors).split("|")) <= rows("Reasons").keys()


def test_every_cause_is_explained():
    assert rows("Endings").keys() == set(Cause)
