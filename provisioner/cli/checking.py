"""`check` and `render`."""

import asyncio
from dataclasses import replace
from typing import Annotated, Any

import typer

from provisioner import image_names
from provisioner.backend import Backend, BackendError, make_backend
from provisioner.cli.common import DEFAULT_SETTINGS, Failure, JsonOption, SettingsOption, print_json
from provisioner.cli.terminal import say
from provisioner.config.loading import SettingsError, load
from provisioner.config.settings import Settings
from provisioner.config.values import parse_size
from provisioner.model import Flavor, Shape
from provisioner.reporting.report import PilotType, to_json
from provisioner.service import instances, reloading
from provisioner.service.check import check_offline, check_online
from provisioner.service.launches import example_launch


def check(
    config: SettingsOption = DEFAULT_SETTINGS,
    offline: Annotated[bool, typer.Option("--offline", help="Only validate the settings.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Test the settings, and every connection and right.

    Each failure comes with its remedy. Nothing is changed.
    """
    try:
        settings = load(config)
        reloading.refuse_changes(config, settings, reloading.published())
    except SettingsError as error:
        if as_json:
            rows: list[dict[str, str | None]] = [
                {"subject": "settings", "result": "failed", "problem": p, "remedy": None}
                for p in error.problems
            ]
            print_json({"ok": False, "checks": rows})
        raise
    findings = [*check_offline(settings), *instances.clashes(config, settings)]
    if offline:  # the files that the settings name need not be on this machine
        findings = [replace(each, warning=True) for each in findings]
    else:
        findings += asyncio.run(check_online(settings))
    results = ["ok" if not each.problem else "warning" if each.warning else "failed" for each in findings]
    if as_json:
        rows = [
            {"subject": f.subject, "result": result, "problem": f.problem or None, "remedy": f.remedy or None}
            for f, result in zip(findings, results, strict=True)
        ]
        print_json({"ok": "failed" not in results, "checks": rows})
    else:
        for finding, result in zip(findings, results, strict=True):
            say(f"{result:8}{finding.subject}{': ' if finding.problem else ''}{finding.problem}")
            if finding.problem and finding.remedy:
                say(f"{'':8}remedy: {finding.remedy}")
    if "failed" in results:
        raise typer.Exit(1)


def render(
    config: SettingsOption = DEFAULT_SETTINGS,
    backend: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: the first that has such a flavor.")
    ] = None,
    flavor: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: the first that holds the job.")
    ] = None,
    cpus: Annotated[int, typer.Option(metavar="N", min=1, help="The job's CPUs.")] = 1,
    memory: Annotated[str, typer.Option(metavar="SIZE", help="Its memory, such as 4Gi.")] = "0",
    disk: Annotated[str, typer.Option(metavar="SIZE", help="Its disk.")] = "0",
    gpus: Annotated[int, typer.Option(metavar="N", min=0, help="Its GPUs.")] = 0,
    image: Annotated[
        str, typer.Option(metavar="NAME", help="Its container image, which `job_images` must allow.")
    ] = "",
    as_json: JsonOption = False,
) -> None:
    """Print what would be submitted for a job of some size."""
    settings = load(config)
    try:
        need = Shape(cpus, parse_size(memory), parse_size(disk), gpus)
    except ValueError as error:
        raise Failure(str(error), 2) from None
    if backend not in (None, *settings.backends):
        raise Failure(f"there is no backend {backend}; choose from {', '.join(settings.backends)}", 2)
    problems: list[str] = []
    others: list[str] = []
    named = False
    for each in (make_backend(settings, name) for name in settings.backends if backend in (None, name)):
        flavors = each.flavors()
        if not flavors or flavor not in (None, *(known.name for known in flavors)):
            flavors = _discovered(each, problems) or flavors
        for candidate in sorted(flavors, key=lambda known: bool(known.gpus)):
            if flavor not in (None, candidate.name):
                others.append(str(candidate.id))
                continue
            named = True
            try:
                launch = example_launch(candidate, settings, need, _allowed(image, settings, candidate))
            except ValueError as error:
                problems.append(str(error))
                continue
            text = each.render(launch)
            if as_json:
                print_json(to_json(PilotType.of_group(launch.pilot.group)) | {"text": text})
            else:
                typer.echo(text.rstrip("\n").encode())  # a manifest is UTF-8 in any locale
            return
    if not named and (others or not problems):
        problems.insert(0, f"there is no such flavor; the flavors are: {', '.join(others) or 'none'}")
    raise Failure("; ".join(problems), 2)


def _allowed(image: str, settings: Settings, flavor: Flavor) -> str:
    """The image's full name. Raises ValueError."""
    if not image:
        return ""
    if not (name := image_names.parse(image)):
        raise Failure(f"{image!r} is not the name of an image; write one such as python:3", 2)
    if not name.is_allowed(settings.policy(flavor.id).pilot.job_images):
        raise ValueError(f"{name} is not in the `job_images` of {flavor.id}")
    return str(name)


def _discovered(backend: Backend[Any], problems: list[str]) -> tuple[Flavor, ...]:
    try:
        return backend.observe().flavors
    except BackendError as error:
        problems.append(f"backend {backend.name} cannot be asked for its flavors: {error}")
        return ()
