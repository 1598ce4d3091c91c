"""`explain`."""

import asyncio
from datetime import datetime
from typing import Annotated

import typer

from provisioner.cli import common
from provisioner.cli.common import DEFAULT_SETTINGS, Failure, JsonOption, SettingsOption, UrlOption, say
from provisioner.config.loading import load
from provisioner.config.settings import Settings
from provisioner.reporting.explain import NotFound, explain_job, explain_pilot, parse_job
from provisioner.reporting.report import Json
from provisioner.service.cycle import Provisioner


def explain(
    job: Annotated[str | None, typer.Argument(help="cluster.proc, or schedd#cluster.proc")] = None,
    pilot: Annotated[str | None, typer.Option(metavar="NAME", help="Explain a pilot instead.")] = None,
    config: SettingsOption = DEFAULT_SETTINGS,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say why a job has no pilot, or how a pilot ended."""
    if bool(job) == bool(pilot):
        raise Failure("name a job, such as 1234.0, or a pilot with --pilot, but not both", 2)
    try:
        if job:
            parse_job(job)
    except ValueError as error:
        raise Failure(str(error), 2) from None
    query = {"job": job} if job else {"pilot": (pilot or "").strip()}
    if url:
        answer = common.ask_service(url, "/explain", **query)
    else:
        settings = load(config)
        try:
            answer = common.ask_service(common.service_url(settings), "/explain", **query)
        except common.NoService:
            answer = asyncio.run(_without_service(settings, query)) | {"service_running": False}
    if as_json:
        common.print_json(answer)
        return
    (_print_job if job else _print_pilot)(answer)
    if "service_running" in answer:
        print("\nNo service answers on this machine, so this is what one would do if it were started now.")


async def _without_service(settings: Settings, query: dict[str, str]) -> Json:
    provisioner = Provisioner(settings, lambda: None)
    try:
        cycle = await provisioner.cycle(None)
        if "pilot" in query:
            return await explain_pilot(provisioner, cycle, query["pilot"])
        if not cycle.answered("collector"):
            raise Failure("no collector answered; `provisioner check` gives the remedy")
        return await explain_job(provisioner, cycle, query["job"])
    except NotFound as error:
        raise Failure(str(error)) from None
    finally:
        await provisioner.close()


def _print_job(answer: Json) -> None:
    say(f"Job {answer['job']} is {answer['status']}. {answer['summary']}")
    if answer["note"]:
        say(f"HTCondor says: {answer['note']}")
    if last := answer.get("last_pilot"):  # an older service does not say
        detail = f": {last['detail']}" if last["detail"] else ""
        say(f"Its last pilot, {last['name']}, ended as {last['cause']}{detail}")
    if size := answer["size"]:
        duration = f", for {size['duration_s']} s" if size["duration_s"] else ""
        say(f"It needs {common.shape_text(size)}{duration}.")
    if answer["flavors"]:
        print()
        rows = [
            (f"{f['backend']}/{f['flavor']}", f["verdict"], f["detail"] or _pilot_for(f))
            for f in answer["flavors"]
        ]
        common.print_table(("Flavor", "Verdict", "Why"), rows)
    for row in answer["waiting"]:
        print()
        where = " on {backend}/{flavor}".format(**row["group"]) if row["group"] else ""
        say(f"{row['jobs']} waiting{where} ({row['reason']}): {row['meaning']}")
        for label, key in (
            ("Detail", "detail"),
            ("Its owner can", "owner"),
            ("The operator can", "operator"),
        ):
            if row[key]:
                say(f"  {label}: {row[key]}")


def _pilot_for(fit: Json) -> str:
    models = f" ({' or '.join(fit['gpu_models'])})" if fit["gpu_models"] else ""
    return f"it fits a pilot of {common.shape_text(fit['shape'])}{models}"


def _print_pilot(answer: Json) -> None:
    say(f"Pilot {answer['name']} ({answer['purpose']}) is {answer['state']}.")
    facts = {
        "Flavor": f"{answer['backend']}/{answer['flavor']}",
        "Shape": common.shape_text(answer),
        "Node": answer["node"],
        **{
            key.title(): answer[key] and f"{datetime.fromtimestamp(answer[key]).astimezone():%F %T %Z}"
            for key in ("created", "started", "ended")
        },
        "Cause": answer["cause"],
        "Detail": answer["detail"],
        "Jobs run": answer["jobs_run"],
        "Busy": None if answer["jobs_run"] is None else f"{answer['busy_seconds']:.0f} s",
    }
    for label, value in facts.items():
        if value is not None:
            say(f"  {label:9}{value}")
    for title, lines in (("Events", answer["events"]), ("End of its log", answer["log"].splitlines())):
        if lines:
            print(f"\n{title}:")
        for line in lines:
            say(f"  {line}")
